"""`predict_dynamics`: a critic's last features also predict what a step brings about.

A step then teaches a whole vector, and not one noisy number, so that the features are good long
before the values are. It follows MR.Q (Fujimoto et al., 2025), but needs no encoder of its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.gradient_step import TrainingPasses
from keras_rl_parallel.learner.parameters import NetworkParameters, Parameters
from keras_rl_parallel.networks.bound import BoundModel, recorded_calls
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
        with recorded_calls([self._layer]) as calls:
            outputs = train(self._network, *inputs)
        features = tf.cast(calls[-1][1], tf.float32)
        kernel, bias = (variable.value for variable in self.variables)
        error = tf.matmul(features, kernel) + bias - step.extras["outcome"]
        return outputs, _WEIGHT * step.extras["has_outcome"] * tf.reduce_mean(tf.square(error), 1)


def last_dense_layer(bound: BoundModel) -> Any:
    """The last that is trained and takes a vector, or None. It goes by trial, to read any model."""
    layers = [x for x in bound.layers if isinstance(x, keras.layers.Dense) and x.trainable]
    with recorded_calls(layers) as calls:
        bound(bound.blank_inputs())
    return next((layer for layer, x in reversed(calls) if len(x.shape) == 2), None)
