"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from keras_rl_parallel.actors.policies import NOISE_KIND, ActionNoise
from keras_rl_parallel.algorithms.actor_critic import (
    ActorCritic,
    ActorCriticConfig,
    ActorCriticSettings,
    Critics,
    actor_loss,
)
from keras_rl_parallel.algorithms.base import new_gradient_step, register
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.settings import NOT_NEGATIVE, setting, whole
from keras_rl_parallel.learner.gradient_step import Batch, TrainingPasses, Update
from keras_rl_parallel.learner.parameters import NetworkParameters
from keras_rl_parallel.networks.bound import BoundModel

_NOISE_LEFT_AFTER_DECAY = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class DDPGConfig(ActorCriticConfig):
    """The settings of `DDPG`. Each field's `metadata["help"]` says what it does."""

    noise: str = setting(
        "correlated",
        NOISE_KIND,
        "Exploration noise: correlated, which changes over about ten steps; gaussian, which is "
        "drawn anew at each; or ou (Ornstein-Uhlenbeck), which adds up its draws.",
    )
    noise_std: float = setting(
        0.2, NOT_NEGATIVE, "The noise drawn at each step, where 1 is half the action's range."
    )
    noise_decay_steps: int | None = setting(
        None, whole(1).or_(None), "Steps over which the noise falls linearly to a tenth."
    )


class DDPGSettings(ActorCriticSettings, total=False):
    noise: str
    noise_std: float
    noise_decay_steps: int | None


class DDPGUpdate(Update):
    metrics = ("loss", "q", "actor_loss")

    def __init__(self, actor: BoundModel, critic: BoundModel, config: DDPGConfig, seed: int):
        self._tau = config.tau
        self._actor, self._target_actor = NetworkParameters(actor), NetworkParameters(actor)
        self._critics = Critics(critic, 1, config, seed)
        self._gradient_step = new_gradient_step(
            [self._actor], config, seed, held_updates=config.actor_warmup_updates
        )
        self.trained = [self._actor, *self._critics.online]
        self.targets = [(self._target_actor, self._actor), *self._critics.targets]
        self.gradient_steps = [self._gradient_step, self._critics.gradient_step]

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        values = self._critics.gradient_step.step(self._critic_loss, batch, number)
        values["actor_loss"] = self._gradient_step.step(self._actor_loss, batch, number)["loss"]
        for target, online in self.targets:
            target.soft_update(online, self._tau)
        return values

    def _critic_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        following = batch.transitions.next_observation
        next_value = self._critics.lowest_target(following, self._target_actor(*following))
        return self._critics.loss(batch.transitions, next_value, train)

    def _actor_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step = batch.transitions
        action = train(self._actor, *step.observation)
        return actor_loss(self._critics.first_value(step.observation, action), action, step), {}


Config = TypeVar("Config", bound=DDPGConfig)


class DeterministicActor(ActorCritic[Config]):
    """Explores by adding noise to the actor's one action."""

    def last_actor_layer(self) -> keras.Layer:
        near_zero = keras.initializers.RandomUniform(-3e-3, 3e-3)
        return keras.layers.Dense(self.spaces.action.size, "tanh", kernel_initializer=near_zero)

    def noise(self, step: int) -> ActionNoise:
        decay_steps = self.config.noise_decay_steps
        decayed = min(1, step / decay_steps) if decay_steps else 0
        std = self.config.noise_std * (1 - decayed * (1 - _NOISE_LEFT_AFTER_DECAY))
        return ActionNoise(std, self.config.noise)


@register("DDPG")
class DDPGAlgorithm(DeterministicActor[DDPGConfig]):
    config_type = DDPGConfig

    def new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        update = DDPGUpdate(networks["actor"], networks["critic"], self.config, self.seed)
        return self.imitating(update)
