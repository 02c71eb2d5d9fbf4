"""The fused loop: one compiled call runs a whole block of updates."""

from __future__ import annotations

import abc
import contextlib
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.descent import Batch, Descent
from keras_rl_parallel.learner.engine import choose_engine
from keras_rl_parallel.learner.feed import Block, Feed
from keras_rl_parallel.learner.function_cache import shared_function
from keras_rl_parallel.learner.network import Network, Weights
from keras_rl_parallel.learner.rescaling import Rescaling
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.weights import flatten, read_weights, unflatten, write_weights
from keras_rl_parallel.replay.scaling import Units
from keras_rl_parallel.replay.standardization import Standardization

_MAX_BLOCK_UPDATES = 256
_MAX_BLOCK_BYTES = 8 << 20
_MAX_BLOCK_SECONDS = 0.1


class Update(abc.ABC):
    """An algorithm's learning rule. Make it inside the strategy's scope."""

    trained: Sequence[Weights]  # The policy first.
    targets: Sequence[tuple[Network, Network]]  # Each target network, and the one that it follows.
    descents: Sequence[Descent]
    metrics: Sequence[str]  # "loss" and "q" among them.
    noise_size = 0  # Standard normal draws that it needs for each sample.
    # For each metric that is in the units of values: the power of the scale, and the shift's sign.
    metric_units: ClassVar[Mapping[str, tuple[int, int]]] = {
        "loss": (2, 0),
        "q": (1, 1),
        "actor_loss": (1, -1),
        "temperature": (1, 0),
    }

    @abc.abstractmethod
    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        """Run update `number` (from 1). Return "td_error" and each metric, for each sample.

        It may add "gap": how much less the sample's action is worth than the best one.
        """


class BlockOutput(NamedTuple):
    """Tensors, left for another thread to read while the next block runs."""

    td_errors: Any  # [capacity, batch_size]
    metric_sums: Any  # Over the block's updates, of each batch's mean.
    weights: Any
    q: Any  # [batch_size], of the last update.
    gaps: Any  # [capacity, batch_size]
    rescaling: Any = ()  # Which takes `weights` to the env's units.


