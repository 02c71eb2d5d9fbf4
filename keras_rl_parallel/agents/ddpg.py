"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar, Unpack

from keras_rl_parallel.actors.exploration import ActionNoise
from keras_rl_parallel.agents.actor_critic import (
    ActorCritic,
    ActorCriticConfig,
    ActorCriticSettings,
    Critics,
)
from keras_rl_parallel.agents.config import new_descent
from keras_rl_parallel.common.settings import NOT_NEGATIVE, one_of, setting, whole
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.descent import Batch, TrainingPasses
from keras_rl_parallel.learner.loop import Update
from keras_rl_parallel.learner.network import Network
from keras_rl_parallel.learner.runtime import keras

_NOISE_LEFT_AFTER_DECAY = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class DDPGConfig(ActorCriticConfig):
    """The settings of `DDPG`. Each field's `metadata["help"]` says what it does."""

    noise: str = setting(
        "correlated",
        one_of("correlated", "gaussian", "ou"),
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
        self._actor, self._target_actor = Network(actor), Network(actor)
        self._critics = Critics(critic, 1, config, seed)
        self._descent = new_descent(
            [self._actor], config, seed, held_updates=config.actor_warmup_updates
        )
        self.trained = [self._actor, *self._critics.online]
        self.targets = [(self._target_actor, self._actor), *self._critics.targets]
        self.descents = [self._descent, self._critics.descent]

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        values = self._critics.descent.step(self._critic_loss, batch, number)
        values["actor_loss"] = self._descent.step(self._actor_loss, batch, number)["loss"]
        for target, online in self.targets:
            target.follow(online, self._tau)
        return values

    def _critic_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        following = batch.transitions.next_observation
        next_value = self._critics.lowest_target(following, self._target_actor(*following))
        return self._critics.loss(batch.transitions, next_value, train)

    def _actor_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        observation = batch.transitions.observation
        return -self._critics.first_value(observation, train(self._actor, *observation)), {}


Config = TypeVar("Config", bound=DDPGConfig)


class DeterministicActor(ActorCritic[Config]):
    """Explores by adding noise to the actor's one action."""

    def _default_actor_head(self, features: Any) -> Any:
        near_zero = keras.initializers.RandomUniform(-3e-3, 3e-3)
        return keras.layers.Dense(self._actions.size, "tanh", kernel_initializer=near_zero)(
            features
        )

    def _noise(self, step: int) -> ActionNoise:
        decay_steps = self.config.noise_decay_steps
        decayed = min(1, step / decay_steps) if decay_steps else 0
        std = self.config.noise_std * (1 - decayed * (1 - _NOISE_LEFT_AFTER_DECAY))
        return ActionNoise(std, self.config.noise)


class DDPG(DeterministicActor[DDPGConfig]):
    """Deep deterministic policy gradient, for envs with a Box action space.

    Args:
        env: A Gymnasium id, "module:Id-v0", "file.py:ClassOrFunction", a callable that makes an
            env, or an env. A callable with a parameter `index` gets a number of its own.
        actor: A Keras model from observations to a flat action in [-1, 1], or a function that
            builds one. It is the starting point, and holds the trained weights afterwards.
        critic: The same, from `[observation, action]` to a Q-value. The action is in [-1, 1].
        strategy: A `tf.distribute.MirroredStrategy`. By default all GPUs, else the CPU.
        seed: Seeds the weights, the envs, exploration and sampling.
        **settings: Fields of `DDPGConfig`, which is kept as `config`.
    """

    _algorithm = "DDPG"
    _config_type = DDPGConfig

    def __init__(
        self,
        env: Any,
        *,
        actor: Any = None,
        critic: Any = None,
        strategy: Any = None,
        seed: int | None = None,
        **settings: Unpack[DDPGSettings],
    ) -> None:
        super().__init__(env, actor, critic, strategy, seed, settings)

    def _new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        return DDPGUpdate(networks["actor"], networks["critic"], self.config, self.seed)
