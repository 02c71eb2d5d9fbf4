"""The weights that the learner trains, mirrored over its replicas."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.learner.bound import BoundModel, Pass
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.weights import current_value

_LEAST_HALF_PRECISION_WIDTH = 16


class Weights:
    """Make it inside the strategy's scope."""

    def __init__(self, variables: list[keras.Variable]) -> None:
        self.variables = variables

    @property
    def trainable(self) -> list[keras.Variable]:
        return [variable for variable in self.variables if variable.trainable]

    @property
    def size(self) -> int:
        return sum(int(np.prod(variable.shape)) for variable in self.variables)

    def follow(self, source: Weights, tau: float) -> None:
        """Move a share `tau` of the way to `source`."""
        for own, theirs in zip(self.variables, source.variables, strict=True):
            is_blended = tau < 1 and "float" in own.dtype
            own.assign(own + tau * (theirs - own) if is_blended else theirs)


class Network(Weights):
    """One set of weights for a model, which is only borrowed. It starts from the model's own."""

    def __init__(self, bound: BoundModel) -> None:
        super().__init__([_copy(variable) for variable in bound.model.weights])
        self.bound = bound

    def __call__(self, *inputs: Any) -> Any:
        """Inference: no dropout, and batch normalization by its moving statistics."""
        return self.run(inputs, [0, 0], training=False).output

    def run(self, inputs: Sequence[Any], seed: Any, *, training: bool) -> Pass:
        weights = [tf.convert_to_tensor(variable.value) for variable in self.variables]
        return self.bound.run(weights, inputs, seed, training)

    def copy(self) -> Network:
        twin = Network(self.bound)
        twin.follow(self, 1.0)
        return twin

    def shuffle(self, rng: np.random.Generator) -> None:
        """Become an independent network of the same scale, whatever initialized this one."""
        for variable in self.trainable:
            if len(variable.shape) > 1:
                variable.assign(rng.permutation(variable.numpy().ravel()).reshape(variable.shape))

    @contextlib.contextmanager
    def as_trained(self, *, replicas: int, policy: str | None) -> Iterator[None]:
        """Change the borrowed layers for as long as the update is traced."""
        layers = self.bound.layers
        changes: list[tuple[Any, str, Any]] = [
            (layer, "synchronized", replicas > 1)
            for layer in layers
            if isinstance(layer, keras.layers.BatchNormalization)
        ]
        if policy:
            # Outputs stay in float32: two Q-values often differ by less than half precision holds.
            kernels = [each for each in layers if each.trainable and hasattr(each, "kernel")]
            wide = [k for k in kernels[:-1] if k.kernel.shape[-1] >= _LEAST_HALF_PRECISION_WIDTH]
            changes += [(layer, "dtype_policy", policy) for layer in wide]
        with contextlib.ExitStack() as undo:
            for layer, name, value in changes:
                undo.callback(setattr, layer, name, getattr(layer, name))
                setattr(layer, name, value)
            yield


def _copy(variable: keras.Variable) -> keras.Variable:
    copy = keras.Variable(
        current_value(variable),
        dtype=variable.dtype,
        trainable=variable.trainable,
        name=variable.path.replace("/", "_"),
    )
    copy.constraint = variable.constraint
    return copy
