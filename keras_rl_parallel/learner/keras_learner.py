"""What both learners share: an update's Keras variables, and the units that they are in."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.envs.observations import split_leaves
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.base import Learner
from keras_rl_parallel.learner.batches import BatchLayout
from keras_rl_parallel.learner.devices import HOST
from keras_rl_parallel.learner.gradient_step import Batch, Update, check_one_for_each_step
from keras_rl_parallel.learner.parameters import NetworkParameters, Parameters
from keras_rl_parallel.learner.rescaling import Rescaling
from keras_rl_parallel.learner.variable_copies import VariableCopies
from keras_rl_parallel.networks.translation import probe_observations
from keras_rl_parallel.networks.weights import read_weights, write_weights
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.scaling import ENV_UNITS, Units
from keras_rl_parallel.replay.standardization import Standardization

_MAX_BLOCK_UPDATES = 256
_MAX_BLOCK_BYTES = 8 << 20
_MAX_GPU_BLOCK_BYTES = 32 << 20  # All weights come back after each block, which a GPU waits for.
_MAX_BLOCK_SECONDS = 0.1
_TIMED_BLOCKS = 4


class Task(NamedTuple):
    """What a learner is to run. The Keras variables are on `device`.

    A `normalizer` is run on each batch. With a `standardization`, batches arrive standardized, and
    the learner only carries the statistics.
    """

    update: Update
    spaces: Spaces
    batch_size: int
    normalizer: NetworkParameters | None = None
    standardization: Standardization | None = None
    device: str = HOST

    @property
    def networks(self) -> list[NetworkParameters]:
        groups = [*self.update.trained, *(target for target, _ in self.update.targets)]
        return [group for group in groups if isinstance(group, NetworkParameters)]

    def describe(self) -> dict[str, str]:
        bounds = {id(n.bound): n.bound for n in [self.normalizer, *self.networks] if n}
        networks = [bound.describe() for bound in bounds.values()]
        networks += [group.label for group in self.update.trained if group.label]
        optimizers = [
            f"{type(step.optimizer).__name__} with {len(step.slots)} variables"
            for step in self.update.gradient_steps
        ]
        return {
            "network": "; ".join(["Standardization"] * bool(self.standardization) + networks),
            "optimizer": ", ".join(optimizers),
        }


class KerasLearner(Learner):
    """Keeps an update's weights and optimizers, in the units of each block.

    It trains copies of them, which reach the Keras variables only within `keras_variables`. Any
    other variable that the update uses is read for each block.
    """

    _copies: VariableCopies
    _dtype_policy: str | None = None
    _scales_loss = False

    def __init__(self, task: Task) -> None:
        update, standardization = task.update, task.standardization
        self._task, self.update = task, update
        self.batch_size, self.noise_size = task.batch_size, update.noise_size
        self._spaces, self._normalizer = task.spaces, task.normalizer
        self._standardized = (
            [leaf.index for leaf in standardization.leaves] if standardization else []
        )
        self._layout = BatchLayout(task.spaces, update, self._standardized)
        self._statistics = task.normalizer or Parameters([])
        if standardization:
            first = keras.Variable(standardization.first_weights(), trainable=False)
            self._statistics = Parameters([first])
        self._groups = [self._statistics, *update.trained, *(pair[0] for pair in update.targets)]
        self._variables = [variable for group in self._groups for variable in group.variables]
        self._networks = task.networks
        self.statistics_size = self._statistics.size
        self.trained_size = self.statistics_size + sum(group.size for group in update.trained)
        self._rescaling = Rescaling.of(self._groups, read_weights(self._variables))
        held = [*self._variables, *(variable for variable, _ in self._rescaling.unit_values())]
        held += [variable for step in update.gradient_steps for variable in step.state]
        self._held = [variable.value for variable in held]
        self._units: Units | None = None  # The last block's.
        self._lock = threading.RLock()  # A callback may set weights while a block is running.

    def _size_blocks(self, update_seconds: float, *, is_on_gpu: bool = False) -> None:
        most_bytes = _MAX_GPU_BLOCK_BYTES if is_on_gpu else _MAX_BLOCK_BYTES
        sample_bytes = 2 * self._spaces.observation.nbytes + self._spaces.action.size
        sample_bytes += sum(4 * math.prod(shape) for shape in self.update.extras.values())
        by_size = most_bytes // (self.batch_size * sample_bytes)
        by_time = int(_MAX_BLOCK_SECONDS / update_seconds)
        self.update_seconds = update_seconds
        self.block_capacity = max(1, min(_MAX_BLOCK_UPDATES, by_size, by_time))

    @contextlib.contextmanager
    def keras_variables(self) -> Iterator[None]:
        """Within it, the update's weights and optimizers may be read and assigned."""
        with self._lock, tf.device(self._task.device), self._copies.lent():
            yield

    @abc.abstractmethod
    def compiled(self, function: Callable[..., None], *examples: Array) -> Callable[..., object]:
        """A fast form of a function that assigns to the update's variables or reads from them."""

    def predict(self, sample: Sample) -> dict[str, Array]:
        with self._lock:
            self._move_to(sample.units)
            self._take_statistics(sample)
            return self._predict(sample)

    @abc.abstractmethod
    def _predict(self, sample: Sample) -> dict[str, Array]: ...

    def _trace_prediction(self) -> Any:
        """A function from the fields of one batch to what the update predicts for them."""

        def predict(*fields: Any) -> dict[str, Any]:
            return self.update.predict(self._prepared(tf.nest.pack_sequence_as(template, fields)))

        template = self._layout.zeros(self.batch_size)
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(template)]
        with self.tracing(), tf.device(self._task.device):
            return tf.function(predict, autograph=False).get_concrete_function(*specs)

    def _take_statistics(self, sample: Sample) -> None:
        if sample.statistics is not None:
            parts = self._statistics.views(sample.statistics)
            for variable, part in zip(self._statistics.variables, parts, strict=True):
                self._assign(variable, part)

    def start_at(self, updates: int) -> None:
        """Go on from an earlier run's place in the target and learning-rate schedules."""
        with self.keras_variables():
            for gradient_step in self.update.gradient_steps:
                gradient_step.start_at(updates)

    def made_up_sample(self, count: int) -> Sample:
        """So many batches of random steps."""
        rng, shape = np.random.default_rng(0), (count, self.batch_size)
        steps = self._layout.zeros(*shape).transitions
        observations = probe_observations(self._spaces.observation, self.batch_size)
        for field, leaf in zip(steps.observation, split_leaves(observations), strict=True):
            field[...] = leaf[rng.integers(len(leaf), size=shape)]
        ones = np.ones(shape, np.float32)
        steps = steps._replace(reward=rng.random(shape, np.float32), discount=0.9 * ones)
        noise = rng.standard_normal((*shape, self.noise_size), np.float32)
        return Sample(steps, ones, ones, 0, noise, self.weights()[: self.statistics_size])

    def measure(self, seconds: float) -> float:
        """An update's time on made-up data, in the quickest of a few blocks. It learns nothing."""
        groups = int(seconds / _TIMED_BLOCKS / self.update_seconds / self.updates_together)
        count = min(max(1, groups) * self.updates_together, self.block_capacity)
        sample, ends = self.made_up_sample(count), list[float]()
        with contextlib.closing(self.new_feed()) as feed, self._lock, self._copies.rolled_back():
            feed.put(sample)
            while len(ends) < 3 or ends[-1] - ends[0] < seconds:  # The first block is not counted.
                feed.put(sample)
                self.run_block(feed, sample)()
                ends.append(time.perf_counter())
        return float(np.diff(ends).min()) / count

    def set_learning_rate(self, rate: float) -> None:
        with self.keras_variables():
            for gradient_step in self.update.gradient_steps:
                if not gradient_step.has_own_rate:
                    gradient_step.optimizer.learning_rate = rate

    def weights(self) -> Array:
        with self._lock:
            return self._rescaling.to_env_units(self._read(self._variables))

    def get_state(self) -> dict[str, Array]:
        with self.keras_variables():
            arrays = {name: np.asarray(slot.numpy()) for name, slot in self._slots().items()}
            own = read_weights(self._variables)
            arrays["weights"] = self._rescaling.to_env_units(own.copy())
            arrays["units"] = self._rescaling.get_state()
            if self._scales_loss:
                steps = self.update.gradient_steps
                arrays["loss_scales"] = read_weights([step.loss_scale for step in steps])
        # Converting back would round, and a resumed run must go on exactly.
        return arrays if np.array_equal(own, arrays["weights"]) else arrays | {"own_weights": own}

    def set_state(self, arrays: dict[str, Array], updates: int) -> None:
        with self.keras_variables():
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
            for step, scale in zip(
                self.update.gradient_steps, arrays.get("loss_scales", ()), strict=False
            ):
                step.loss_scale.assign(scale)
            self.start_at(updates)

    def describe(self) -> dict[str, str]:
        return self._task.describe()

    def _slots(self) -> dict[str, keras.Variable]:
        slots = [
            slot for gradient_step in self.update.gradient_steps for slot in gradient_step.slots
        ]
        return {f"optimizer_{number}": slot for number, slot in enumerate(slots)}

    def load_weights(self, weights: Array) -> None:
        with self.keras_variables():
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

    def _move_to(self, units: Units) -> None:
        """Take on a block's units. Only a few small layers change, so only those are written."""
        if units is self._units or units is ENV_UNITS:
            return
        before = self._read(self._variables)
        rescaling = self._rescaling.moved_to(units, weights := before.copy())
        everything = Parameters(self._variables)
        pairs = zip(everything.views(before), everything.views(weights), strict=True)
        for variable, (old, new) in zip(self._variables, pairs, strict=True):
            if not np.array_equal(old, new):
                self._assign(variable, new)
        self._use(rescaling)
        self._units = units

    def _use(self, rescaling: Rescaling) -> None:
        self._rescaling = rescaling
        for variable, value in rescaling.unit_values():
            self._assign(variable, value)
        for step in self.update.gradient_steps:
            if step.flat is not None:
                self._assign(step.flat, self._read(step.variables))

    def _read(self, variables: list[keras.Variable]) -> Array:
        """The true values of some of the update's variables, as one vector."""
        values = [self._copies.value(variable.value) for variable in variables]
        return np.concatenate(values, axis=None, dtype=np.float32, casting="unsafe")

    def _assign(self, variable: keras.Variable, value: Any) -> None:
        self._copies.assign(variable.value, value)

    def _in_env_units(self, sums: Sequence[float], units: Units, count: int) -> dict[str, float]:
        """The sums over `count` updates of each metric's mean."""
        converted = {}
        for name, total in zip(self.update.metrics, sums, strict=True):
            power, sign = self.update.metric_units.get(name, (0, 0))
            converted[name] = float(total) * units.scale**power + sign * units.shift * count
        return converted

    @contextlib.contextmanager
    def tracing(self, replicas: int = 1, *, unrolls: bool = False) -> Iterator[None]:
        """Put the models' layers as they are in training, for as long as the update is traced."""
        policy = self._dtype_policy
        for gradient_step in self.update.gradient_steps:
            gradient_step.scales_loss = self._scales_loss
        with contextlib.ExitStack() as changes:
            for network in self._networks:
                changes.enter_context(
                    network.as_trained(replicas=replicas, policy=policy, unrolls=unrolls)
                )
            try:
                yield
            except tf.errors.OperatorNotAllowedInGraphError as error:
                error.add_note("An update is traced, so write `tf.cond` or `tf.where` for `if`.")
                raise

    def _trace_update(self, batch: Batch, number: Any) -> Mapping[str, Any]:
        """The graph of one update, on a batch or on one replica's share of it."""
        values = self.update(self._prepared(batch), number)
        wanted = {*self.update.metrics, *self.update.outputs}
        if missing := wanted - (values or {}).keys():
            raise ValueError(
                f"{type(self.update).__name__} returned no {min(missing)!r}. Return it, or "
                "leave it out of the update's `metrics` and `outputs`."
            )
        for name in wanted:
            check_one_for_each_step(repr(name), values[name], batch.weights.shape[0])
        return values

    def _prepared(self, batch: Batch) -> Batch:
        steps = batch.transitions._replace(
            observation=self._normalized(batch.transitions.observation),
            next_observation=self._normalized(batch.transitions.next_observation),
        )
        return batch._replace(transitions=steps)

    def _normalized(self, leaves: Sequence[Any]) -> list[Any]:
        leaves = [tf.cast(leaf, tf.float32) for leaf in leaves]
        return tf.nest.flatten(self._normalizer(*leaves)) if self._normalizer else leaves
