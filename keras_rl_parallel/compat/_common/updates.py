"""The older classes' learning rules, as updates of our learner."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from keras_rl_parallel.agents.config import cloned_optimizer
from keras_rl_parallel.agents.d3qn import td_target, value_of
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.descent import Batch, Descent, TrainingPasses
from keras_rl_parallel.learner.loop import Update
from keras_rl_parallel.learner.network import Network
from keras_rl_parallel.learner.runtime import keras, tf

# From targets and predictions, both [B, n], to a value for each sample or one for the batch.
Measure = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class Huber:
    """Summed over the outputs, of which one at most has an error."""

    delta: float

    def __call__(self, targets: Any, predictions: Any) -> Any:
        size = tf.abs(targets - predictions)
        square = tf.minimum(size, self.delta)
        return tf.reduce_sum(square * (size - 0.5 * square), axis=-1)


@dataclasses.dataclass(frozen=True)
class Rule:
    """What an update is compiled from. Models and optimizers compare by identity."""

    models: tuple[keras.Model, ...]  # A Q-network, or an actor and its critic.
    optimizers: tuple[keras.Optimizer, ...]
    loss: Any  # As `compile` takes it.
    batch_size: int
    bootstrap: str = "target"  # Or "online", or "double".
    metrics: tuple[tuple[str, Measure], ...] = ()
    follows_softly: bool = False  # Whether targets move after each update.
    action_input: int = 0  # Its place among the critic's inputs.


@dataclasses.dataclass(frozen=True)
class Dials:
    """What may change between any two updates, at no cost."""

    gamma: float
    tau: float = 0.0  # How far, if the targets follow softly.
    trains_critic: bool = True
    trains_actor: bool = True


class DialledUpdate(Update):
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._dials = keras.Variable([0.0] * 4, trainable=False, name="dials")
        self._set: Dials | None = None
        self.metrics = ("loss", *(f"metrics/{name}" for name, _ in rule.metrics), "q")

    def set_dials(self, dials: Dials) -> None:
        if dials != self._set:
            self._dials.assign([float(value) for value in dataclasses.astuple(dials)])
            self._set = dials

    def follow(self, tau: Any) -> None:
        for target, online in self.targets:
            for own, theirs in zip(target.variables, online.variables, strict=True):
                is_float = "float" in own.dtype
                own.assign((1 - tau) * own + tau * theirs if is_float else theirs)

    def _dial(self, name: str) -> Any:
        return self._dials.value[[field.name for field in dataclasses.fields(Dials)].index(name)]

    def _follow_if_soft(self) -> None:
        if self._rule.follows_softly:
            self.follow(self._dial("tau"))

    def _measured(self, targets: Any, q: Any) -> tuple[Any, dict[str, Any]]:
        def each(measure: Measure) -> Any:
            value = tf.cast(measure(targets, q), tf.float32)
            value = tf.reduce_mean(value, axis=list(range(1, len(value.shape))))
            return tf.broadcast_to(value, tf.shape(q)[:1])

        values = {f"metrics/{name}": each(metric) for name, metric in self._rule.metrics}
        loss = self._rule.loss
        loss = each(loss if isinstance(loss, Huber) else function_of(keras.losses.get(loss)))
        return loss, values | {"q": tf.reduce_max(q, axis=1)}


def function_of(measure: Any) -> Measure:
    """Without the reduction or the running state of Keras's classes."""
    if isinstance(measure, keras.Loss):
        return measure.call
    if isinstance(measure, keras.metrics.MeanMetricWrapper):
        return lambda targets, q: measure._fn(targets, q, **measure._fn_kwargs)
    if isinstance(measure, keras.Metric):
        raise ValueError(f"{measure.name} keeps a state. Pass a function of (y_true, y_pred).")
    return measure


class QUpdate(DialledUpdate):
    """Fits the Q-values to a copy of themselves in which the taken action's is its TD target."""

    def __init__(self, rule: Rule, model: BoundModel, seed: int) -> None:
        super().__init__(rule)
        self._online, self._target = Network(model), Network(model)
        self.descents = [Descent([self._online], cloned_optimizer(rule.optimizers[0]), None, seed)]
        self.trained, self.targets = [self._online], [(self._target, self._online)]

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        values = self.descents[0].step(self._loss, batch, number)
        self._follow_if_soft()
        return values

    def _loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step, bootstrap = batch.transitions, self._rule.bootstrap
        target = td_target(
            step.reward,
            step.discount * self._dial("gamma"),
            (self._online if bootstrap == "online" else self._target)(*step.next_observation),
            self._online(*step.next_observation) if bootstrap == "double" else None,
        )
        q = train(self._online, *step.observation)
        is_taken = tf.one_hot(step.action, q.shape[1], True, False)
        loss, values = self._measured(tf.stop_gradient(tf.where(is_taken, target[:, None], q)), q)
        return loss, values | {"td_error": target - value_of(q, step.action)}


class ActorCriticUpdate(DialledUpdate):
    """DDPG on actions as the actor gives them. Each network has a warm-up of its own."""

    def __init__(self, rule: Rule, actor: BoundModel, critic: BoundModel, seed: int) -> None:
        super().__init__(rule)
        self.trained = self._actor, self._critic = Network(actor), Network(critic)
        self.targets = [(online.copy(), online) for online in (self._actor, self._critic)]
        self.descents = [
            Descent([network], cloned_optimizer(optimizer), None, seed)
            for network, optimizer in zip(self.trained, rule.optimizers, strict=True)
        ]

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        def train_actor() -> None:
            self.descents[0].step(self._actor_loss, batch, number)

        size = batch.weights.values[0].shape
        values = tf.cond(
            self._dial("trains_critic") > 0,
            lambda: self.descents[1].step(self._critic_loss, batch, number),
            lambda: dict.fromkeys([*self.metrics, "td_error"], tf.zeros(size)),
        )
        tf.cond(self._dial("trains_actor") > 0, train_actor, lambda: None)
        self._follow_if_soft()
        return values

    def _critic_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step, (actor, critic) = batch.transitions, (target for target, _ in self.targets)
        following = critic(*step.next_observation, actor(*step.next_observation))
        target = step.reward + step.discount * self._dial("gamma") * tf.reshape(following, [-1])
        q = tf.reshape(train(self._critic, *step.observation, step.action), [-1, 1])
        loss, values = self._measured(tf.stop_gradient(target)[:, None], q)
        return loss, values | {"td_error": target - q[:, 0]}

    def _actor_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        observation = batch.transitions.observation
        return -tf.reshape(self._critic(*observation, train(self._actor, *observation)), [-1]), {}
