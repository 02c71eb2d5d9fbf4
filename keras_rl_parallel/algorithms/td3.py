"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_rl_parallel.algorithms.actor_critic import (
    Critics,
    actor_loss,
    every_few_updates,
    policy_delay,
)
from keras_rl_parallel.algorithms.base import new_gradient_step, register
from keras_rl_parallel.algorithms.ddpg import DDPGConfig, DDPGSettings, DeterministicActor
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.settings import NOT_NEGATIVE, setting
from keras_rl_parallel.learner.gradient_step import Batch, TrainingPasses, Update
from keras_rl_parallel.learner.parameters import NetworkParameters
from keras_rl_parallel.networks.bound import BoundModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Config(DDPGConfig):
    """The settings of `TD3`. Each field's `metadata["help"]` says what it does."""

    policy_delay: int = policy_delay(2)
    target_noise_std: float = setting(0.2, NOT_NEGATIVE, "The noise on the target's action.")
    target_noise_clip: float = setting(0.5, NOT_NEGATIVE, "The most that this noise may be.")


class TD3Settings(DDPGSettings, total=False):
    policy_delay: int
    target_noise_std: float
    target_noise_clip: float


class TD3Update(Update):
    metrics = ("loss", "q", "actor_loss")

    def __init__(
        self, actor: BoundModel, critic: BoundModel, config: TD3Config, seed: int, action_size: int
    ) -> None:
        self._config = config
        self._actor, self._target_actor = NetworkParameters(actor), NetworkParameters(actor)
        self._critics = Critics(critic, 2, config, seed)
        self._gradient_step = new_gradient_step(
            [self._actor],
            config,
            seed,
            updates_apart=config.policy_delay,
            held_updates=config.actor_warmup_updates,
        )
        self.trained = [self._actor, *self._critics.online]
        self.targets = [(self._target_actor, self._actor), *self._critics.targets]
        self.gradient_steps = [self._gradient_step, self._critics.gradient_step]
        self.noise_size = action_size

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        def update_actor_and_targets() -> dict[str, Any]:
            loss = self._gradient_step.step(self._actor_loss, batch, number)["loss"]
            for target, online in self.targets:
                target.soft_update(online, self._config.tau)
            return {"actor_loss": loss}

        values = self._critics.gradient_step.step(self._critic_loss, batch, number)
        zeros, delay = {"actor_loss": tf.zeros_like(values["loss"])}, self._config.policy_delay
        return values | every_few_updates(update_actor_and_targets, zeros, number, delay)

    def _critic_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        following, limit = batch.transitions.next_observation, self._config.target_noise_clip
        noise = tf.clip_by_value(self._config.target_noise_std * batch.noise, -limit, limit)
        next_action = tf.clip_by_value(self._target_actor(*following) + noise, -1.0, 1.0)
        next_value = self._critics.lowest_target(following, next_action)
        return self._critics.loss(batch.transitions, next_value, train)

    def _actor_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step = batch.transitions
        action = train(self._actor, *step.observation)
        return actor_loss(self._critics.first_value(step.observation, action), action, step), {}


@register("TD3")
class TD3Algorithm(DeterministicActor[TD3Config]):
    config_type = TD3Config

    def new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        size = self.spaces.action.size
        update = TD3Update(networks["actor"], networks["critic"], self.config, self.seed, size)
        return self.imitating(update)
