"""The Keras model that users see, kept apart from the learner's mirrored copies."""

from __future__ import annotations

from keras_rl_parallel.actors.policy import Policy
from keras_rl_parallel.agents.networks import clone
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.spaces import ObservationSpec
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.translate import translate
from keras_rl_parallel.learner.weights import Snapshot, read_weights, write_weights


class LiveModel:
    def __init__(self, model: keras.Model, spec: ObservationSpec) -> None:
        self._model = model
        self._program = translate(model, spec)
        self._shown: Snapshot | None = None
        self._copy: keras.Model | None = None
        self._call = tf.function(
            lambda observations: model(observations, training=False),
            input_signature=[tf.TensorSpec((None, *spec.shape), tf.float32)],
            autograph=False,
        )

    def showing(self, latest: Snapshot | None) -> keras.Model:
        """The model, brought up to date. Until there are newer weights, a user's edits stay."""
        if latest is not None and latest is not self._shown:
            write_weights(self._model.weights, latest.weights)
            self._shown = latest
        return self._model

    def forward(self, observations: Array) -> Array:
        return self._call(observations).numpy()

    def policy(self) -> Policy:
        return Policy(self._program, read_weights(self._model.weights))

    def copy_with(self, weights: Array) -> keras.Model:
        """A model to save, without the optimizer and loss that the user's may be compiled with."""
        if self._copy is None:
            self._copy = clone(self._model, seed=0)
        write_weights(self._copy.weights, weights)
        return self._copy
