"""`predict_dynamics`: a critic's last features also predict what a step brings about.

A step then teaches a whole vector, and not one noisy number, so that the features are good long
before the values are. It follows MR.Q (Fujimoto et al., 2025), but needs no encoder of its own.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.gradient_step import TrainingPasses
from keras_rl_parallel.learner.parameters import NetworkParameters, Parameters
from keras_rl_parallel.networks.bound import BoundModel, intercepted
from keras_rl_parallel.replay.outcomes import outcome_extras
from keras_rl_parallel.replay.storage import Transitions

_WEIGHT = 10.0  # Beside squared TD errors in the learner's units.


class DynamicsHead(Parameters):
    """A linear layer beside a critic's last, which only training uses."""

    label = "DynamicsHead"

    def __init__(self, network: NetworkParameters, spaces: Spaces) -> None:
        self._network, self._layer = network, last_dense_layer(network.bound)
        width, (size,) = self._layer.kernel.shape[0], outcome_extras(spaces.observation)["outcome"]
        # From zeros, it does not disturb a network that has been trained without it.
        values = {"kernel": np.zeros((width, size)), "bias": np.zeros(size)}
        super().__init__([keras.Variable(x, dtype="float32", name=n) for n, x in values.items()])

    def run(self, step: Transitions, train: TrainingPasses, *inputs: Any) -> tuple[Any, Any]:
        """The network's outputs in training, and the loss of each step's prediction, [B]."""
        seen: list[Any] = []
        with intercepted({self._layer: functools.partial(_note_input, seen)}):
            outputs = train(self._network, *inputs)
        features = tf.cast(seen[-1], tf.float32)
        kernel, bias = (variable.value for variable in self.variables)
        error = tf.matmul(features, kernel) + bias - step.extras["outcome"]
        return outputs, _WEIGHT * step.extras["has_outcome"] * tf.reduce_mean(tf.square(error), 1)


def _note_input(seen: list[Any], call: Any, x: Any) -> Any:
    seen.append(x)
    return call(x)


def last_dense_layer(bound: BoundModel) -> Any:
    """The last that is trained and takes a vector, or None. It goes by trial, to read any model."""
    called: list[Any] = []

    def note(layer: Any, call: Any, x: Any) -> Any:
        called.extend([layer] * (len(x.shape) == 2))
        return call(x)

    layers = [x for x in bound.layers if isinstance(x, keras.layers.Dense) and x.trainable]
    with intercepted({layer: functools.partial(note, layer) for layer in layers}):
        bound(bound.blank_inputs())
    return called[-1] if called else None
