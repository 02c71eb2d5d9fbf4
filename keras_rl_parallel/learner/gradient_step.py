"""The parts of a learning rule: an update on one batch, and a gradient step."""

from __future__ import annotations

import abc
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.learner.parameters import NetworkParameters, Parameters
from keras_rl_parallel.learner.replica import current_replica
from keras_rl_parallel.networks.weights import flatten, unflatten
from keras_rl_parallel.replay.storage import Transitions

_ELEMENTWISE_OPTIMIZERS = ("Adam", "Adamax", "Nadam", "RMSprop", "SGD")
_MOST_WEIGHTS_TO_JOIN = 30_000  # Checkpoints depend on it: it decides the shapes of the slots.
_LARGEST_LOSS_SCALE = 2.0**15
_UPDATES_TO_DOUBLE_LOSS_SCALE = 2000


class Batch(NamedTuple):
    """One update's steps. Each observation is a list of float32 leaves, ready for networks."""

    transitions: Transitions
    weights: Any  # Importance weights, which the gradient step applies.
    noise: Any  # [B, noise_size], standard normal.


Changes = list[tuple[Any, Any]]  # Variables, and their new values.


class TrainingPasses:
    """Runs networks in training mode, and gathers their penalties and moving statistics."""

    def __init__(self, seed: Any) -> None:
        self.penalty: Any = 0.0
        self.changes: Changes = []
        self._seed = seed

    def __call__(self, network: NetworkParameters, *inputs: Any) -> Any:
        self._seed = self._seed + tf.constant([1, 0], tf.int64)
        result = network.run(inputs, self._seed, training=True)
        self.penalty += result.penalty
        self.changes += [(network.variables[i], value) for i, value in result.new_weights.items()]
        return result.output

    def without_noise(self, network: NetworkParameters, *inputs: Any) -> Any:
        """As in inference, but with its penalties."""
        result = network.run(inputs, [0, 0], training=False, penalizes=True)
        self.penalty += result.penalty
        return result.output


# From a replica's batch to its loss for each sample, and other values for each.
Loss = Callable[[Batch, TrainingPasses], tuple[Any, dict[str, Any]]]


