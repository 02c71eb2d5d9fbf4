"""Finds the first and last layers of an agent's networks, by which the learner changes their units.

The learner standardizes what enters the first layers. That is linear, so it can be folded into
their weights, and the user's model goes on taking raw observations. It scales and shifts values in
the same way, in the last layers of the Q-network.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.programs import float_leaves
from keras_rl_parallel.common import internals
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.networks.bound import BoundModel, FirstLayer, ValueHead, recorded_calls
from keras_rl_parallel.networks.validation import probe_inputs, random_weights
from keras_rl_parallel.networks.weights import beside
from keras_rl_parallel.replay.standardization import Standardization

_KINDS = ("Dense", "Conv1D", "Conv2D", "Conv3D", "SimpleRNN", "LSTM", "GRU", "BatchNormalization")
_FOLDED = ("kernel", "bias", "gamma", "moving_mean", "moving_variance")
_LAYERS_TRIED, _MOST_LAYERS = 8, 2  # A dueling network ends in two, each after its own stream.


class NetworkUnits:
    """The networks by role, with those layers marked. The last one gives the values.

    `notices` tell the user what could not be done.
    """

    def __init__(
        self,
        networks: Mapping[str, BoundModel],
        spec: ObservationSpec,
        *,
        scales_inputs: bool,
        scales_values: bool,
    ) -> None:
        self.networks = dict(networks)
        self.notices: list[str] = []
        self.first_layers = FirstLayers(networks, spec) if scales_inputs else None
        self.value_head: ValueHead | None = None
        *_, value_role = networks
        for role, layers in self.first_layers.by_role.items() if self.first_layers else ():
            self.networks[role] = dataclasses.replace(networks[role], first_layers=layers)
            has_own = any(
                "Normalization" in type(x).__name__ and not x.trainable_weights
                for x in networks[role].layers
            )
            if Standardization.of(spec).leaves and not (layers or has_own):
                self.notices.append(
                    f"the {role} does not begin with a stock dense, convolutional or recurrent "
                    "layer, so it learns on raw observations; `normalize_observations=True` "
                    "standardizes them"
                )
        if scales_values:
            self.value_head = find_value_head(networks[value_role], spec)
            self.networks[value_role] = dataclasses.replace(
                self.networks[value_role], value_head=self.value_head
            )
            if not self.value_head:
                self.notices.append(
                    f"the {value_role} does not end in a trainable linear layer, so rewards are "
                    "not rescaled; if they are far from 1, add one or set `reward_scale`"
                )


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
        with beside(next(iter(self._networks.values())).model.weights):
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
            layers + dropouts, bound, random_weights(bound, seed, 0.1), probe_inputs(bound, spec)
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
    with recorded_calls(layers) as calls:
        bound.run(weights, inputs, [0, 0], training=False)
    found: dict[Any, list[Any]] = {}
    for layer, x in calls:
        found.setdefault(layer, []).append(tf.reshape(tf.cast(x, tf.float32), [-1, x.shape[-1]]))
    return {layer: tf.concat(rows, axis=0) for layer, rows in found.items()}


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


def find_value_head(bound: BoundModel, spec: ObservationSpec) -> ValueHead | None:
    """The fewest layers that double the outputs when their weights are doubled, if there are any.

    It goes by trial, so that any dueling arithmetic and any subclassed model can be read.
    """
    inputs, weights = probe_inputs(bound, spec), random_weights(bound, 0, 0.3)
    places = {id(variable): place for place, variable in enumerate(bound.model.weights)}
    owned = {
        layer: tuple(places[id(variable)] for variable in layer.trainable_weights)
        for layer in bound.layers
        if layer.trainable_weights and len(internals.all_layers(layer)) == 1
    }

    def outputs(changes: dict[int, Any]) -> Array:
        changed = [changes.get(place, weight) for place, weight in enumerate(weights)]
        whole = bound.run(changed, inputs, [0, 0], training=False).output.numpy()
        return whole[:, : -bound.state_size] if bound.state_size else whole

    with recorded_calls(owned) as calls:
        plain = outputs({})
    is_half = any(layer.compute_dtype != "float32" for layer in bound.layers)
    size = float(np.abs(plain).max())
    tolerance = (2e-2 if is_half else 1e-3) * size
    last = list(dict.fromkeys(layer for layer, _ in reversed(calls)))[:_LAYERS_TRIED]
    for count in range(1, _MOST_LAYERS + 1):
        for layers in itertools.combinations(last, count):
            scaled = [place for layer in layers for place in owned[layer]]
            doubled = outputs({place: 2 * weights[place] for place in scaled})
            if not np.abs(doubled - 2 * plain).max() < tolerance:
                continue
            for place in reversed(scaled):
                # Both ways, and far, so that a ReLU after it would show.
                steps = (4 * size, -4 * size)
                gains = np.array(
                    [(outputs({place: weights[place] + s}) - plain) / s for s in steps]
                )
                if np.ptp(gains) < tolerance / size * abs(gain := float(np.median(gains))):
                    return ValueHead(layers, tuple(scaled), place, round(gain, 4))
            return ValueHead(layers, tuple(scaled), None, 0.0)
    return None
