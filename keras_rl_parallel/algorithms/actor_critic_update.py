"""The part of the learning rule that DDPG, TD3 and SAC share."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.algorithms.actor_critic import ActorCritic
from keras_rl_parallel.algorithms.averaging import move_average
from keras_rl_parallel.algorithms.base import new_gradient_step
from keras_rl_parallel.algorithms.config import reward_factor
from keras_rl_parallel.algorithms.dynamics import DynamicsHead
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.gradient_step import Batch, TrainingPasses, Update
from keras_rl_parallel.learner.parameters import NetworkParameters, Parameters
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.freshness import trained_layers
from keras_rl_parallel.replay.outcomes import outcome_extras
from keras_rl_parallel.replay.storage import Transitions

_IMITATION_WEIGHT = 4.0  # Beside values in the learner's units.
_UPDATES_AVERAGED = 1000


class ActorCriticUpdate(Update):
    """Updates the critics, and at every `delay`-th update the actor and the targets.

    `others` are trained by the actor's optimizer, as their losses have no weight in common.
    """

    actor_metrics: Sequence[str] = ("actor_loss",)

    def __init__(
        self,
        algorithm: ActorCritic[Any],
        networks: Mapping[str, BoundModel],
        *,
        critics: int,
        delay: int,
        others: Sequence[Parameters] = (),
    ) -> None:
        config, seed, model = algorithm.config, algorithm.seed, networks["critic"]
        self._config, self._delay = config, delay
        self._actor = NetworkParameters(networks["actor"])
        self._critics = [NetworkParameters(model) for _ in range(critics)]
        for twin in self._critics[1:]:
            # Shuffled, a critic that was trained on raw units could give values of any size.
            (twin.perturb if trained_layers(model) else twin.shuffle)(np.random.default_rng(seed))
        self._target_critics = [critic.copy() for critic in self._critics]
        self._heads: list[DynamicsHead] = []
        if config.predict_dynamics:
            self._heads = [DynamicsHead(critic, algorithm.spaces) for critic in self._critics]
            self.extras = outcome_extras(algorithm.spaces.observation)
        self._critics_step = new_gradient_step(
            [*self._critics, *self._heads], config, seed + 1, config.critic_learning_rate
        )
        self._actors_step = new_gradient_step(
            [self._actor, *others],
            config,
            seed,
            updates_apart=delay,
            held_updates=config.actor_warmup_updates,
        )
        # The average is then the policy, and loading a policy sets the actor.
        self._average = self._actor.copy() if config.average_weights else None
        self._policy = self._average or self._actor
        self.trained = [self._policy, *self._critics, *others, *self._heads]
        self._followers = [*zip(self._target_critics, self._critics, strict=True)]
        self.targets = [*self._followers, *[(self._actor, self._policy)] * bool(self._average)]
        self.gradient_steps = [self._actors_step, self._critics_step]
        self.metrics = ("loss", "q", *self.actor_metrics, *["dynamics_loss"] * bool(self._heads))
        self.outputs = ("td_error", "gap") if algorithm.cuts_returns else ("td_error",)

    @abc.abstractmethod
    def _next_value(self, batch: Batch) -> Any:
        """Of each step's next observation, [B]."""

    @abc.abstractmethod
    def _actor_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        """Beside the loss, each of `actor_metrics`, and the "value" of the actor's action."""

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        def update_actor_and_targets() -> dict[str, Any]:
            found = self._actors_step.step(self._actor_loss, batch, number)
            for target, online in self._followers:
                target.soft_update(online, self._config.tau)
            # Weighted, so that their mean over all updates is right.
            metrics = {name: found[name] * self._delay for name in self.actor_metrics}
            return metrics | {"gap": found["value"] - values["lowest_q"]}

        def leave_them() -> dict[str, Any]:
            zeros = tf.zeros_like(values["q"])
            return dict.fromkeys(self.actor_metrics, zeros) | {"gap": zeros + math.nan}

        values = self._critics_step.step(self._critic_loss, batch, number)
        if self._heads:
            values["loss"] -= batch.weights * values["dynamics_loss"]
        if self._delay == 1:
            values |= update_actor_and_targets()
        else:
            is_due = tf.equal(number % self._delay, 0)
            values |= tf.cond(is_due, update_actor_and_targets, leave_them)
        if self._average:
            move_average(self._average, self._actor, number, _UPDATES_AVERAGED)
        return values

    def _critic_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        """The squared TD errors, summed over the critics."""
        step, next_value = batch.transitions, self._next_value(batch)
        target = step.reward * reward_factor(self._config) + step.discount * next_value
        inputs = *step.observation, step.action
        passes = [head.run(step, train, *inputs) for head in self._heads]
        passes = passes or [(train(critic, *inputs), 0.0) for critic in self._critics]
        q = tf.stack([tf.reshape(output, [-1]) for output, _ in passes])
        error, dynamics_loss = tf.stop_gradient(target) - q, sum(loss for _, loss in passes)
        values = {
            "td_error": tf.reduce_mean(tf.abs(error), axis=0),
            "q": q[0],
            "lowest_q": tf.reduce_min(q, axis=0),
            "dynamics_loss": dynamics_loss,
        }
        return tf.reduce_sum(tf.square(error), axis=0) + dynamics_loss, values


def lowest_value(critics: Sequence[NetworkParameters], observation: Any, action: Any) -> Any:
    """Returns [B]."""
    values = [tf.reshape(critic(*observation, action), [-1]) for critic in critics]
    return functools.reduce(tf.minimum, values)


def actor_loss(value: Any, action: Any, step: Transitions) -> Any:
    """From the critic's `value` of the actor's `action`, and from any demonstrated action."""
    if "imitation" not in step.extras:
        return -value
    error = tf.reduce_mean(tf.square(action - step.extras["advice"]), axis=1)
    return _IMITATION_WEIGHT * step.extras["imitation"] * error - (1 - step.extras["hold"]) * value
