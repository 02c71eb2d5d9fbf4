"""The weights that the learner trains, mirrored over its replicas."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.learner.bound import BoundModel, FirstLayer, Pass, intercepted
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.weights import current_value
from keras_rl_parallel.replay.scaling import Units

_LEAST_HALF_PRECISION_WIDTH = 16


class Weights:
    """Make it inside the strategy's scope."""

    is_learned = True

    def __init__(self, variables: list[keras.Variable]) -> None:
        self.variables = variables
        self._shapes = [tuple(variable.shape) for variable in variables]
        self._bounds = [*itertools.accumulate(map(math.prod, self._shapes), initial=0)]
        self.size = self._bounds[-1]

    @property
    def trainable(self) -> list[keras.Variable]:
        return [variable for variable in self.variables if variable.trainable]

    def views(self, flat: Array) -> list[Array]:
        """The front of `flat`, in the shapes of the variables."""
        spans = zip(itertools.pairwise(self._bounds), self._shapes, strict=True)
        return [flat[start:end].reshape(shape) for (start, end), shape in spans]

    def rescale(self, values: list[Array], old: Units, new: Units) -> None:
        """Change the variables' `values` in place, to mean in new units what they did in old."""

    def set_units(self, units: Units) -> None:
        """Compute in these units from now on."""

    def follow(self, source: Weights, tau: Any) -> None:
        """Move a share `tau` of the way to `source`."""
        for own, theirs in zip(self.variables, source.variables, strict=True):
            is_blended = (tf.is_tensor(tau) or tau < 1) and "float" in own.dtype
            own.assign(own + tau * (theirs - own) if is_blended else theirs)


class Network(Weights):
    """One set of weights for a model, which is only borrowed. It starts from the model's own."""

    def __init__(self, bound: BoundModel) -> None:
        super().__init__([_copy(variable) for variable in bound.model.weights])
        self.bound = bound
        self._input_units = [
            keras.Variable(self._for_layer(first, None), dtype="float32", trainable=False)
            for first in bound.first_layers
        ]

    def __call__(self, *inputs: Any) -> Any:
        """Inference: no dropout, and batch normalization by its moving statistics."""
        return self.run(inputs, [0, 0], training=False).output

    def run(self, inputs: Sequence[Any], seed: Any, *, training: bool) -> Pass:
        weights = [tf.convert_to_tensor(variable.value) for variable in self.variables]
        pairs = zip(self.bound.first_layers, self._input_units, strict=True)
        changes = {first.layer: functools.partial(_standardized, units) for first, units in pairs}
        with intercepted(changes):
            return self.bound.run(weights, inputs, seed, training)

    def rescale(self, values: list[Array], old: Units, new: Units) -> None:
        for first in self.bound.first_layers:
            (centre, gain), (new_centre, new_gain) = (self._for_layer(first, u) for u in (old, new))
            kernel = values[first.kernel]
            if first.bias is not None:
                change = ((new_centre - centre) * gain) @ kernel.astype(np.float64)
                # A convolution's sums over its window. A GRU has a second bias, for its state.
                np.atleast_2d(values[first.bias])[0] += change.reshape(-1, change.shape[-1]).sum(0)
            kernel *= np.divide(gain, new_gain, np.ones_like(gain), where=new_gain > 0)[:, None]
        if head := self.bound.value_head:
            for place in head.scaled:
                values[place] *= old.scale / new.scale
            if head.shifted is not None:
                values[head.shifted] += (old.shift - new.shift) / (new.scale * head.gain)

    def set_units(self, units: Units) -> None:
        for first, variable in zip(self.bound.first_layers, self._input_units, strict=True):
            variable.assign(self._for_layer(first, units))

    def _for_layer(self, first: FirstLayer, units: Units | None) -> Array:
        """The centre and the gain of each of the layer's inputs."""
        rows = np.outer([0.0, 1.0], np.ones(self._shapes[first.kernel][-2]))
        if units is not None and units.inputs is not None:
            rows[:, first.features] = units.inputs[:, first.span]
        return rows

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
            # So do layers that take raw observations, which are cast before they are standardized.
            wide = [k for k in wide if all(k is not f.layer for f in self.bound.first_layers)]
            changes += [(layer, "dtype_policy", policy) for layer in wide]
        with contextlib.ExitStack() as undo:
            for layer, name, value in changes:
                undo.callback(setattr, layer, name, getattr(layer, name))
                setattr(layer, name, value)
            yield


def _standardized(units: keras.Variable, inputs: Any) -> Any:
    centre, gain = tf.unstack(units.value)
    return (tf.cast(inputs, tf.float32) - centre) * gain


def _copy(variable: keras.Variable) -> keras.Variable:
    copy = keras.Variable(
        current_value(variable),
        dtype=variable.dtype,
        trainable=variable.trainable,
        name=variable.path.replace("/", "_"),
    )
    copy.constraint = variable.constraint
    return copy
