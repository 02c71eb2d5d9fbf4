"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from keras_rl_parallel.algorithms.actor_critic import (
    policy_delay,
)
from keras_rl_parallel.algorithms.base import register
from keras_rl_parallel.algorithms.ddpg import (
    DDPGConfig,
    DDPGSettings,
    DDPGUpdate,
    DeterministicActor,
)
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.settings import NOT_NEGATIVE, setting
from keras_rl_parallel.learner.gradient_step import Batch, Update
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


class TD3Update(DDPGUpdate):
    def __init__(self, algorithm: TD3Algorithm, networks: Mapping[str, BoundModel]) -> None:
        super().__init__(algorithm, networks, critics=2, delay=algorithm.config.policy_delay)
        self.noise_size = algorithm.spaces.action.size

    def _next_action(self, batch: Batch) -> Any:
        limit = self._config.target_noise_clip
        noise = tf.clip_by_value(self._config.target_noise_std * batch.noise, -limit, limit)
        return tf.clip_by_value(super()._next_action(batch) + noise, -1.0, 1.0)


@register("TD3")
class TD3Algorithm(DeterministicActor[TD3Config]):
    config_type = TD3Config
    sample_efficient: ClassVar = DeterministicActor.sample_efficient | {"tau": 0.04}

    def new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        return self.imitating(TD3Update(self, networks))
