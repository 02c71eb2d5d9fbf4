"""The tf.data pipeline from the replay to the learner.

An element costs tf.data a few hundred microseconds, several small updates' worth, so each is a
block of many batches.
"""

from __future__ import annotations

import queue
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.gradient_step import Batch, Update
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.storage import Transitions


class Block(NamedTuple):
    """Batches for `count` updates, padded to a fixed length so that XLA compiles only once."""

    count: Any
    statistics: Any
    batches: Batch


class DatasetFeed:
    """Each `put` becomes one element of `iterator`. `standardized` leaves come as float32."""

    def __init__(
        self,
        spaces: Spaces,
        block_shape: tuple[int, int],
        update: Update,
        statistics_size: int,
        standardized: Container[int],
    ) -> None:
        def zeros(shape: tuple[int, ...] = (), dtype: str = "float32") -> Array:
            return np.zeros((*block_shape, *shape), dtype)

        leaves = tuple(
            zeros(leaf.shape, "float32" if i in standardized or leaf.is_float else leaf.dtype)
            for i, leaf in enumerate(spaces.observation.leaves)
        )
        actions = zeros(spaces.action.stored_shape, spaces.action.stored_dtype)
        masked = zeros((spaces.action.mask_size,), "bool")
        self._extras = extras = {name: zeros(shape) for name, shape in update.extras.items()}
        transitions = Transitions(leaves, actions, zeros(), zeros(), leaves, masked, masked, extras)
        batches = Batch(transitions, zeros(), zeros((update.noise_size,)))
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
        recorded = dict(sample.transitions.extras)
        steps = sample.transitions._replace(extras={n: recorded.get(n) for n in self._extras})
        given = tf.nest.flatten(Batch(steps, sample.weights, sample.noise))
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
