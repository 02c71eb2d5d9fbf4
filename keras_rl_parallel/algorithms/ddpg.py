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
)
from keras_rl_parallel.algorithms.actor_critic_update import (
    ActorCriticUpdate,
    actor_loss,
    lowest_value,
)
from keras_rl_parallel.algorithms.base import register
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


class DDPGUpdate(ActorCriticUpdate):
    def __init__(
        self,
        algorithm: ActorCritic[Any],
        networks: Mapping[str, BoundModel],
        *,
        critics: int = 1,
        delay: int = 1,
    ) -> None:
        super().__init__(algorithm, networks, critics=critics, delay=delay)
        self._target_actor = NetworkParameters(networks["actor"])
        self._followers.append((self._target_actor, self._actor))
        self.targets = [(self._target_actor, self._policy), *self.targets]

    def _next_action(self, batch: Batch) -> Any:
        return self._target_actor(*batch.transitions.next_observation)

    def _next_value(self, batch: Batch) -> Any:
        following = batch.transitions.next_observation
        return lowest_value(self._target_critics, following, self._next_action(batch))

    def _actor_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step = batch.transitions
        action = train(self._actor, *step.observation)
        value = lowest_value(self._critics[:1], step.observation, action)
        loss = actor_loss(value, action, step)
        return loss, {"actor_loss": loss, "value": value}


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
        return self.imitating(DDPGUpdate(self, networks))
