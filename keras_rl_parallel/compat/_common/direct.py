"""Updates for a loop that waits for each, on Keras models that stay in the user's hands."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.feed import Block
from keras_rl_parallel.learner.function_cache import shared_function
from keras_rl_parallel.learner.gradient_step import Batch
from keras_rl_parallel.learner.keras_learner import KerasLearner
from keras_rl_parallel.learner.tensorflow_learner import TensorFlowLearner
from keras_rl_parallel.replay.buffers import Sample

# One of the learner's variables, and the user's that it stands for.
Mirror = tuple[Any, Any]


class DirectUpdates:
    """Runs updates at once. Each starts from the user's variables and ends in them."""

    def __init__(self, learner: KerasLearner, mirrors: Sequence[Mirror]) -> None:
        self._learner = learner
        self._mirrors = mirrors
        self._functions: dict[tuple[int, ...], Any] = {}

    @functools.cached_property
    def pull(self) -> Callable[[], object]:
        """Gives the learner the values of the user's variables."""
        return self._learner.compiled(self._pull)

    @functools.cached_property
    def push(self) -> Callable[[], object]:
        return self._learner.compiled(self._push)

    def run(self, sample: Sample, count: int) -> tuple[Array, Array]:
        """Update on the first `count` batches. Returns their TD errors and the metrics' means."""
        if isinstance(self._learner, TensorFlowLearner):
            return self._run_in_one_call(self._learner, sample, count)
        if count < len(sample.weights):
            steps, weights = tf.nest.map_structure(
                lambda field: None if field is None else field[:count],
                (sample.transitions, sample.weights),
            )
            sample = dataclasses.replace(sample, transitions=steps, weights=weights)
        self.pull()
        result = self._learner.run_block(None, sample)()
        means = np.array([*result.metric_sums.values()]) / count
        if np.isfinite(means).all():
            self.push()
        return result.outputs["td_error"], means

    def _run_in_one_call(
        self, learner: TensorFlowLearner, sample: Sample, count: int
    ) -> tuple[Array, Array]:
        """It skips tf.data, which would cost a single update more than the update does."""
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
            self._functions[shape] = self._trace(learner, block, tensors)
        errors, sums = self._functions[shape](*tensors)
        return errors.numpy()[:count], sums.numpy() / count

    def _pull(self) -> None:
        for own, users in self._mirrors:
            own.assign(users)
        for gradient_step in self._learner.update.gradient_steps:
            gradient_step.reload()

    def _push(self) -> None:
        for own, users in self._mirrors:
            users.assign(own)

    def _trace(self, learner: TensorFlowLearner, template: Block, tensors: list[Any]) -> Any:
        def run(*flat: Any) -> tuple[Any, Any]:
            self._pull()
            output = learner.block(tf.nest.pack_sequence_as(template, flat))
            is_finite = tf.reduce_all(tf.math.is_finite(output.metric_sums))
            for own, users in self._mirrors:
                users.assign(tf.where(is_finite, own.value, users.value))
            return output.outputs["td_error"], output.metric_sums

        function = tf.function(run, jit_compile=learner.is_fused, autograph=False)
        with learner.tracing():
            return shared_function(function.get_concrete_function(*tensors))
