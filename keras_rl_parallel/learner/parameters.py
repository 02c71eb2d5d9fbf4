"""The weights that the learner trains."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.networks.bound import BoundModel, FirstLayer, Pass, intercepted
from keras_rl_parallel.networks.weights import current_value
from keras_rl_parallel.replay.scaling import Units

_LEAST_HALF_PRECISION_WIDTH = 16
_MOST_STEPS_TO_UNROLL = 32
_VAST = 1e15


class Parameters:
    """Variables that an update trains or moves. A `label` names them in a checkpoint."""

    label = ""

    def __init__(self, variables: list[keras.Variable]) -> None:
        self.variables = variables
        self.originals = variables  # The user's, of which these are copies.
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

    def values_for(self, units: Units) -> list[tuple[keras.Variable, Any]]:
        """The other variables that it computes with, and their values in these units."""
        return []

    def soft_update(self, source: Parameters, tau: Any) -> None:
        """Move a share `tau` of the way to `source`."""
        for own, theirs in zip(self.variables, source.variables, strict=True):
            is_blended = (tf.is_tensor(tau) or tau < 1) and "float" in own.dtype
            own.assign(own + tau * (theirs - own) if is_blended else theirs)


class NetworkParameters(Parameters):
    """One set of weights for a model, which start as its own. Call it to run the model on them."""

    def __init__(self, bound: BoundModel) -> None:
        super().__init__([_copy(variable) for variable in bound.model.weights])
        self.bound, self.originals = bound, bound.model.weights
        self._input_units = [
            keras.Variable(self._for_layer(first, None), dtype="float32", trainable=False)
            for first in bound.first_layers
        ]

    def __call__(self, *inputs: Any) -> Any:
        """Inference: no dropout, and batch normalization by its moving statistics."""
        return self.run(inputs, [0, 0], training=False).output

    def run(
        self, inputs: Sequence[Any], seed: Any, *, training: bool, penalizes: bool = False
    ) -> Pass:
        weights = [tf.convert_to_tensor(variable.value) for variable in self.variables]
        wrappers = {}
        for first, units in zip(self.bound.first_layers, self._input_units, strict=True):
            wrappers[first.layer] = functools.partial(_standardized, units)
            wrappers |= dict.fromkeys(first.dropouts * training, functools.partial(_centred, units))
        with intercepted(wrappers):
            return self.bound.run(weights, inputs, seed, training, penalizes)

    def rescale(self, values: list[Array], old: Units, new: Units) -> None:
        for first in self.bound.first_layers:
            own = {name: values[place] for name, place in first.places.items()}
            before, after = (self._for_layer(first, units) for units in (old, new))
            if "kernel" in own:
                _refit_kernel(own, before, after)
            elif not np.array_equal(before, after):
                _refit_batch_norm(own, before, after, first.layer.epsilon)
        if head := self.bound.value_head:
            for place in head.scaled:
                values[place] *= old.scale / new.scale
            if head.shifted is not None:
                values[head.shifted] += (old.shift - new.shift) / (new.scale * head.gain)

    def values_for(self, units: Units) -> list[tuple[keras.Variable, Any]]:
        pairs = zip(self._input_units, self.bound.first_layers, strict=True)
        return [(variable, self._for_layer(first, units)) for variable, first in pairs]

    def _for_layer(self, first: FirstLayer, units: Units | None) -> Array:
        """The centre and the gain of each of the layer's inputs."""
        rows = np.outer([0.0, 1.0], np.ones(first.width))
        if units is not None and units.inputs is not None:
            rows[:, first.features] = units.inputs[:, first.span]
        return rows

    def copy(self) -> NetworkParameters:
        """Another set of the same weights, as for a target network."""
        twin = NetworkParameters(self.bound)
        twin.soft_update(self, 1.0)
        return twin

    def shuffle(self, rng: np.random.Generator) -> None:
        """Become an independent network of the same scale, whatever initialized this one."""
        for variable in self.trainable:
            if len(variable.shape) > 1:
                variable.assign(rng.permutation(variable.numpy().ravel()).reshape(variable.shape))

    def perturb(self, rng: np.random.Generator) -> None:
        """Change the last kernel by about a hundredth, so that training takes it its own way."""
        for variable in [each for each in self.trainable if len(each.shape) > 1][-1:]:
            variable.assign(variable.numpy() * rng.normal(1, 0.01, variable.shape))

    @contextlib.contextmanager
    def as_trained(
        self, *, replicas: int, policy: str | None, unrolls: bool = False
    ) -> Iterator[None]:
        """Change the model's layers for as long as the update is traced."""
        layers = self.bound.layers
        changes: list[tuple[Any, str, Any]] = [
            (layer, "synchronized", replicas > 1)
            for layer in layers
            if isinstance(layer, keras.layers.BatchNormalization)
        ]
        changes += [(layer, "unroll", True) for layer in layers if unrolls and _is_brief_rnn(layer)]
        if policy:
            # Outputs stay in float32: two Q-values often differ by less than half precision holds.
            kernels = [each for each in layers if each.trainable and hasattr(each, "kernel")]
            wide = [k for k in kernels[:-1] if k.kernel.shape[-1] >= _LEAST_HALF_PRECISION_WIDTH]
            # So do layers that take raw observations, which are cast before they are standardized.
            wide = [k for k in wide if all(k is not f.layer for f in self.bound.first_layers)]
            # And a memory's cell, whose rounding would add up over the steps.
            wide = [k for k in wide if not hasattr(k, "recurrent_kernel")]
            changes += [(layer, "dtype_policy", policy) for layer in wide]
        with contextlib.ExitStack() as undo:
            for layer, name, value in changes:
                undo.callback(setattr, layer, name, getattr(layer, name))
                setattr(layer, name, value)
            yield


