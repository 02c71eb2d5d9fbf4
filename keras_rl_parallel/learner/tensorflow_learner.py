"""The TensorFlow learner, in which one compiled call runs a whole block of updates."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.base import BlockResult, Learner
from keras_rl_parallel.learner.execution import choose_execution
from keras_rl_parallel.learner.feed import Block, DatasetFeed
from keras_rl_parallel.learner.function_cache import shared_function
from keras_rl_parallel.learner.gradient_step import Batch, Update, check_one_for_each_step
from keras_rl_parallel.learner.parameters import NetworkParameters, Parameters
from keras_rl_parallel.learner.rescaling import Rescaling
from keras_rl_parallel.networks.weights import flatten, read_weights, unflatten, write_weights
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.scaling import ENV_UNITS, Units
from keras_rl_parallel.replay.standardization import Standardization

_MAX_BLOCK_UPDATES = 256
_MAX_BLOCK_BYTES = 8 << 20
_MAX_BLOCK_SECONDS = 0.1


class BlockOutput(NamedTuple):
    """Tensors, left for another thread to read while the next block runs."""

    outputs: dict[str, Any]  # [capacity, batch_size], but "q" is [batch_size], of the last update.
    metric_sums: Any  # Over the block's updates, of each batch's mean.
    weights: Any


class TensorFlowLearner(Learner):
    """Runs an update under a `MirroredStrategy`, fed by tf.data, in the units of each block.

    A `normalizer` is run on each batch. With a `standardization`, batches arrive standardized, and
    the learner only carries the statistics.
    """

    def __init__(
        self,
        update: Update,
        strategy: tf.distribute.Strategy,
        spaces: Spaces,
        batch_size: int,
        *,
        normalizer: NetworkParameters | None = None,
        standardization: Standardization | None = None,
        mixed_precision: bool | str = False,
    ) -> None:
        self.update = update
        self.strategy = strategy
        self.batch_size, self.noise_size = batch_size, update.noise_size
        self._spaces = spaces
        self._normalizer = normalizer
        self._standardized = (
            [leaf.index for leaf in standardization.leaves] if standardization else []
        )
        self._statistics = normalizer or Parameters([])
        if standardization:
            with strategy.scope():
                first = keras.Variable(standardization.first_weights(), trainable=False)
            self._statistics = Parameters([first])
        self._groups = [self._statistics, *update.trained, *(pair[0] for pair in update.targets)]
        self._variables = [variable for group in self._groups for variable in group.variables]
        self._networks = [
            group for group in self._groups[1:] if isinstance(group, NetworkParameters)
        ]
        self.statistics_size = self._statistics.size
        self.trained_size = self.statistics_size + sum(group.size for group in update.trained)
        self._rescaling = Rescaling.of(self._groups, read_weights(self._variables))
        self._units: Units | None = None  # The last block's.
        self._lock = threading.Lock()  # A callback may set weights while a block is running.
        with tf.device(strategy.extended.worker_devices[0]):
            self._updates = tf.Variable(0, dtype=tf.int64, trainable=False)

        self.execution = execution = choose_execution(
            self._networks, strategy, batch_size, mixed_precision
        )
        sample_bytes = 2 * spaces.observation.nbytes + spaces.action.size
        self.block_capacity = max(
            1,
            min(
                _MAX_BLOCK_UPDATES,
                _MAX_BLOCK_BYTES // (batch_size * sample_bytes),
                int(_MAX_BLOCK_SECONDS / execution.update_seconds),
            ),
        )
        # XLA cannot compile across devices, so with several it gets each one's own share of work.
        self.is_fused = is_fused = execution.uses_xla and strategy.num_replicas_in_sync == 1
        for gradient_step in update.gradient_steps:
            gradient_step.compiles_gradients = execution.uses_xla and not is_fused
            gradient_step.compiles_optimizer = execution.compiles_only_optimizer
            gradient_step.scales_loss = execution.scales_loss
        self._compiled_block = tf.function(self.block, jit_compile=is_fused, autograph=False)
        self._next_block: Any = None

    def start_at(self, updates: int) -> None:
        """Go on from an earlier run's place in the target and learning-rate schedules."""
        self._updates.assign(updates)
        for gradient_step in self.update.gradient_steps:
            gradient_step.start_at(updates)

    def set_learning_rate(self, rate: float) -> None:
        with self._lock:
            for gradient_step in self.update.gradient_steps:
                if not gradient_step.has_own_rate:
                    gradient_step.optimizer.learning_rate = rate

    def new_feed(self) -> DatasetFeed:
        shape = self.block_capacity, self.batch_size
        feed = DatasetFeed(
            self._spaces, shape, self.update, self.statistics_size, self._standardized
        )
        try:
            self._next_block = self._next_block or self._trace(feed)
        except BaseException as error:
            feed.close()
            if isinstance(error, tf.errors.OperatorNotAllowedInGraphError):
                error.add_note("An update is traced, so write `tf.cond` or `tf.where` for `if`.")
            raise
        return feed

    def run_block(self, feed: Any, sample: Sample | None = None) -> Callable[[], BlockResult]:
        count, units = (len(sample.weights), sample.units) if sample else (0, ENV_UNITS)
        with self._lock:
            if units is not self._units and units is not ENV_UNITS:
                self._rescale(units)
            output, rescaling = self._next_block(feed.iterator), self._rescaling

        def read() -> BlockResult:
            sums = {}
            for name, total in zip(self.update.metrics, output.metric_sums.numpy(), strict=True):
                power, sign = self.update.metric_units.get(name, (0, 0))
                sums[name] = float(total) * units.scale**power + sign * units.shift * count
            arrays = {name: tensor.numpy() for name, tensor in output.outputs.items()}
            arrays |= {name: arrays[name][:count] for name in self.update.outputs}
            return BlockResult(rescaling.to_env_units(output.weights.numpy()), sums, arrays)

        return read

    def weights(self) -> Array:
        with self._lock:
            return self._rescaling.to_env_units(read_weights(self._variables))

    def get_state(self) -> dict[str, Array]:
        with self._lock:
            arrays = {name: np.asarray(slot.numpy()) for name, slot in self._slots().items()}
            own = read_weights(self._variables)
            arrays["weights"] = self._rescaling.to_env_units(own.copy())
            arrays["units"] = self._rescaling.get_state()
        # Converting back would round, and a resumed run must go on exactly.
        return arrays if np.array_equal(own, arrays["weights"]) else arrays | {"own_weights": own}

    def set_state(self, arrays: dict[str, Array], updates: int) -> None:
        self.load_weights(arrays["weights"])
        own = arrays.get("own_weights", arrays["weights"])
        if "units" in arrays and arrays["units"].shape == self._rescaling.get_state().shape:
            stored = self._rescaling.with_state(arrays["units"])
            # They differ if a setting has changed what is scaled.
            if np.array_equal(stored.to_env_units(own.copy()), arrays["weights"]):
                write_weights(self._variables, own)
                self._use(stored)
        for name, slot in self._slots().items():
            slot.assign(arrays[name])
        self.start_at(updates)

    def describe(self) -> dict[str, str]:
        bounds = {id(n.bound): n.bound for n in [self._normalizer, *self._networks] if n}
        networks = [bound.describe() for bound in bounds.values()]
        optimizers = [
            f"{type(step.optimizer).__name__} with {len(step.slots)} variables"
            for step in self.update.gradient_steps
        ]
        return {
            "network": "; ".join(["Standardization"] * bool(self._standardized) + networks),
            "optimizer": ", ".join(optimizers),
        }

    def _slots(self) -> dict[str, keras.Variable]:
        slots = [
            slot for gradient_step in self.update.gradient_steps for slot in gradient_step.slots
        ]
        return {f"optimizer_{number}": slot for number, slot in enumerate(slots)}

    def load_weights(self, weights: Array) -> None:
        with self._lock:
            ends = itertools.accumulate(group.size for group in self._groups)
            given = {
                g: end for g, end in zip(self._groups, ends, strict=True) if end <= len(weights)
            }
            whole = self._rescaling.to_env_units(read_weights(self._variables))
            size = max(given.values())
            whole[:size] = weights[:size]
            rescaling = Rescaling.of(self._groups, whole)
            write_weights(self._variables, rescaling.to_env_units(whole))  # Resets what is fixed.
            for target, source in self.update.targets:
                if source in given and target not in given:
                    target.soft_update(source, 1.0)
            self._use(rescaling)
            self._units = None

    def _rescale(self, units: Units) -> None:
        """Only a few small layers change, so only those are written."""
        before = read_weights(self._variables)
        rescaling = self._rescaling.moved_to(units, weights := before.copy())
        everything = Parameters(self._variables)
        pairs = zip(everything.views(before), everything.views(weights), strict=True)
        for variable, (old, new) in zip(self._variables, pairs, strict=True):
            if not np.array_equal(old, new):
                variable.assign(new)
        self._use(rescaling)
        self._units = units

    def _use(self, rescaling: Rescaling) -> None:
        self._rescaling = rescaling
        rescaling.assign_units()
        for gradient_step in self.update.gradient_steps:
            gradient_step.reload()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        replicas, policy = self.strategy.num_replicas_in_sync, self.execution.dtype_policy
        with contextlib.ExitStack() as changes:
            for network in self._networks:
                changes.enter_context(network.as_trained(replicas=replicas, policy=policy))
            yield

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
            values = self.update(self._batch(shares, index), done + tf.cast(index, tf.int64) + 1)
            wanted = {*self.update.metrics, *self.update.outputs}
            if missing := wanted - (values or {}).keys():
                raise ValueError(
                    f"{type(self.update).__name__} returned no {min(missing)!r}. Return it, or "
                    "leave it out of the update's `metrics` and `outputs`."
                )
            for name in wanted:
                check_one_for_each_step(repr(name), values[name], batch_size)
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

    def _batch(self, shares: list[Batch], index: Any) -> Batch:
        def on_replica(context: Any) -> Batch:
            replica = context.replica_id_in_sync_group
            with tf.device(self.strategy.extended.worker_devices[replica]):
                batch = tf.nest.map_structure(lambda x: tf.gather(x, index), shares[replica])
                steps = batch.transitions._replace(
                    observation=self._prepared(batch.transitions.observation),
                    next_observation=self._prepared(batch.transitions.next_observation),
                )
                return batch._replace(transitions=steps)

        return self.strategy.experimental_distribute_values_from_function(on_replica)

    def _prepared(self, leaves: Sequence[Any]) -> list[Any]:
        leaves = [tf.cast(leaf, tf.float32) for leaf in leaves]
        return tf.nest.flatten(self._normalizer(*leaves)) if self._normalizer else leaves
