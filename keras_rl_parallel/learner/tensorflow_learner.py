"""The TensorFlow learner, in which one call runs a whole block of updates."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.text import gist
from keras_rl_parallel.learner.base import BlockResult
from keras_rl_parallel.learner.devices import describe_devices, uses_gpu
from keras_rl_parallel.learner.execution import choose_execution
from keras_rl_parallel.learner.feed import DatasetFeed, Share, ShareLayout, on_devices
from keras_rl_parallel.learner.function_cache import shared_function
from keras_rl_parallel.learner.gradient_step import Batch
from keras_rl_parallel.learner.graph.block import BlockGraph, BlockOutput, trace_step
from keras_rl_parallel.learner.graph.inlining import Inliner
from keras_rl_parallel.learner.graph.mirrored import MirroredCopies
from keras_rl_parallel.learner.keras_learner import KerasLearner, Task
from keras_rl_parallel.replay.buffers import Sample

Shape = tuple[int, int]  # A block's capacity and its batch size.


class TensorFlowLearner(KerasLearner):
    """Runs an update on the devices of a `MirroredStrategy`, fed by tf.data.

    Making it compiles the update and tries it. If the devices cannot run it even without XLA,
    that raises a `tf.errors.OpError`.
    """

    _copies: MirroredCopies

    def __init__(
        self, task: Task, strategy: Any, mixed_precision: bool | str = False, reason: str = ""
    ) -> None:
        """`reason` tells the user why this is not the native learner."""
        super().__init__(task)
        self.strategy, self.reason = strategy, reason
        self.replicas = strategy.num_replicas_in_sync
        self._updates = keras.Variable(0, dtype="int64", trainable=False, name="updates")
        self._copies = MirroredCopies([*self._held, self._updates.value], strategy)
        self.execution = execution = choose_execution(
            self._networks, strategy, self.batch_size, mixed_precision
        )
        self._dtype_policy, self._scales_loss = execution.dtype_policy, execution.scales_loss
        self.notices, self.may_gain_by_half = execution.notices, execution.may_gain_by_half
        self.summary = f"TensorFlow on {describe_devices(strategy)}" + (reason and f", as {reason}")
        self._size_blocks(execution.update_seconds, is_on_gpu=execution.is_on_gpu)
        self.block_capacity -= self.block_capacity % execution.group_size(self.block_capacity)
        self._shape = self.block_capacity, self.batch_size
        self._steps: dict[Shape, tuple[ShareLayout, Any]] = {}
        self._blocks: dict[Shape, tuple[BlockGraph, Callable[..., BlockOutput]]] = {}
        self._settle_on_execution()
        self.updates_together = self.execution.group_size(self.block_capacity)

    def start_at(self, updates: int) -> None:
        self._assign(self._updates, updates)
        super().start_at(updates)

    def compiled(self, function: Callable[..., None], *examples: Array) -> Callable[..., object]:
        traced = tf.function(function, autograph=False).get_concrete_function(*examples)

        def on_replicas(*arguments: Any) -> None:
            with self._copies.exchanging(traced):
                for replica, device in enumerate(self._copies.devices):
                    with tf.device(device):
                        captures = self._copies.captures(traced, replica)
                        Inliner().call(traced.graph, [*arguments, *captures])

        replicated = tf.function(on_replicas, autograph=False).get_concrete_function(*examples)

        def call(*arguments: Array) -> None:
            with self._lock, self._copies.in_use(), tf.device(self._copies.devices[0]):
                replicated(*map(tf.constant, arguments))

        return call

    def new_feed(self) -> DatasetFeed:
        self._block(self._shape)
        return DatasetFeed(self._step(self._shape)[0], self._copies.devices)

    def compile(self) -> None:
        """Making it has done that."""

    def run_block(self, feed: Any, sample: Sample) -> Callable[[], BlockResult]:
        count, units = len(sample.weights), sample.units
        shares = feed.take() if feed else self._shares_of(sample)
        with self._lock, self._copies.in_use(), tf.device(self._copies.devices[0]):
            self._move_to(units)
            output = self._block((shares[0].capacity, sample.weights.shape[1]))(shares)
            rescaling = self._rescaling

        def read() -> BlockResult:
            outputs, sums = tf.nest.map_structure(
                lambda *shares: np.concatenate(shares, axis=-1), *output.results
            )
            with np.errstate(invalid="ignore"):  # Divergence is the caller's to report.
                sums = self._in_env_units(sums.mean(axis=1), units, count)
            outputs |= {name: outputs[name][:count] for name in self.update.outputs}
            weights = rescaling.to_env_units(output.weights.numpy()) if feed else np.zeros(0)
            return BlockResult(weights, sums, outputs)

        return read

    def block_graph(self, shape: Shape) -> BlockGraph:
        statistics, weights = (
            [variable.value for variable in group]
            for group in (self._statistics.variables, self._variables)
        )
        (layout, step), execution = self._step(shape), self.execution
        return BlockGraph(
            self.update,
            layout.specs,
            step,
            self.strategy,
            execution,
            self._copies,
            statistics,
            weights,
        )

    def _predict(self, sample: Sample) -> dict[str, Array]:
        """On the first device, a batch at a time."""
        (names, function), zeros = self._prediction, self._layout.zeros(self.batch_size)
        pairs = list(zip(self._layout.fields(sample), tf.nest.flatten(zeros), strict=True))
        with tf.device(self._copies.devices[0]):
            outputs = [
                function(*(z if x is None else x[n].astype(z.dtype, copy=False) for x, z in pairs))
                for n in range(len(sample.weights))
            ]
        return dict(zip(names, map(np.array, zip(*outputs, strict=True)), strict=True))

    @functools.cached_property
    def _prediction(self) -> tuple[list[str], Callable[..., list[Any]]]:
        def on_first_replica(*fields: Any) -> list[Any]:
            return Inliner().call(traced.graph, [*fields, *self._copies.captures(traced, 0)])

        traced = self._trace_prediction()
        function = tf.function(
            on_first_replica,
            traced.structured_input_signature[0],
            autograph=False,
            jit_compile=self.execution.uses_xla,
        )
        return sorted(traced.structured_outputs), function

    def _settle_on_execution(self) -> None:
        """Only running the update shows whether XLA has its ops, and can compile for the device."""
        is_on_gpu = uses_gpu(self.strategy)
        if self.execution.uses_xla:
            try:
                self._try_update()
                return
            except tf.errors.ResourceExhaustedError:
                raise
            except tf.errors.OpError as error:
                cause = f" ({gist(error.message)})" if is_on_gpu else ""
                notice = f"XLA cannot compile this update here{cause}, so it runs as a slower graph"
            self.execution = dataclasses.replace(self.execution, uses_xla=False)
            self._steps, self._blocks, self.notices = {}, {}, (*self.notices, notice)
        if is_on_gpu:
            self._try_update()

    def _try_update(self) -> None:
        shares = self._step(self._shape)[0].split(self.made_up_sample(1))
        with self._copies.rolled_back(), tf.device(self._copies.devices[0]):
            self._block(self._shape)(on_devices(shares, self._copies.devices)).weights.numpy()

    def _step(self, shape: Shape) -> tuple[ShareLayout, Any]:
        """The layout of blocks of this shape, and the traced update for one share of them."""

        def run(batch: Batch) -> Any:
            batch = tf.nest.map_structure(lambda x, like: tf.cast(x, like.dtype), batch, template)
            return self._trace_update(batch, self._updates.value.assign_add(1))

        if shape not in self._steps:
            template = self._layout.zeros(0)
            layout = ShareLayout(self._layout, shape, self.statistics_size, self.replicas)
            with self.tracing(self.replicas, unrolls=self.execution.avoids_host_waits):
                step = trace_step(
                    self.update, run, layout.specs, self.replicas, for_xla=self.execution.uses_xla
                )
            self._copies.captures(step, 0)  # Makes the copies, which a rollback must know of.
            self._steps[shape] = layout, step
        return self._steps[shape]

    def _block(self, shape: Shape) -> Callable[[list[Share]], BlockOutput]:
        if shape not in self._blocks:
            graph = self.block_graph(shape)
            self._blocks[shape] = graph, shared_function(graph.trace())
        return self._blocks[shape][1]

    def _shares_of(self, sample: Sample) -> list[Share]:
        """Without tf.data, which would cost a single update more than the update does."""
        count, batch_size = sample.weights.shape
        shape = 1 << (count - 1).bit_length(), batch_size  # So that it compiles only a few times.
        return on_devices(self._step(shape)[0].split(sample), self._copies.devices)
