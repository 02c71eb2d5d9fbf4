"""One gradient step over all replicas."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.weights import flatten, unflatten
from keras_rl_parallel.replay.storage import Transitions

# From a replica's transitions to its loss for each, and other values for each.
Loss = Callable[[Transitions], tuple[Any, dict[str, Any]]]

_ELEMENTWISE_OPTIMIZERS = ("Adam", "Adamax", "Nadam", "RMSprop", "SGD")


class Batch(NamedTuple):
    transitions: Transitions
    weights: Any


class Descent:
    """Minimises a loss over one network. Build it inside the strategy's scope."""

    def __init__(
        self, network: keras.Model, optimizer: keras.Optimizer, max_grad_norm: float | None
    ) -> None:
        self.optimizer = optimizer
        self._strategy = tf.distribute.get_strategy()
        self._network = network
        self._variables = network.trainable_variables
        self._max_grad_norm = max_grad_norm
        self._schedule_offset = _shift_schedule(optimizer)
        # Optimizing one vector takes a fraction of the kernels, which is much of a small update.
        self._flat = None
        if _is_elementwise(optimizer, self._variables):
            self._flat = keras.Variable(flatten(self._variables).numpy(), name="flat")
        optimizer.build(self._variables if self._flat is None else [self._flat])

    def step(self, loss: Loss, batch: Batch) -> dict[str, Any]:
        """Take a step on a per-replica batch, from the cross-replica context.

        Returns the loss's other values over the whole batch, with the weighted loss as "loss".
        """

        def gradients(batch: Batch) -> tuple[Any, dict[str, Any]]:
            return self._gradients(loss, batch)

        if self._strategy.num_replicas_in_sync > 1:
            # XLA cannot compile across devices, so it gets each replica's own share of the work.
            gradients = tf.function(gradients, jit_compile=True, autograph=False)

        gradient, values = self._on_replicas(gradients, batch)
        with self._strategy.scope():
            # True for one GPU inside XLA, where a replica would sum through a needless collective.
            if tf.__internal__.distribute.strategy_supports_no_merge_call():
                self._apply(self._clipped(gradient))
            else:
                self._on_replicas(self._sum_and_apply, gradient)
        if self._flat is not None:
            parts = unflatten(self._flat.value, self._variables)
            for variable, part in zip(self._variables, parts, strict=True):
                variable.assign(part)
        return {
            name: tf.concat(self._strategy.experimental_local_results(value), axis=0)
            for name, value in values.items()
        }

    @property
    def slots(self) -> list[keras.Variable]:
        """The optimizer's state. Not its learning rate, which is the user's to change."""
        rate = getattr(self.optimizer, "_learning_rate", None)
        return [variable for variable in self.optimizer.variables if variable is not rate]

    def start_at(self, updates: int) -> None:
        # Adam's bias correction reads the same counter, and is wrong for fresh moments unless it
        # starts at 0. So only a schedule is shifted.
        if self._schedule_offset is not None:
            self._schedule_offset.assign(updates - int(self.optimizer.iterations.numpy()))

    def reload(self) -> None:
        """Call after assigning to the network's weights from outside."""
        if self._flat is not None:
            self._flat.assign(flatten(self._variables))

    def _gradients(self, loss: Loss, batch: Batch) -> tuple[Any, dict[str, Any]]:
        with tf.GradientTape() as tape:
            losses, values = loss(batch.transitions)
            losses = losses * batch.weights + sum(self._network.losses)
            share = tf.reduce_mean(losses) / self._strategy.num_replicas_in_sync
        gradients = tape.gradient(share, self._variables, unconnected_gradients="zero")
        return flatten(gradients), {**values, "loss": losses}

    def _on_replicas(self, function: Callable[[Any], Any], argument: Any) -> Any:
        # Wrapped, or `run` would send the function through AutoGraph, which is slow and noisy.
        plain = tf.autograph.experimental.do_not_convert(lambda value: function(value))
        return self._strategy.run(plain, (argument,))

    def _sum_and_apply(self, gradient: Any) -> None:
        replica = tf.distribute.get_replica_context()
        if replica.num_replicas_in_sync == 1:
            self._apply(self._clipped(gradient))
            return
        # Keras clips on each replica and then sums. With the whole gradient on one replica, an
        # optimizer's own clipping acts on the sum too.
        is_first = tf.cast(tf.equal(replica.replica_id_in_sync_group, 0), gradient.dtype)
        self._apply(self._clipped(replica.all_reduce("SUM", gradient)) * is_first)

    def _clipped(self, gradient: Any) -> Any:
        limit = self._max_grad_norm
        return gradient * (1 if limit is None else limit / tf.maximum(tf.norm(gradient), limit))

    def _apply(self, gradient: Any) -> None:
        parts = unflatten(gradient, self._variables) if self._flat is None else [gradient]
        self.optimizer.apply(parts)


def _is_elementwise(optimizer: keras.Optimizer, variables: list[keras.Variable]) -> bool:
    """Whether joining the variables into one leaves the optimizer's result unchanged."""
    return (
        type(optimizer) in [getattr(keras.optimizers, name) for name in _ELEMENTWISE_OPTIMIZERS]
        and not (optimizer.clipnorm or optimizer.weight_decay)
        and all(variable.constraint is None for variable in variables)
    )


def _shift_schedule(optimizer: keras.Optimizer) -> keras.Variable | None:
    """Put a variable offset into the optimizer's learning-rate schedule, if it has one."""
    base = keras.optimizers.schedules.LearningRateSchedule
    schedule: Any = getattr(optimizer, "_learning_rate", None)
    if not isinstance(schedule, base):
        return None
    offset = keras.Variable(0, dtype="int64", trainable=False, name="schedule_offset")

    def shifted(_: Any, step: Any) -> Any:
        return schedule(tf.cast(step, tf.int64) + offset.value)

    optimizer.learning_rate = type("Shifted", (base,), {"__call__": shifted})()
    return offset
