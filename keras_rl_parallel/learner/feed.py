"""The tf.data pipeline from the replay to the learner's devices.

An element costs tf.data a few hundred microseconds, several small updates' worth, so each is a
block of many batches. Each replica's share goes to its device while the block before it runs.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.batches import BatchLayout
from keras_rl_parallel.learner.devices import HOST
from keras_rl_parallel.learner.gradient_step import Batch
from keras_rl_parallel.replay.buffers import Sample


class Share(NamedTuple):
    """A replica's part of `count` batches, padded to a fixed length so that XLA compiles once."""

    count: Any
    statistics: Any
    batches: Batch

    @property
    def capacity(self) -> int:
        return self.batches.weights.shape[0]


class ShareLayout:
    """Splits samples of one shape into the replicas' shares."""

    def __init__(
        self, layout: BatchLayout, shape: tuple[int, int], statistics_size: int, replicas: int
    ) -> None:
        self._layout, self._replicas, self._size = layout, replicas, shape[1] // replicas
        batches = layout.zeros(shape[0], self._size)
        # TensorFlow keeps int32 in the host's memory, and would send it again for each update.
        batches = tf.nest.map_structure(
            lambda x: x.astype(np.int64) if x.dtype == np.int32 else x, batches
        )
        zeros = Share(np.zeros((), np.int64), np.zeros(statistics_size, np.float32), batches)
        self._zeros = tf.nest.flatten(zeros)
        self.specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), zeros)

    def split(self, sample: Sample) -> list[Share]:
        count = np.array(len(sample.weights), np.int64)
        statistics = self._zeros[1] if sample.statistics is None else sample.statistics
        fields = list(zip(self._layout.fields(sample), self._zeros[2:], strict=True))
        return [
            tf.nest.pack_sequence_as(
                self.specs, [count, statistics, *(self._part(*pair, replica) for pair in fields)]
            )
            for replica in range(self._replicas)
        ]

    def _part(self, field: Array | None, zeros: Array, replica: int) -> Array:
        if field is None:
            return zeros
        part = field[:, replica * self._size : (replica + 1) * self._size]
        if len(part) == len(zeros):
            return np.ascontiguousarray(part, zeros.dtype)
        whole = np.empty_like(zeros)  # The rest is not read.
        whole[: len(part)] = part
        return whole


class DatasetFeed:
    """Takes samples through tf.data, and sends their shares to the devices in another thread.

    An element is asked for only once it has been put, so none of TensorFlow's few threads waits.
    """

    def __init__(self, layout: ShareLayout, devices: Sequence[str]) -> None:
        self._layout, self._devices = layout, devices
        self._waiting = waiting = queue.SimpleQueue[Sample]()
        self._due = queue.SimpleQueue[bool]()  # True for each sample, and False at the end.
        self._sent = queue.SimpleQueue[list[Share] | Exception]()
        specs = tf.nest.flatten([layout.specs] * len(devices))

        def split_next() -> list[Array]:
            return tf.nest.flatten(layout.split(waiting.get()))

        def read(_: Any) -> Any:
            return tuple(tf.numpy_function(split_next, [], [spec.dtype for spec in specs]))

        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        with tf.device(HOST):
            dataset = tf.data.Dataset.from_tensors(0).repeat()
            dataset = dataset.map(tf.autograph.experimental.do_not_convert(read))
            self.iterator = iter(dataset.with_options(options))
        self._sender = threading.Thread(target=self._send, name="krp-feed", daemon=True)
        self._sender.start()

    def put(self, sample: Sample) -> None:
        self._waiting.put(sample)
        self._due.put(True)

    def take(self) -> list[Share]:
        """The oldest sample's shares, each on its device."""
        if isinstance(shares := self._sent.get(), Exception):
            raise shares
        return shares

    def close(self) -> None:
        self._due.put(False)
        self._sender.join()

    def _send(self) -> None:
        specs = [self._layout.specs] * len(self._devices)
        while self._due.get():
            try:
                with tf.device(HOST):
                    shares = tf.nest.pack_sequence_as(specs, next(self.iterator))
                self._sent.put(on_devices(shares, self._devices))
            except Exception as error:
                self._sent.put(error)


def on_devices(shares: Sequence[Share], devices: Sequence[str]) -> list[Share]:
    placed = []
    for share, device in zip(shares, devices, strict=True):
        with tf.device(device):
            placed.append(tf.nest.map_structure(tf.identity, share))
    return placed