class Learner:
    """Runs an update over blocks of batches, in the units that each block brings.

    Its weights, as one vector, are the observations' statistics, then the trained ones, then the
    targets. It takes and gives them in the env's units. A `normalizer` is run on each batch; with a
    `standardization`, batches arrive standardized, and it only carries the statistics.
    """

    def __init__(
        self,
        update: Update,
        strategy: tf.distribute.Strategy,
        spaces: Spaces,
        batch_size: int,
        *,
        normalizer: Network | None = None,
        standardization: Standardization | None = None,
        mixed_precision: bool | str = False,
    ) -> None:
        self.update = update
        self.strategy = strategy
        self.batch_size = batch_size
        self._spaces = spaces
        self._normalizer = normalizer
        self._standardized = (
            [leaf.index for leaf in standardization.leaves] if standardization else []
        )
        self._statistics = normalizer or Weights([])
        if standardization:
            with strategy.scope():
                first = keras.Variable(standardization.first_weights(), trainable=False)
            self._statistics = Weights([first])
        self._groups = [self._statistics, *update.trained, *(pair[0] for pair in update.targets)]
        self._variables = [variable for group in self._groups for variable in group.variables]
        self._networks = [group for group in self._groups[1:] if isinstance(group, Network)]
        self.statistics_size = self._statistics.size
        self.trained_size = self.statistics_size + sum(group.size for group in update.trained)
        self._rescaling = Rescaling.of(self._groups, read_weights(self._variables))
        self._units: Units | None = None  # The last block's.
        self._lock = threading.Lock()  # A callback may set weights while a block is running.
        with tf.device(strategy.extended.worker_devices[0]):
            self._updates = tf.Variable(0, dtype=tf.int64, trainable=False)

        self.engine = engine = choose_engine(self._networks, strategy, batch_size, mixed_precision)
        sample_bytes = 2 * spaces.observation.nbytes + spaces.action.size
        self.block_capacity = max(
            1,
            min(
                _MAX_BLOCK_UPDATES,
                _MAX_BLOCK_BYTES // (batch_size * sample_bytes),
                int(_MAX_BLOCK_SECONDS / engine.update_seconds),
            ),
        )
        # XLA cannot compile across devices, so with several it gets each one's own share of work.
        self.is_fused = is_fused = engine.uses_xla and strategy.num_replicas_in_sync == 1
        for descent in update.descents:
            descent.compiles_gradients = engine.uses_xla and not is_fused
            descent.compiles_optimizer = engine.compiles_only_optimizer
            descent.scales_loss = engine.scales_loss
        self._compiled_block = tf.function(self.block, jit_compile=is_fused, autograph=False)
        self._next_block: Any = None

    def start_at(self, updates: int) -> None:
        """Go on from an earlier run's place in the target and learning-rate schedules."""
        self._updates.assign(updates)
        for descent in self.update.descents:
            descent.start_at(updates)

    def set_learning_rate(self, rate: float) -> None:
        with self._lock:
            for descent in self.update.descents:
                if not descent.has_own_rate:
                    descent.optimizer.learning_rate = rate

    def new_feed(self) -> Feed:
        """The first call also traces the update, so call it from the thread that has the models."""
        sizes = self.update.noise_size, self.statistics_size
        feed = Feed(self._spaces, self.block_capacity, self.batch_size, *sizes, self._standardized)
        try:
            self._next_block = self._next_block or self._trace(feed)
        except BaseException:
            feed.close()
            raise
        return feed

    def run_block(self, feed: Feed, units: Units | None = None) -> BlockOutput:
        """Take the feed's next block, waiting for it if need be, and run its updates."""
        with self._lock:
            if units and units is not self._units:
                self._rescale(units)
            return self._next_block(feed.iterator)._replace(rescaling=self._rescaling)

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

    def describe_networks(self) -> str:
        bounds = {id(n.bound): n.bound for n in [self._normalizer, *self._networks] if n}
        parts = [bound.describe() for bound in bounds.values()]
        return "; ".join(["Standardization"] * bool(self._standardized) + parts)

    def describe_optimizers(self) -> str:
        return ", ".join(
            f"{type(descent.optimizer).__name__} with {len(descent.slots)} variables"
            for descent in self.update.descents
        )

    def _slots(self) -> dict[str, keras.Variable]:
        slots = [slot for descent in self.update.descents for slot in descent.slots]
        return {f"optimizer_{number}": slot for number, slot in enumerate(slots)}

    def load_weights(self, weights: Array) -> None:
        """Set all weights, or the first few networks'. The targets of those then copy them."""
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
                    target.follow(source, 1.0)
            self._use(rescaling)
            self._units = None

    def _rescale(self, units: Units) -> None:
        """Only a few small layers change, so only those are written."""
        before = read_weights(self._variables)
        rescaling = self._rescaling.moved_to(units, weights := before.copy())
        everything = Weights(self._variables)
        pairs = zip(everything.views(before), everything.views(weights), strict=True)
        for variable, (old, new) in zip(self._variables, pairs, strict=True):
            if not np.array_equal(old, new):
                variable.assign(new)
        self._use(rescaling)
        self._units = units

    def _use(self, rescaling: Rescaling) -> None:
        self._rescaling = rescaling
        rescaling.assign_units()
        for descent in self.update.descents:
            descent.reload()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        replicas, policy = self.strategy.num_replicas_in_sync, self.engine.dtype_policy
        with contextlib.ExitStack() as changes:
            for network in self._networks:
                changes.enter_context(network.as_trained(replicas=replicas, policy=policy))
            yield

    def _trace(self, feed: Feed) -> Any:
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

        def one_update(index: Any, td_errors: Any, gaps: Any, sums: Any, _: Any) -> tuple[Any, ...]:
            batch = self._batch(shares, index)
            values = self.update(batch, done + tf.cast(index, tf.int64) + 1)
            td_errors = tf.tensor_scatter_nd_update(td_errors, [[index]], [values["td_error"]])
            if "gap" in values:
                gaps = tf.tensor_scatter_nd_update(gaps, [[index]], [values["gap"]])
            sums += [values[name] for name in self.update.metrics]
            return index + 1, td_errors, gaps, sums, values["q"]

        _, td_errors, gaps, sums, q = tf.while_loop(
            lambda index, *_: index < block.count,
            one_update,
            (
                0,
                tf.zeros((capacity, batch_size)),
                tf.zeros((capacity, batch_size)),
                tf.zeros((len(self.update.metrics), batch_size)),
                tf.zeros(batch_size),
            ),
            parallel_iterations=1,
        )
        self._updates.assign_add(tf.cast(block.count, tf.int64))
        weights = flatten(self._variables)
        return BlockOutput(td_errors, tf.reduce_mean(sums, axis=1), weights, q, gaps)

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