def _is_brief_rnn(layer: keras.Layer) -> bool:
    if not isinstance(layer, keras.layers.RNN) or not (built := layer.get_build_config()):
        return False
    steps = (built.get("input_shape") or built["shapes_dict"]["sequences_shape"])[1]
    return isinstance(steps, int) and steps <= _MOST_STEPS_TO_UNROLL


def _standardized(units: keras.Variable, call: Any, inputs: Any) -> Any:
    centre, gain = tf.unstack(units.value)
    return call((tf.cast(inputs, tf.float32) - centre) * gain)


def _centred(units: keras.Variable, dropout: Any, inputs: Any) -> Any:
    """A dropped input becomes its mean, as 0 may be far from any real value."""
    centre = units.value[0]
    return dropout(tf.cast(inputs, tf.float32) - centre) + centre


def _refit_kernel(own: dict[str, Array], before: Array, after: Array) -> None:
    """Keep a layer's outputs as they were, when its inputs get another centre and gain."""
    if "bias" in own:
        change = ((after[0] - before[0]) * before[1]) @ own["kernel"].astype(np.float64)
        # A convolution's sums over its window. A GRU has a second bias, for its state.
        np.atleast_2d(own["bias"])[0] += change.reshape(-1, change.shape[-1]).sum(0)
    own["kernel"] *= np.divide(before[1], after[1], np.ones_like(after[1]), where=after[1] > 0)[
        :, None
    ]


def _refit_batch_norm(own: dict[str, Array], before: Array, after: Array, epsilon: float) -> None:
    """The same for a batch normalization. An input that was ignored gets a vast variance."""
    ratio = np.divide(after[1], before[1], np.where(after[1] > 0, _VAST, 1.0), where=before[1] > 0)
    variance = own["moving_variance"].astype(np.float64)
    own["moving_mean"][...] = own["moving_mean"] * ratio + (before[0] - after[0]) * after[1]
    if "gamma" in own:
        own["moving_variance"][...] = variance * ratio**2
        own["gamma"] *= np.sqrt((variance + epsilon / ratio**2) / (variance + epsilon))
    else:
        own["moving_variance"][...] = (
            np.maximum((variance + epsilon) * ratio**2, 1e-6 * epsilon) - epsilon
        )


def _copy(variable: keras.Variable) -> keras.Variable:
    copy = keras.Variable(
        current_value(variable),
        dtype=variable.dtype,
        trainable=variable.trainable,
        name=variable.path.replace("/", "_"),
    )
    copy.constraint = variable.constraint
    return copy
