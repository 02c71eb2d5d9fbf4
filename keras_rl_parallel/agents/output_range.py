"""Finds by trial what a user's network can put out, and refuses one that cannot do its job."""

from __future__ import annotations

import warnings

import numpy as np

from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.trials import random_weights, trial_inputs

_DRAWS = 3
_JUST_OVER_ONE = 1.001
_LINEAR_OUTPUT = "End it with a linear layer: a `Dense` with no `activation`."


def check_actor(actor: BoundModel, spec: ObservationSpec) -> None:
    """Refuse an actor that scales its own output, or has no bound at all."""
    low, high = _output_range(actor, spec)
    if (largest := max(-low, high)) > _JUST_OVER_ONE:
        raise ValueError(
            f"Expected the actor's output to stay in [-1, 1], but it can reach {largest:.4g}. "
            'End it with `activation="tanh"`; the agent scales that to the env\'s bounds.'
        )
    if 0 <= low < 1e-3 and high > 0.999:
        warnings.warn(
            "The actor's output seems to stay in [0, 1], which is the upper half of the env's "
            'range. End it with `activation="tanh"`.',
            stacklevel=1,
        )


def refuse_bounded_values(network: BoundModel, spec: ObservationSpec, role: str) -> None:
    low, high = _output_range(network, spec)
    if max(-low, high) <= _JUST_OVER_ONE:
        raise ValueError(
            f"Expected the {role} to give Q-values, which may be any number, but its output stays "
            f"in [{-(low < 0)}, 1], as after a softmax, sigmoid or tanh. {_LINEAR_OUTPUT}"
        )


def refuse_values_of_one_sign(network: BoundModel, spec: ObservationSpec, role: str) -> None:
    low, high = _output_range(network, spec)
    if low >= 0 or high <= 0:
        raise ValueError(
            f"Expected the {role} to give Q-values, which may be any number, but its output is "
            f"never {'negative, as after a ReLU' if low >= 0 else 'positive'}. {_LINEAR_OUTPUT} "
            "If every return has that sign, you may instead set `reward_scale` to a number."
        )


def _output_range(network: BoundModel, spec: ObservationSpec) -> tuple[float, float]:
    """With large weights, as fresh ones keep any output small."""
    inputs, outputs = trial_inputs(network, spec), []
    model = network.model
    last = {id(weight) for weight in model.trainable_weights[-2:]}
    for seed in range(_DRAWS):
        weights = random_weights(network, seed, 10)
        pairs = zip(weights, model.weights, strict=True)
        for signed in (weights, [-x if id(own) in last else x for x, own in pairs]):
            outputs.append(np.nan_to_num(network.run(signed, inputs, [0, 0], False).output))
        if np.min(outputs) < -_JUST_OVER_ONE and np.max(outputs) > _JUST_OVER_ONE:
            break
    return float(np.min(outputs)), float(np.max(outputs))
