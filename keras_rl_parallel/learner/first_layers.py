"""Finds the layers of a user's networks that the observation reaches first.

The learner standardizes what enters those layers. That is linear, so it can be folded into their
kernels and biases, and the user's model goes on taking raw observations.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policy import float_leaves
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.learner.bound import BoundModel, FirstLayer, intercepted
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.trials import random_weights, trial_inputs

_KINDS = ("Dense", "Conv1D", "Conv2D", "Conv3D", "SimpleRNN", "LSTM", "GRU")


class FirstLayers:
    """The first layers of an agent's networks, by role. Calling it gives what they would get."""

    def __init__(self, networks: Mapping[str, BoundModel], spec: ObservationSpec) -> None:
        self.by_role: dict[str, tuple[FirstLayer, ...]] = {}
        self.is_centred: list[Array] = []
        self._networks, self._spec = networks, spec
        for role, bound in networks.items():
            found = []
            for layer, features in _untrained_features(bound, spec).items():
                start = sum(map(len, self.is_centred))
                kernel, bias = (_place(bound, variable) for variable in _kernel_and_bias(layer))
                found.append(FirstLayer(layer, kernel, bias, features, start))
                # Padding is zeros, which a shift would change.
                may_shift = bias is not None and getattr(layer, "padding", "valid") == "valid"
                self.is_centred.append(np.full(len(features), may_shift))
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


def _untrained_features(bound: BoundModel, spec: ObservationSpec) -> dict[Any, Array]:
    """For each layer, the inputs that follow the observation but not the trainable weights."""
    kinds = tuple(getattr(keras.layers, kind) for kind in _KINDS)
    layers = [layer for layer in bound.layers if type(layer) in kinds and _can_be_folded(layer)]
    inputs = trial_inputs(bound, spec)
    one, other = (_inputs_of(layers, bound, random_weights(bound, n, 0.1), inputs) for n in (0, 1))
    found = {}
    for layer in one:
        first, second = one[layer].numpy(), other[layer].numpy()
        is_untrained = (first == second).all(axis=0) & (first != first[0]).any(axis=0)
        if is_untrained.any():
            found[layer] = np.flatnonzero(is_untrained)
    return found


def _inputs_of(
    layers: Sequence[Any], bound: BoundModel, weights: Sequence[Any], inputs: Sequence[Any]
) -> dict[Any, Any]:
    """What each of the layers that are called gets in one pass, as [rows, features]."""
    calls: dict[Any, list[Any]] = {}

    def record(layer: Any, x: Any) -> Any:
        calls.setdefault(layer, []).append(tf.reshape(tf.cast(x, tf.float32), [-1, x.shape[-1]]))
        return x

    with intercepted({layer: functools.partial(record, layer) for layer in layers}):
        bound.run(weights, inputs, [0, 0], training=False)
    return {layer: tf.concat(rows, axis=0) for layer, rows in calls.items()}


def _can_be_folded(layer: Any) -> bool:
    return (
        layer.built
        and layer.trainable
        and layer.compute_dtype == "float32"
        and isinstance(_kernel_and_bias(layer)[0], keras.Variable)
        and getattr(layer, "groups", 1) == 1
        and getattr(layer, "data_format", None) != "channels_first"
    )


def _kernel_and_bias(layer: Any) -> tuple[Any, Any]:
    owner = getattr(layer, "cell", layer)
    return owner.kernel, owner.bias


def _place(bound: BoundModel, variable: Any) -> Any:
    return next((i for i, own in enumerate(bound.model.weights) if own is variable), None)
