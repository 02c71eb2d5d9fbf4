"""The tf.data pipeline from the replay to the learner.

An element costs tf.data a few hundred microseconds, several small updates' worth, so each is a
block of many batches.
"""

from __future__ import annotations

import queue
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.spaces import ObservationSpec
from keras_rl_parallel.learner.descent import Batch
from keras_rl_parallel.learner.runtime import tf
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.storage import Transitions


class Block(NamedTuple):
    """Batches for `count` updates, padded to a fixed length so that XLA compiles only once."""

    count: Any
    batches: Batch


class Feed:
    """Each `put` becomes one element of `iterator`."""

    def __init__(self, spec: ObservationSpec, capacity: int, batch_size: int) -> None:
        observations = np.zeros((capacity, batch_size, *spec.shape), spec.dtype)
        numbers = np.zeros((capacity, batch_size), np.float32)
        transitions = Transitions(
            observations, numbers.astype(np.int32), numbers, numbers, observations
        )
        self._padding = [*transitions, numbers]
        self._waiting: queue.SimpleQueue[list[Array] | None] = queue.SimpleQueue()
        empty = [np.zeros((), np.int32), *self._padding]
        waiting = self._waiting

        def take() -> list[Array]:
            arrays = waiting.get()
            if arrays is None:
                waiting.put(None)
                raise StopIteration
            return arrays

        def read(_: Any) -> Block:
            tensors = tf.numpy_function(take, [], [array.dtype for array in empty])
            for tensor, array in zip(tensors, empty, strict=True):
                tensor.set_shape(array.shape)
            count, *fields, weights = tensors
            return Block(count, Batch(Transitions(*fields), weights))

        options = tf.data.Options()
        # `take` blocks, which must not cost the update one of TensorFlow's few shared threads.
        options.threading.private_threadpool_size = 1
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        dataset = tf.data.Dataset.from_tensors(0).repeat()
        dataset = dataset.map(tf.autograph.experimental.do_not_convert(read))
        self.iterator = iter(dataset.prefetch(1).with_options(options))

    def put(self, sample: Sample | None) -> None:
        """Queue a sample; None queues a block of no updates."""
        count, arrays = 0, self._padding
        if sample is not None:
            count, arrays = len(sample.rows), [*sample.transitions, sample.weights]
            if count < len(self._padding[0]):
                padded = [np.empty_like(array) for array in self._padding]  # The rest is not read.
                for whole, array in zip(padded, arrays, strict=True):
                    whole[:count] = array
                arrays = padded
        self._waiting.put([np.array(count, np.int32), *arrays])

    def close(self) -> None:
        self._waiting.put(None)
