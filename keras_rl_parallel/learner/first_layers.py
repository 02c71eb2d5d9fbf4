"""Finds the layers of a user's networks that the observation reaches first.

The learner standardizes what enters those layers. That is linear, so it can be folded into their
weights, and the user's model goes on taking raw observations.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policy import float_leaves
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.learner.bound import BoundModel, FirstLayer
from keras_rl_parallel.learner.interception import intercepted
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.trials import random_weights, trial_inputs

_KINDS = ("Dense", "Conv1D", "Conv2D", "Conv3D", "SimpleRNN", "LSTM", "GRU", "BatchNormalization")
_FOLDED = ("kernel", "bias", "gamma", "moving_mean", "moving_variance")


class FirstLayers:
    """The first layers of an agent's networks, by role. Calling it gives what they would get."""

    def __init__(self, networks: Mapping[str, BoundModel], spec: ObservationSpec) -> None:
        self.by_role: dict[str, tuple[FirstLayer, ...]] = {}
        self.is_centred: list[Array] = []
        self._networks, self._spec = networks, spec
        for role, bound in networks.items():
            found = list(_first_layers(bound, spec, start=sum(map(len, self.is_centred))))
            for first in found:
                # Padding is zeros, which a shift would change.
                is_padded = getattr(first.layer, "padding", "valid") != "valid"
                may_shift = not (
                    is_padded or first.places.keys().isdisjoint(("bias", "moving_mean"))
                )
                self.is_centred.append(np.full(len(first.features), may_shift))
            self.by_role[role] = tuple(found)

    def __call__(self, observations: Array) -> list[Array]:
        leaves = map(tf.constant, float_leaves(observations))
        return [np.nan_to_num(rows.numpy()) for rows in self._function(*leaves)]

    @functools.cached_property
    def _function(self) -> Any:
        weights = {role: bound.model.get_weights() for role, bound in self._networks.items()}

        def read(*leaves: Any) -> list[Any]:
            rows = []
            for role, bound in self._networks.items():
                count, others = tf.shape(leaves[0])[0], bound.shapes[len(leaves) :]
                inputs = [*leaves, *(tf.zeros((count, *shape)) for shape in others)]
                layers = [first.layer for first in self.by_role[role]]
                given = _inputs_of(layers, bound, [*map(tf.constant, weights[role])], inputs)
                rows += [tf.gather(given[f.layer], f.features, axis=1) for f in self.by_role[role]]
            return rows

        specs = [tf.TensorSpec((None, *leaf.shape)) for leaf in self._spec.leaves]
        return tf.function(read, autograph=False).get_concrete_function(*specs)


def _first_layers(bound: BoundModel, spec: ObservationSpec, start: int) -> Iterator[FirstLayer]:
    """Those with inputs that follow the observation, but no weight that training changes."""
    kinds = tuple(getattr(keras.layers, kind) for kind in _KINDS)
    layers = [layer for layer in bound.layers if type(layer) in kinds and _can_be_folded(layer)]
    dropouts = [layer for layer in bound.layers if isinstance(layer, keras.layers.Dropout)]
    positions = {id(variable): place for place, variable in enumerate(bound.model.weights)}
    one, other = (
        _inputs_of(
            layers + dropouts, bound, random_weights(bound, seed, 0.1), trial_inputs(bound, spec)
        )
        for seed in (0, 1)
    )
    for layer in [layer for layer in one if layer in layers]:
        rows = one[layer].numpy()
        features = np.flatnonzero((rows == other[layer].numpy()).all(0) & (rows != rows[0]).any(0))
        if len(features):
            places = {
                name: positions[id(variable)] for name, variable in _folded_weights(layer).items()
            }
            before = tuple(each for each in dropouts if np.array_equal(one.get(each, ()), rows))
            yield FirstLayer(layer, places, rows.shape[1], features, start, before)
            start += len(features)


def _inputs_of(
    layers: Sequence[Any], bound: BoundModel, weights: Sequence[Any], inputs: Sequence[Any]
) -> dict[Any, Any]:
    """What each of the layers that are called gets in one pass, as [rows, features]."""
    calls: dict[Any, list[Any]] = {}

    def record(layer: Any, call: Any, x: Any) -> Any:
        calls.setdefault(layer, []).append(tf.reshape(tf.cast(x, tf.float32), [-1, x.shape[-1]]))
        return call(x)

    with intercepted({layer: functools.partial(record, layer) for layer in layers}):
        bound.run(weights, inputs, [0, 0], training=False)
    return {layer: tf.concat(rows, axis=0) for layer, rows in calls.items()}


def _can_be_folded(layer: Any) -> bool:
    return (
        layer.built
        and layer.trainable
        and layer.compute_dtype == "float32"
        and all(isinstance(weight, keras.Variable) for weight in _folded_weights(layer).values())
        and getattr(layer, "groups", 1) == 1
        and getattr(layer, "data_format", None) != "channels_first"
        and getattr(layer, "axis", -1) == -1
    )


def _folded_weights(layer: Any) -> dict[str, Any]:
    found = {name: getattr(getattr(layer, "cell", layer), name, None) for name in _FOLDED}
    return {name: weight for name, weight in found.items() if weight is not None}
