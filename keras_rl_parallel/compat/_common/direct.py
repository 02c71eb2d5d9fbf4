"""Updates for a loop that waits for each, on Keras models that stay in the user's hands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.feed import Block
from keras_rl_parallel.learner.function_cache import shared_function
from keras_rl_parallel.learner.gradient_step import Batch
from keras_rl_parallel.learner.tensorflow_learner import TensorFlowLearner
from keras_rl_parallel.replay.buffers import Sample

# One of the learner's variables, and the user's that it stands for.
Mirror = tuple[Any, Any]


class DirectUpdates:
    """Runs updates at once. Each starts from the user's variables and ends in them.

    It skips tf.data, which would cost a single update more than the update does.
    """

    def __init__(self, learner: TensorFlowLearner, mirrors: Sequence[Mirror]) -> None:
        self._learner = learner
        self._mirrors = mirrors
        self.pull = tf.function(self._pull, autograph=False)
        self._functions: dict[tuple[int, ...], Any] = {}

    def run(self, sample: Sample, count: int) -> tuple[Array, Array]:
        """Update on the first `count` batches. Returns their TD errors and the metrics' means."""
        steps, shape = sample.transitions, sample.rows.shape
        steps = steps._replace(
            observation=tf.nest.flatten(steps.observation),
            next_observation=tf.nest.flatten(steps.next_observation),
            next_masked=np.zeros((*shape, 1), bool),
            masked=np.zeros((*shape, 1), bool),
        )
        batches = Batch(steps, sample.weights, np.zeros((*shape, 0), np.float32))
        block = Block(np.array(count, np.int32), np.zeros(0, np.float32), batches)
        tensors = [tf.constant(array) for array in tf.nest.flatten(block)]
        if shape not in self._functions:
            self._functions[shape] = self._trace(block, tensors)
        errors, sums = self._functions[shape](*tensors)
        return errors.numpy()[:count], sums.numpy() / count

    def _pull(self) -> None:
        for own, users in self._mirrors:
            own.assign(users)
        for gradient_step in self._learner.update.gradient_steps:
            gradient_step.reload()

    def push(self) -> None:
        for own, users in self._mirrors:
            users.assign(own)

    def _trace(self, template: Block, tensors: list[Any]) -> Any:
        def run(*flat: Any) -> tuple[Any, Any]:
            self._pull()
            output = self._learner.block(tf.nest.pack_sequence_as(template, flat))
            is_finite = tf.reduce_all(tf.math.is_finite(output.metric_sums))
            for own, users in self._mirrors:
                users.assign(tf.where(is_finite, own.value, users.value))
            return output.outputs["td_error"], output.metric_sums

        function = tf.function(run, jit_compile=self._learner.is_fused, autograph=False)
        with self._learner.tracing():
            return shared_function(function.get_concrete_function(*tensors))
