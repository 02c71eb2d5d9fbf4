"""The last layers of an actor network that gives a distribution over actions, all of them stock.

For discrete actions it gives a logit for each combination, and for a Box the means and then the
log deviations.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions, DiscreteActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.defaults import inputs_for, seeded
from keras_rl_parallel.networks.freshness import trained_layers
from keras_rl_parallel.networks.live_model import uncompiled
from keras_rl_parallel.networks.validation import bind, gives_probabilities

_FIRST_STD, _STD_AROUND_A_TRAINED_ACTOR = 0.6, 0.1
_FIRST_WEIGHTS = 0.003  # So that all actions start out about equally likely.


def own_output_shapes(actions: ActionSpec) -> dict[int, str]:
    """The widths that a user's actor may put out, and what each means."""
    if isinstance(actions, BoxActions):
        return {
            actions.size: "the mean of each element, where -1 and 1 are the env's bounds",
            2 * actions.size: "those, and then their log standard deviations",
        }
    shapes = {actions.size: "a logit or a probability for each action"}
    shapes.setdefault(sum(actions.counts), "a logit for each choice of each element")
    if set(actions.counts) == {2} and actions.shape:
        shapes.setdefault(len(actions.counts), "a logit for each element")
    return shapes


def distribution_layers(features: Any, actions: ActionSpec) -> Any:
    """The default network's. Each element of a discrete action is chosen apart from the others."""
    width = actions.size if isinstance(actions, BoxActions) else sum(actions.counts)
    small = keras.initializers.RandomNormal(stddev=_FIRST_WEIGHTS)
    outputs = keras.layers.Dense(width, kernel_initializer=small, dtype="float32")(features)
    if isinstance(actions, BoxActions):
        return _with_log_std(outputs, _FIRST_STD)
    return _combined(outputs, actions) if len(actions.counts) > 1 else outputs


def completed_actor(actor: BoundModel, spaces: Spaces, seed: int) -> BoundModel:
    """The actor itself if it gives a whole distribution, or else a network around it that does."""
    spec, actions = spaces.observation, spaces.action
    width = actor(actor.blank_inputs()).shape[1]
    if width == actions.size * (2 if isinstance(actions, BoxActions) else 1):
        return actor
    std = _STD_AROUND_A_TRAINED_ACTOR if trained_layers(actor) else _FIRST_STD
    if isinstance(actions, DiscreteActions) and gives_probabilities(actor, spec):
        raise ValueError(
            "Expected the actor to give logits, as it has outputs for each element of the action. "
            "Leave the softmax out of its last layer."
        )
    with seeded(seed):
        inputs = inputs_for(spec)
        outputs = dataclasses.replace(actor, model=uncompiled(actor.model))(inputs)
        if isinstance(actions, BoxActions):
            outputs = _with_log_std(outputs, std)
        else:
            outputs = _combined(outputs, actions)
    return bind(keras.Model(spec.nest(iter(inputs)), outputs, name="whole_actor"), spec)


def _with_log_std(mean: Any, first_std: float) -> Any:
    """They are the biases of a layer that gets zeros, and so the same for every observation."""
    layers, exact = keras.layers, {"dtype": "float32"}
    bias = keras.initializers.Constant(math.log(first_std))
    own = layers.Dense(mean.shape[1], kernel_initializer="zeros", bias_initializer=bias, **exact)
    return layers.Concatenate(**exact)([mean, own(layers.Rescaling(0.0, **exact)(mean))])


def _combined(logits: Any, actions: DiscreteActions) -> Any:
    """Each combination's logit is the sum of its choices'. That lets a mask rule out any."""
    choices = np.unravel_index(np.arange(actions.size), actions.counts)
    rows = np.vstack([np.eye(n)[:, each] for n, each in zip(actions.counts, choices, strict=True)])
    combine = keras.layers.Dense(actions.size, use_bias=False, trainable=False, dtype="float32")
    combinations = combine(logits)
    combine.set_weights([rows if len(rows) == logits.shape[1] else rows[1::2]])
    return combinations