class GradientStep:
    """Minimises a loss over some weights. With several replicas, it sums their gradients."""

    def __init__(
        self,
        trained: Sequence[Parameters],
        optimizer: keras.Optimizer,
        max_grad_norm: float | None,
        seed: int,
        weight_decay: float = 0.0,
        updates_apart: int = 1,
        held_updates: int = 0,
    ) -> None:
        """For `held_updates` the weights stay as they are, and over as many more they speed up."""
        self.has_own_rate = False  # Apart from the agent's learning rate.
        self._held_updates = held_updates
        self.optimizer = optimizer
        self.scales_loss = False
        self.variables = [variable for weights in trained for variable in weights.trainable]
        self._max_grad_norm = max_grad_norm
        self._weight_decay = weight_decay
        # Not a constant, so that agents with other seeds can share the compiled update.
        self._seed = keras.Variable(seed % 2**20, dtype="int64", trainable=False, name="seed")
        self.loss_scale = keras.Variable(_LARGEST_LOSS_SCALE, trainable=False, name="loss_scale")
        self._schedule_offset = _shift_schedule(optimizer, updates_apart)
        self._updates_apart = updates_apart
        # One vector takes a fraction of the kernels, to compile and to run. For a large one,
        # joining and splitting it cost more than that saves.
        self.flat = None
        is_small = sum(weights.size for weights in trained) <= _MOST_WEIGHTS_TO_JOIN
        if is_small and _is_elementwise(optimizer, self.variables):
            self.flat = keras.Variable(flatten(self.variables).numpy(), name="flat")
        _exclude_copies_from_decay(optimizer, trained)
        # Keras's own accumulation would count every update as a step, and decay weights in each.
        self._accumulated_steps = optimizer.gradient_accumulation_steps or 1
        optimizer.gradient_accumulation_steps = None
        optimizer.build(optimized := self.variables if self.flat is None else [self.flat])
        self._sums: list[keras.Variable] = []
        if self._accumulated_steps > 1:
            shapes = [(), *(variable.shape for variable in optimized)]  # The count comes first.
            self._sums = [keras.Variable("zeros", shape, trainable=False) for shape in shapes]

    def step(self, loss: Loss, batch: Batch, number: Any) -> dict[str, Any]:
        """Take one step of the optimizer. Pass on the `batch` and `number` that the update got.

        `loss(batch, train)` returns a loss for each step, and a dict of other values for each. It
        calls a network that it trains as `train(network, *inputs)`.

        Returns the loss's other values, with the weighted loss as "loss".
        """
        stream = self._seed.value * 1024 + 16 * tf.cast(current_replica().number, tf.int64)
        passes = TrainingPasses(tf.stack([stream, number * 16 % 2**30]))
        gradient, values = self._gradients(loss, batch, passes)
        gradient, changes = _over_replicas(gradient, passes.changes)
        if not self.scales_loss:
            self._descend(gradient, changes, number)
            return values
        # Small gradients vanish in float16 unless scaled up. One that overflows is dropped.
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(part)) for part in gradient])
        scale = tf.convert_to_tensor(self.loss_scale.value)
        unscaled = [part / scale for part in gradient]
        tf.cond(is_finite, lambda: self._descend(unscaled, changes, number), lambda: None)
        factor = tf.where(is_finite, 2 ** (1 / _UPDATES_TO_DOUBLE_LOSS_SCALE), 0.5)
        self.loss_scale.assign(tf.clip_by_value(scale * factor, 1.0, _LARGEST_LOSS_SCALE))
        return values

    @property
    def slots(self) -> list[keras.Variable]:
        """The optimizer's state. Not its learning rate, which is the user's to change."""
        rate = internals.rate_holder(self.optimizer)
        return [each for each in [*self.optimizer.variables, *self._sums] if each is not rate]

    @property
    def state(self) -> list[keras.Variable]:
        """All of its own variables, which only the learner assigns to."""
        others = [self.flat, self._seed, self.loss_scale, self._schedule_offset]
        others.append(internals.rate_holder(self.optimizer))
        return [*self.slots, *(each for each in others if isinstance(each, keras.Variable))]

    def start_at(self, updates: int) -> None:
        # Adam's bias correction reads the same counter, and is wrong for fresh moments unless it
        # starts at 0. So only a schedule is shifted.
        if self._schedule_offset is not None:
            counted = int(self.optimizer.iterations.numpy()) * self._updates_apart
            self._schedule_offset.assign(updates // self._accumulated_steps - counted)

    def reload(self) -> None:
        """Call after assigning to the network's weights from outside."""
        if self.flat is not None:
            self.flat.assign(flatten(self.variables))

    def _descend(self, gradient: list[Any], changes: Changes, number: Any) -> None:
        moved = [*self.variables, *(pair[0] for pair in changes)] if self._held_updates else []
        before = [tf.identity(variable.value) for variable in moved]
        (self._accumulate if self._sums else self._apply)(gradient)
        for variable, value in changes:
            variable.assign(value)
        if moved:
            share = tf.clip_by_value(tf.cast(number, tf.float32) / self._held_updates - 1, 0, 1)
            for variable, old in zip(moved, before, strict=True):
                variable.assign(old + tf.cast(share, old.dtype) * (variable.value - old))
            self.reload()

    def _accumulate(self, gradient: list[Any]) -> None:
        count, *sums = self._sums
        for total, part in zip(sums, gradient, strict=True):
            total.assign(total + part)
        count.assign(count + 1)

        def apply_mean() -> None:
            self._apply([total / self._accumulated_steps for total in sums])
            for variable in self._sums:
                variable.assign(tf.zeros(variable.shape))

        tf.cond(count.value >= self._accumulated_steps, apply_mean, lambda: None)

    def _apply(self, gradient: list[Any]) -> None:
        if self._weight_decay:
            self._decay_kernels()
        self.optimizer.apply(self._clipped(gradient))
        if self.flat is not None:
            parts = unflatten(self.flat.value, self.variables)
            for variable, part in zip(self.variables, parts, strict=True):
                variable.assign(part)

    def _decay_kernels(self) -> None:
        """Apart from the gradient, as in AdamW."""
        share = self._weight_decay * tf.cast(self.optimizer.learning_rate, tf.float32)
        if self.flat is None:
            for variable in self.variables:
                if len(variable.shape) > 1:
                    variable.assign(variable * tf.cast(1 - share, variable.dtype))
        else:
            masks = [np.full(math.prod(v.shape), len(v.shape) > 1) for v in self.variables]
            self.flat.assign(self.flat * (1 - share * np.concatenate(masks, dtype=np.float32)))

    def _gradients(
        self, loss: Loss, batch: Batch, passes: TrainingPasses
    ) -> tuple[Any, dict[str, Any]]:
        replica = current_replica()
        with tf.GradientTape() as tape, replica.for_layers():
            if not isinstance(result := loss(batch, passes), tuple):
                raise TypeError("A loss must return its value for each step, and a dict of others.")
            losses, values = result
            check_one_for_each_step("The loss", losses, batch.weights.shape[0])
            losses = losses * batch.weights + passes.penalty
            share = tf.reduce_mean(losses) / replica.total
            if self.scales_loss:
                share *= self.loss_scale.value
        found = zip(tape.gradient(share, self.variables), self.variables, strict=True)
        parts = [tf.zeros(v.shape) if part is None else part for part, v in found]
        # An embedding's is sparse.
        parts = [tf.cast(tf.convert_to_tensor(part), tf.float32) for part in parts]
        return parts if self.flat is None else [flatten(parts)], {**values, "loss": losses}

    def _clipped(self, gradient: list[Any]) -> list[Any]:
        if (limit := self._max_grad_norm) is None:
            return gradient
        share = limit / tf.maximum(tf.linalg.global_norm(gradient), limit)
        return [part * share for part in gradient]


def _over_replicas(gradient: list[Any], changes: Changes) -> tuple[list[Any], Changes]:
    """The sum of the gradients and the mean of the moving statistics, in one all-reduce."""
    replica = current_replica()
    if replica.total == 1:
        return gradient, changes
    floats = [(variable, value) for variable, value in changes if "float" in variable.dtype]
    parts = [*gradient, *(value / replica.total for _, value in floats)]
    sums = unflatten(replica.all_reduce(flatten(parts)), parts)
    pairs = zip(floats, sums[len(gradient) :], strict=True)
    means = [(variable, tf.cast(mean, variable.dtype)) for (variable, _), mean in pairs]
    return sums[: len(gradient)], means + [pair for pair in changes if "float" not in pair[0].dtype]


class Update(abc.ABC):
    """An algorithm's learning rule: one update on one batch.

    Write it as for one device. With several, each runs it on its own share of the batch, and a
    `GradientStep` sums their gradients.

    Attributes:
        trained: The parameters that are saved with a model. First come those of each role.
        targets: Each target network, and the one that it follows.
        gradient_steps: Every `GradientStep` that it takes.
        metrics: The values whose means go to TensorBoard. By default "loss" and "q".
        outputs: The values that go back to the replay for each step. By default that is
            "td_error", which sets priorities. "gap" is how much less the step's action is worth
            than the best one, or NaN if this update has not judged that.
        noise_size: Standard normal draws that it needs for each step, as `batch.noise`.
        extras: The shape of each field that the policy records, for `transitions.extras`.
        sequence_length: A device's share of a batch must hold whole sequences of so many steps.
    """

    trained: Sequence[Parameters]
    targets: Sequence[tuple[NetworkParameters, NetworkParameters]] = ()
    gradient_steps: Sequence[GradientStep]
    metrics: Sequence[str] = ("loss", "q")
    outputs: Sequence[str] = ("td_error",)
    noise_size = 0
    sequence_length = 1
    extras: Mapping[str, tuple[int, ...]] = types.MappingProxyType({})
    # For each metric that is in the units of values: the power of the scale, and the shift's sign.
    metric_units: ClassVar[Mapping[str, tuple[int, int]]] = {
        "loss": (2, 0),
        "q": (1, 1),
        "actor_loss": (1, -1),
        "temperature": (1, 0),
    }

    @abc.abstractmethod
    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        """Run update `number` (from 1). Return each of `metrics` and `outputs`, for each step."""

    def predict(self, batch: Batch) -> dict[str, Any]:
        """Values for each step by the present weights, for a buffer that needs some beforehand."""
        return {}


def check_one_for_each_step(name: str, value: Any, batch_size: int) -> None:
    if not value.shape.is_compatible_with([batch_size]):
        raise ValueError(
            f"{name} must have one value for each step, in the shape ({batch_size},). It has "
            f"{value.shape}. Take no mean over the batch, and write `[:, 0]` after a single output."
        )


def _exclude_copies_from_decay(optimizer: keras.Optimizer, trained: Sequence[Parameters]) -> None:
    """The user has named their own variables, and the optimizer gets copies with other names."""
    excluded = [
        own
        for weights in trained
        for own, users in zip(weights.variables, weights.originals, strict=True)
        if internals.is_excluded_from_decay(optimizer, users)
    ]
    optimizer.exclude_from_weight_decay(var_list=excluded)


def _is_elementwise(optimizer: keras.Optimizer, variables: list[keras.Variable]) -> bool:
    """Whether joining the variables into one leaves the optimizer's result unchanged."""
    return (
        type(optimizer) in [getattr(keras.optimizers, name) for name in _ELEMENTWISE_OPTIMIZERS]
        and not (optimizer.clipnorm or optimizer.weight_decay)
        and all(variable.constraint is None for variable in variables)
    )


def _shift_schedule(optimizer: keras.Optimizer, updates_apart: int) -> keras.Variable | None:
    """Put a variable offset into the optimizer's learning-rate schedule, if it has one."""
    base = keras.optimizers.schedules.LearningRateSchedule
    schedule: Any = internals.rate_holder(optimizer)
    if not isinstance(schedule, base):
        return None
    offset = keras.Variable(0, dtype="int64", trainable=False, name="schedule_offset")

    def shifted(_: Any, step: Any) -> Any:
        return schedule(tf.cast(step, tf.int64) * updates_apart + offset.value)

    optimizer.learning_rate = type("Shifted", (base,), {"__call__": shifted})()
    return offset
