"""The tf.data pipeline from the replay to the learner.

An element costs tf.data a few hundred microseconds, several small updates' worth, so each is a
block of many batches.
"""

from __future__ import annotations

import queue
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.batches import BatchLayout
from keras_rl_parallel.learner.gradient_step import Batch
from keras_rl_parallel.replay.buffers import Sample


class Block(NamedTuple):
    """Batches for `count` updates, padded to a fixed length so that XLA compiles only once."""

    count: Any
    statistics: Any
    batches: Batch


class DatasetFeed:
    """Each `put` becomes one element of `iterator`."""

    def __init__(
        self, layout: BatchLayout, block_shape: tuple[int, int], statistics_size: int
    ) -> None:
        self._layout = layout
        batches = layout.zeros(*block_shape)
        template = Block(np.zeros((), np.int32), np.zeros(statistics_size, np.float32), batches)
        self._empty = empty = tf.nest.flatten(template)
        self._waiting: queue.SimpleQueue[list[Array] | None] = queue.SimpleQueue()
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
            return tf.nest.pack_sequence_as(template, tensors)

        options = tf.data.Options()
        # `take` blocks, which must not cost the update one of TensorFlow's few shared threads.
        options.threading.private_threadpool_size = 1
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        dataset = tf.data.Dataset.from_tensors(0).repeat()
        dataset = dataset.map(tf.autograph.experimental.do_not_convert(read))
        self.iterator = iter(dataset.prefetch(1).with_options(options))

    def put(self, sample: Sample | None) -> None:
        if sample is None:
            self._waiting.put(self._empty)
            return
        count = np.array(len(sample.rows), np.int32)
        statistics = self._empty[1] if sample.statistics is None else sample.statistics
        given = self._layout.fields(sample)
        arrays = [_padded(*pair) for pair in zip(given, self._empty[2:], strict=True)]
        self._waiting.put([count, statistics, *arrays])

    def close(self) -> None:
        self._waiting.put(None)


def _padded(array: Array | None, empty: Array) -> Array:
    if array is None:
        return empty
    if len(array) == len(empty):
        return array.astype(empty.dtype, copy=False)
    whole = np.empty_like(empty)  # The rest is not read.
    whole[: len(array)] = array
    return whole
