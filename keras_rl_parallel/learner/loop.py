"""The fused loop: one compiled call runs a whole block of updates."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.spaces import ObservationSpec
from keras_rl_parallel.learner import devices
from keras_rl_parallel.learner.descent import Batch, Descent
from keras_rl_parallel.learner.feed import Block, Feed
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.weights import flatten, read_weights, write_weights

_MAX_BLOCK_UPDATES = 256
_MAX_BLOCK_BYTES = 8 << 20
_MAX_BLOCK_SECONDS = 0.1
# Rough costs, used only to size blocks and pools. They must not come from a clock: sync mode
# depends on them.
_SECONDS_PER_UPDATE = 40e-6
_FLOPS_PER_WEIGHT_AND_SAMPLE = 8
_CPU_FLOPS = 60e9
_GPU_FLOPS = 3e12


class Update(Protocol):
    """An algorithm's learning rule."""

    networks: list[keras.Model]  # The policy first.
    descents: list[Descent]
    metrics: list[str]

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        """Run update `number` (from 1). Return "td_error" and each metric, for each sample."""

    def reset_targets(self) -> None:
        """Make the target networks equal to the trained ones."""


class BlockOutput(NamedTuple):
    """Tensors, left for another thread to read while the next block runs."""

    td_errors: Any  # [capacity, batch_size]
    metric_sums: Any  # Over the block's updates, of each batch's mean.
    weights: Any


class Learner:
    def __init__(
        self,
        update: Update,
        strategy: tf.distribute.Strategy,
        spec: ObservationSpec,
        batch_size: int,
    ) -> None:
        self.update = update
        self.strategy = strategy
        self.batch_size = batch_size
        self._spec = spec
        self._variables = [v for network in update.networks for v in network.weights]
        self._lock = threading.Lock()  # A callback may set weights while a block is running.
        with tf.device(strategy.extended.worker_devices[0]):
            self._updates = tf.Variable(0, dtype=tf.int64, trainable=False)

        flops = _FLOPS_PER_WEIGHT_AND_SAMPLE * update.networks[0].count_params() * batch_size
        rate = _GPU_FLOPS if devices.uses_gpu(strategy) else _CPU_FLOPS
        self.estimated_update_seconds: float = _SECONDS_PER_UPDATE + flops / rate
        self.block_capacity = max(
            1,
            min(
                _MAX_BLOCK_UPDATES,
                _MAX_BLOCK_BYTES // (2 * batch_size * max(1, spec.nbytes)),
                int(_MAX_BLOCK_SECONDS / self.estimated_update_seconds),
            ),
        )
        self.is_fused = strategy.num_replicas_in_sync == 1
        self._compiled_block = tf.function(self._block, jit_compile=self.is_fused, autograph=False)
        self._next_block: Any = None

    def start_at(self, updates: int) -> None:
        """Go on from an earlier run's place in the target and learning-rate schedules."""
        self._updates.assign(updates)
        for descent in self.update.descents:
            descent.start_at(updates)

    def new_feed(self) -> Feed:
        return Feed(self._spec, self.block_capacity, self.batch_size)

    def run_block(self, feed: Feed) -> BlockOutput:
        """Take the feed's next block, waiting for it if need be, and run its updates."""
        with self._lock:
            if self._next_block is None:
                # Reading inside the graph means that a block takes Python's lock only once.
                function = tf.function(self._read_and_run, autograph=False)
                self._next_block = function.get_concrete_function(feed.iterator)
            return self._next_block(feed.iterator)

    def weights(self) -> Array:
        with self._lock:
            return read_weights(self._variables)

    def get_state(self) -> dict[str, Array]:
        with self._lock:
            slots = {name: np.asarray(slot.numpy()) for name, slot in self._slots().items()}
        return {"weights": self.weights(), **slots}

    def set_state(self, arrays: dict[str, Array], updates: int) -> None:
        self.load_weights(arrays["weights"])
        for name, slot in self._slots().items():
            slot.assign(arrays[name])
        self.start_at(updates)

    def describe_optimizers(self) -> str:
        return ", ".join(
            f"{type(descent.optimizer).__name__} with {len(descent.slots)} variables"
            for descent in self.update.descents
        )

    def _slots(self) -> dict[str, keras.Variable]:
        slots = [slot for descent in self.update.descents for slot in descent.slots]
        return {f"optimizer_{number}": slot for number, slot in enumerate(slots)}

    def load_weights(self, weights: Array) -> None:
        """Set the weights of all networks, or those of the first few, which the targets copy."""
        with self._lock:
            sizes = [network.count_params() for network in self.update.networks]
            given = [
                network
                for count, network in enumerate(self.update.networks, 1)
                if sum(sizes[:count]) <= len(weights)
            ]
            write_weights([v for network in given for v in network.weights], weights)
            if len(given) < len(sizes):
                self.update.reset_targets()
            for descent in self.update.descents:
                descent.reload()

    def _read_and_run(self, iterator: Any) -> BlockOutput:
        block = iterator.get_next()
        with tf.device(self.strategy.extended.worker_devices[0]):
            return self._compiled_block(block)

    def _block(self, block: Block) -> BlockOutput:
        shares = self._split(block.batches)
        done = self._updates.read_value()

        def one_update(index: Any, td_errors: Any, sums: Any) -> tuple[Any, Any, Any]:
            batch = self._batch(shares, index)
            values = self.update(batch, done + tf.cast(index, tf.int64) + 1)
            td_errors = tf.tensor_scatter_nd_update(td_errors, [[index]], [values["td_error"]])
            return index + 1, td_errors, sums + [values[name] for name in self.update.metrics]

        _, td_errors, sums = tf.while_loop(
            lambda index, *_: index < block.count,
            one_update,
            (
                0,
                tf.zeros((self.block_capacity, self.batch_size)),
                tf.zeros((len(self.update.metrics), self.batch_size)),
            ),
            parallel_iterations=1,
        )
        self._updates.assign_add(tf.cast(block.count, tf.int64))
        return BlockOutput(td_errors, tf.reduce_mean(sums, axis=1), flatten(self._variables))

    def _split(self, batches: Batch) -> list[Batch]:
        """Move each replica's part of every batch to its device, once for the whole block."""
        places = self.strategy.extended.worker_devices
        parts = [tf.split(field, len(places), axis=1) for field in tf.nest.flatten(batches)]
        shares = []
        for replica, place in enumerate(places):
            with tf.device(place):
                own = [tf.identity(part[replica]) for part in parts]
            shares.append(tf.nest.pack_sequence_as(batches, own))
        return shares

    def _batch(self, shares: list[Batch], index: Any) -> Batch:
        def on_replica(context: Any) -> Batch:
            replica = context.replica_id_in_sync_group
            with tf.device(self.strategy.extended.worker_devices[replica]):
                return tf.nest.map_structure(lambda x: tf.gather(x, index), shares[replica])

        return self.strategy.experimental_distribute_values_from_function(on_replica)
