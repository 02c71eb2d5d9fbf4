"""The TensorFlow learner, in which one compiled call runs a whole block of updates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.base import BlockResult
from keras_rl_parallel.learner.devices import describe_devices
from keras_rl_parallel.learner.execution import choose_execution
from keras_rl_parallel.learner.feed import Block, DatasetFeed
from keras_rl_parallel.learner.function_cache import shared_function
from keras_rl_parallel.learner.gradient_step import Batch
from keras_rl_parallel.learner.keras_learner import KerasLearner, Task
from keras_rl_parallel.networks.weights import flatten, unflatten
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.scaling import ENV_UNITS


class BlockOutput(NamedTuple):
    """Tensors, left for another thread to read while the next block runs."""

    outputs: dict[str, Any]  # [capacity, batch_size], but "q" is [batch_size], of the last update.
    metric_sums: Any  # Over the block's updates, of each batch's mean.
    weights: Any


class TensorFlowLearner(KerasLearner):
    """Runs an update under a `MirroredStrategy`, fed by tf.data."""

    def __init__(self, task: Task, mixed_precision: bool | str = False, reason: str = "") -> None:
        """`reason` tells the user why this is not the native learner."""
        super().__init__(task)
        strategy, self.reason = self.strategy, reason
        with tf.device(strategy.extended.worker_devices[0]):
            self._updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.execution = execution = choose_execution(
            self._networks, strategy, self.batch_size, mixed_precision
        )
        self._dtype_policy = execution.dtype_policy
        self.notices, self.may_gain_by_half = execution.notices, execution.may_gain_by_half
        self.summary = f"TensorFlow on {describe_devices(strategy)}" + (reason and f", as {reason}")
        self._size_blocks(execution.update_seconds)
        # XLA cannot compile across devices, so with several it gets each one's own share of work.
        self.is_fused = is_fused = execution.uses_xla and strategy.num_replicas_in_sync == 1
        for gradient_step in self.update.gradient_steps:
            gradient_step.compiles_gradients = execution.uses_xla and not is_fused
            gradient_step.compiles_optimizer = execution.compiles_only_optimizer
            gradient_step.scales_loss = execution.scales_loss
        self._compiled_block = tf.function(self.block, jit_compile=is_fused, autograph=False)
        self._next_block: Any = None

    def start_at(self, updates: int) -> None:
        self._updates.assign(updates)
        super().start_at(updates)

    def compiled(self, function: Callable[..., None], *examples: Array) -> Callable[..., object]:
        return tf.function(function, autograph=False).get_concrete_function(*examples)

    def new_feed(self) -> DatasetFeed:
        shape = self.block_capacity, self.batch_size
        feed = DatasetFeed(self._layout, shape, self.statistics_size)
        try:
            self._next_block = self._next_block or self._trace(feed)
        except BaseException:
            feed.close()
            raise
        return feed

    def run_block(self, feed: Any, sample: Sample | None = None) -> Callable[[], BlockResult]:
        count, units = (len(sample.weights), sample.units) if sample else (0, ENV_UNITS)
        with self._lock:
            self._move_to(units)
            output, rescaling = self._next_block(feed.iterator), self._rescaling

        def read() -> BlockResult:
            sums = self._in_env_units(output.metric_sums.numpy(), units, count)
            arrays = {name: tensor.numpy() for name, tensor in output.outputs.items()}
            arrays |= {name: arrays[name][:count] for name in self.update.outputs}
            return BlockResult(rescaling.to_env_units(output.weights.numpy()), sums, arrays)

        return read

    def _trace(self, feed: DatasetFeed) -> Any:
        # Reading inside the graph means that a block takes Python's lock only once.
        function = tf.function(self._read_and_run, autograph=False)
        with self.tracing():
            return shared_function(function.get_concrete_function(feed.iterator))

    def _read_and_run(self, iterator: Any) -> BlockOutput:
        block = iterator.get_next()
        with tf.device(self.strategy.extended.worker_devices[0]):
            return self._compiled_block(block)

    def block(self, block: Block) -> BlockOutput:
        """The graph of a block's updates. Call it inside `tracing`."""
        capacity, batch_size = block.batches.weights.shape
        shares = self._split(block.batches)
        done = self._updates.read_value()
        if variables := self._statistics.variables:
            # A block of no updates brings no statistics.
            statistics = tf.where(block.count > 0, block.statistics, flatten(variables))
            for variable, part in zip(variables, unflatten(statistics, variables), strict=True):
                variable.assign(part)

        def one_update(index: Any, outputs: dict[str, Any], sums: Any) -> tuple[Any, ...]:
            number = done + tf.cast(index, tf.int64) + 1
            values = self._trace_update(
                functools.partial(_batch, shares, index), batch_size, number
            )
            outputs = {
                name: tf.tensor_scatter_nd_update(rows, [[index]], [values[name]])
                if name in self.update.outputs
                else values[name]
                for name, rows in outputs.items()
            }
            return index + 1, outputs, tf.add(sums, [values[name] for name in self.update.metrics])

        outputs = {"q": tf.zeros(batch_size)} if "q" in self.update.metrics else {}
        outputs |= {name: tf.zeros((capacity, batch_size)) for name in self.update.outputs}
        _, outputs, sums = tf.while_loop(
            lambda index, *_: index < block.count,
            one_update,
            (0, outputs, tf.zeros((len(self.update.metrics), batch_size))),
            parallel_iterations=1,
        )
        self._updates.assign_add(tf.cast(block.count, tf.int64))
        return BlockOutput(outputs, tf.reduce_mean(sums, axis=1), flatten(self._variables))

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


def _batch(shares: list[Batch], index: Any, replica: int) -> Batch:
    return tf.nest.map_structure(lambda x: tf.gather(x, index), shares[replica])
