"""Finds the last layers of a Q-network, by which its outputs can be scaled and shifted."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.learner.bound import BoundModel, ValueHead
from keras_rl_parallel.learner.interception import intercepted
from keras_rl_parallel.learner.trials import random_weights, trial_inputs

_LAYERS_TRIED, _MOST_LAYERS = 8, 2  # A dueling network ends in two, each after its own stream.


def find_value_head(bound: BoundModel, spec: ObservationSpec) -> ValueHead | None:
    """The fewest layers that double the outputs when their weights are doubled, if there are any.

    It goes by trial, so that any dueling arithmetic and any subclassed model can be read.
    """
    inputs, weights = trial_inputs(bound, spec), random_weights(bound, 0, 0.3)
    places = {id(variable): place for place, variable in enumerate(bound.model.weights)}
    owned = {
        layer: tuple(places[id(variable)] for variable in layer.trainable_weights)
        for layer in bound.layers
        if layer.trainable_weights and len(list(layer._flatten_layers())) == 1
    }
    called: list[Any] = []

    def note(layer: Any, call: Any, x: Any) -> Any:
        called.append(layer)
        return call(x)

    def outputs(changes: dict[int, Any]) -> Array:
        changed = [changes.get(place, weight) for place, weight in enumerate(weights)]
        return bound.run(changed, inputs, [0, 0], training=False).output.numpy()

    with intercepted({layer: functools.partial(note, layer) for layer in owned}):
        plain = outputs({})
    is_half = any(layer.compute_dtype != "float32" for layer in bound.layers)
    size = float(np.abs(plain).max())
    tolerance = (2e-2 if is_half else 1e-3) * size
    last = list(dict.fromkeys(reversed(called)))[:_LAYERS_TRIED]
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
