"""What DDPG, TD3 and SAC share: an actor in [-1, 1], critics, and their settings."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

from keras_rl_parallel.actors.policies import Policy, RepeatedRandomActions, UniformActions
from keras_rl_parallel.algorithms.base import Algorithm
from keras_rl_parallel.algorithms.config import (
    LEARNING_RATE,
    AgentConfig,
    AgentSettings,
    with_default,
)
from keras_rl_parallel.algorithms.dynamics import last_dense_layer
from keras_rl_parallel.algorithms.schedules import RunProgress, epsilon_at
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.settings import FLAG, setting, whole
from keras_rl_parallel.envs.actions import BoxActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.defaults import build_network, image_side
from keras_rl_parallel.networks.freshness import trained_layers
from keras_rl_parallel.networks.validation import is_new
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.replay.scaling import Scaling

_MOST_NUMBERS_FOR_A_SMALL_NETWORK = 16
_WARMUP_FOR_A_NUMBER, _LONGEST_WARMUP = 200, 5000
_CRITICS_LEAD = 2000
_EPSILONS = ("epsilon_start", "epsilon_end")


def policy_delay(default: int) -> Any:
    return setting(default, whole(1), "Critic updates for each of the actor and targets.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(AgentConfig):
    updates_per_step: float = with_default("updates_per_step", 1.0)
    prioritized: bool = with_default("prioritized", False)
    max_grad_norm: float | None = with_default("max_grad_norm", None)
    tau: float = with_default("tau", 0.02)
    epsilon_start: float = with_default("epsilon_start", 0.5)
    critic_learning_rate: Any = setting(
        None, LEARNING_RATE.or_(None), "The critics' step size or schedule, if not the actor's."
    )
    actor_warmup_updates: int = setting(
        0,
        whole(0),
        "Updates in which only the critics learn. The default is 2,000 for a trained `actor`.",
    )
    average_weights: bool = setting(
        False, FLAG, "Act, evaluate and save with the mean of the last 1,000 updates' actors."
    )
    predict_dynamics: bool = setting(
        False,
        FLAG,
        "Have the critics predict each step's reward and change of the observation too, so that "
        "they learn more from a step.",
    )


class ActorCriticSettings(AgentSettings, total=False):
    critic_learning_rate: Any
    actor_warmup_updates: int
    average_weights: bool
    predict_dynamics: bool


Config = TypeVar("Config", bound=ActorCriticConfig)


def _numbers_in_a_step(spaces: Spaces) -> int:
    return sum(math.prod(leaf.shape) for leaf in spaces.observation.leaves) + spaces.action.size


def refuse_shared_weights(actor: keras.Model, critic: keras.Model) -> None:
    critics = set(map(id, critic.weights))
    if shared := [weight.path for weight in actor.trainable_weights if id(weight) in critics]:
        raise ValueError(
            f"The actor and the critic share weights ({shared[0]}), but each is trained apart. "
            "Give each layers of its own, or set `trainable = False` on those that they share."
        )


class ActorCritic(Algorithm[Config]):
    """An algorithm for Box actions, with an actor network and critics."""

    action_type = BoxActions
    roles: ClassVar = ("actor", "critic")
    network_settings: ClassVar = ("average_weights", "predict_dynamics")
    sample_efficient: ClassVar = {
        "updates_per_step": 2,
        "layer_normalization": True,
        "predict_dynamics": True,
        "average_weights": True,
        "recent_share": 0.5,
        "weight_decay": 0.02,
        "gamma_start": 0.98,
        "epsilon_end": 0.0,
    }
    network_copies = 5

    @abc.abstractmethod
    def noise(self, step: int) -> Policy:
        """How it explores around its own action."""

    @abc.abstractmethod
    def last_actor_layer(self) -> keras.Layer: ...

    @classmethod
    def default_settings(cls, spaces: Spaces, given: Mapping[str, Any]) -> dict[str, Any]:
        chosen = super().default_settings(spaces, given)
        if not given.keys().isdisjoint(("noise", "noise_std", "noise_decay_steps")):
            chosen |= dict.fromkeys(_EPSILONS, 0.0)
        if image_side(spaces.observation):
            return chosen | {"hidden": (256, 256), "batch_size": 64, "learning_rate": 3e-4}
        if given.get("preset"):
            return chosen | {"hidden": (256, 256)}
        if _numbers_in_a_step(spaces) > _MOST_NUMBERS_FOR_A_SMALL_NETWORK:
            chosen |= {"hidden": (256, 256), "batch_size": 256, "learning_rate": 3e-4}
        return chosen

    @property
    def longest_warmup(self) -> int:
        """Many updates on a first few steps would settle on whatever those happen to favour."""
        if not self.config.preset or image_side(self.spaces.observation):
            return super().longest_warmup
        return min(_WARMUP_FOR_A_NUMBER * _numbers_in_a_step(self.spaces), _LONGEST_WARMUP)

    def default_network(self, role: str) -> keras.Model:
        if role == "critic":
            return build_network(self.spaces, self.config, keras.layers.Dense(1), role)
        return build_network(self.spaces, self.config, lambda x: self.last_actor_layer()(x), role)

    def output_shapes(self, role: str) -> Mapping[tuple[int, ...], str]:
        if role == "critic":
            return {(1,): "one Q-value", (): "the same"}
        return {(self.spaces.action.size,): "a value in [-1, 1] for each element of the action"}

    def adapted_to(self, networks: Mapping[str, BoundModel], given: Mapping[str, Any]) -> Self:
        if len(networks) == len(self.roles):
            refuse_shared_weights(networks["actor"].model, networks["critic"].model)
        defaults: dict[str, Any] = {}
        critic = networks.get("critic")
        if self.config.predict_dynamics and critic and not last_dense_layer(critic):
            if given.get("predict_dynamics"):
                raise ValueError(
                    "`predict_dynamics` needs a critic that ends in a trainable `Dense` layer. Add "
                    "one, or leave out the setting."
                )
            defaults["predict_dynamics"] = False
        if is_new(given.get("actor")) and trained_layers(networks["actor"]):
            # A trained actor knows its way already, and its machine may not take random actions.
            # A critic that has not learned that way yet would lead it astray.
            defaults |= dict.fromkeys(_EPSILONS, 0.0) | {"actor_warmup_updates": _CRITICS_LEAD}
        unset: Any = {name: value for name, value in defaults.items() if name not in given}
        config: Any = dataclasses.replace(self.config, **unset)
        return dataclasses.replace(self, config=config)

    def new_buffer(self, scaling: Scaling) -> ReplayBuffer:
        buffer = super().new_buffer(scaling)
        buffer.gives_outcomes = self.config.predict_dynamics
        return buffer

    def policy(self, progress: RunProgress) -> Policy:
        noise, epsilon = self.noise(progress.step), epsilon_at(self.config, progress)
        repeat = self.config.max_action_repeat
        return RepeatedRandomActions(noise, epsilon, repeat) if epsilon else noise

    def training_policy(self, progress: RunProgress) -> Policy:
        is_random = progress.is_warming_up and not self.config.actor_warmup_updates
        return UniformActions(self.policy(progress)) if is_random else self.policy(progress)
