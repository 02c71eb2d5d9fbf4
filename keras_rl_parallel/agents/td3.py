"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Unpack

from keras_rl_parallel.agents.actor_critic import Critics
from keras_rl_parallel.agents.config import new_descent
from keras_rl_parallel.agents.ddpg import DDPGConfig, DDPGSettings, DeterministicActor
from keras_rl_parallel.common.settings import NOT_NEGATIVE, setting, whole
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.descent import Batch, TrainingPasses
from keras_rl_parallel.learner.loop import Update
from keras_rl_parallel.learner.network import Network
from keras_rl_parallel.learner.runtime import tf


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3Config(DDPGConfig):
    """The settings of `TD3`. Each field's `metadata["help"]` says what it does."""

    policy_delay: int = setting(2, whole(1), "Critic updates for each of the actor and targets.")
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
        self._actor, self._target_actor = Network(actor), Network(actor)
        self._critics = Critics(critic, 2, config, seed)
        self._descent = new_descent(
            [self._actor],
            config,
            seed,
            updates_apart=config.policy_delay,
            held_updates=config.actor_warmup_updates,
        )
        self.trained = [self._actor, *self._critics.online]
        self.targets = [(self._target_actor, self._actor), *self._critics.targets]
        self.descents = [self._descent, self._critics.descent]
        self.noise_size = action_size

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        values = self._critics.descent.step(self._critic_loss, batch, number)
        delay = self._config.policy_delay

        def update_actor_and_targets() -> Any:
            loss = self._descent.step(self._actor_loss, batch, number)["loss"]
            for target, online in self.targets:
                target.follow(online, self._config.tau)
            return loss * delay  # The metric is a mean over all updates.

        is_due = tf.equal(number % delay, 0)
        values["actor_loss"] = tf.cond(
            is_due, update_actor_and_targets, lambda: tf.zeros_like(values["loss"])
        )
        return values

    def _critic_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        following, limit = batch.transitions.next_observation, self._config.target_noise_clip
        noise = tf.clip_by_value(self._config.target_noise_std * batch.noise, -limit, limit)
        next_action = tf.clip_by_value(self._target_actor(*following) + noise, -1.0, 1.0)
        next_value = self._critics.lowest_target(following, next_action)
        return self._critics.loss(batch.transitions, next_value, train)

    def _actor_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        observation = batch.transitions.observation
        return -self._critics.first_value(observation, train(self._actor, *observation)), {}


class TD3(DeterministicActor[TD3Config]):
    """Twin delayed DDPG, for envs with a Box action space.

    It takes the arguments of `DDPG`, and the settings of `TD3Config`. `critic` is the first
    critic; its twin has the same layers and weights of its own.
    """

    _algorithm = "TD3"
    _config_type = TD3Config

    def __init__(
        self,
        env: Any,
        *,
        actor: Any = None,
        critic: Any = None,
        strategy: Any = None,
        seed: int | None = None,
        **settings: Unpack[TD3Settings],
    ) -> None:
        super().__init__(env, actor, critic, strategy, seed, settings)

    def _new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        return TD3Update(
            networks["actor"], networks["critic"], self.config, self.seed, self._actions.size
        )
