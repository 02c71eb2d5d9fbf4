"""What DDPG, TD3 and SAC share: an actor in [-1, 1], critics, and their settings."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from keras_rl_parallel.actors.policies import Policy, RepeatedRandomActions, UniformActions
from keras_rl_parallel.algorithms.base import Algorithm, new_gradient_step
from keras_rl_parallel.algorithms.config import (
    LEARNING_RATE,
    AgentConfig,
    AgentSettings,
    reward_factor,
    with_default,
)
from keras_rl_parallel.algorithms.schedules import RunProgress, epsilon_at
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.settings import setting, whole
from keras_rl_parallel.envs.actions import BoxActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.gradient_step import TrainingPasses
from keras_rl_parallel.learner.parameters import NetworkParameters
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.defaults import build_network, image_side
from keras_rl_parallel.networks.freshness import trained_layers
from keras_rl_parallel.networks.validation import is_new
from keras_rl_parallel.replay.storage import Transitions

_MOST_NUMBERS_FOR_A_SMALL_NETWORK = 16
_CRITICS_LEAD = 2000
_IMITATION_WEIGHT = 4.0  # Beside values in the learner's units.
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


class ActorCriticSettings(AgentSettings, total=False):
    critic_learning_rate: Any
    actor_warmup_updates: int


Config = TypeVar("Config", bound=ActorCriticConfig)


class Critics:
    """One Q-network or twins, with their targets and their optimizer."""

    def __init__(self, model: BoundModel, count: int, config: ActorCriticConfig, seed: int) -> None:
        self.online = [NetworkParameters(model) for _ in range(count)]
        for twin in self.online[1:]:
            # Shuffled, a critic that was trained on raw units could give values of any size.
            (twin.perturb if trained_layers(model) else twin.shuffle)(np.random.default_rng(seed))
        self.targets = [(critic.copy(), critic) for critic in self.online]
        self.gradient_step = new_gradient_step(
            self.online, config, seed + 1, config.critic_learning_rate
        )
        self._reward_scale = reward_factor(config)

    def first_value(self, observation: list[Any], action: Any) -> Any:
        return _lowest(self.online[:1], observation, action)

    def lowest_value(self, observation: list[Any], action: Any) -> Any:
        return _lowest(self.online, observation, action)

    def lowest_target(self, observation: list[Any], action: Any) -> Any:
        return _lowest([target for target, _ in self.targets], observation, action)

    def loss(
        self, step: Transitions, next_value: Any, train: TrainingPasses
    ) -> tuple[Any, dict[str, Any]]:
        """The squared TD errors, summed over the critics. next_value: [B]. Returns [B]."""
        target = tf.stop_gradient(step.reward * self._reward_scale + step.discount * next_value)
        q = tf.stack(
            [tf.reshape(train(c, *step.observation, step.action), [-1]) for c in self.online]
        )
        values = {"td_error": tf.reduce_mean(tf.abs(target - q), axis=0), "q": q[0]}
        return tf.reduce_sum(tf.square(target - q), axis=0), values


def every_few_updates(
    run: Callable[[], dict[str, Any]], zeros: dict[str, Any], number: Any, delay: int
) -> dict[str, Any]:
    """Returns the metrics of `run`, weighted so that their mean over all updates is right."""
    if delay == 1:
        return run()

    def weighted() -> dict[str, Any]:
        return {name: value * delay for name, value in run().items()}

    return tf.cond(tf.equal(number % delay, 0), weighted, lambda: zeros)


def actor_loss(value: Any, action: Any, step: Transitions) -> Any:
    """From the critic's `value` of the actor's `action`, and from any demonstrated action."""
    if "imitation" not in step.extras:
        return -value
    error = tf.reduce_mean(tf.square(action - step.extras["advice"]), axis=1)
    return _IMITATION_WEIGHT * step.extras["imitation"] * error - (1 - step.extras["hold"]) * value


def _lowest(critics: list[NetworkParameters], observation: list[Any], action: Any) -> Any:
    """Returns [B]."""
    return functools.reduce(
        tf.minimum, [tf.reshape(q(*observation, action), [-1]) for q in critics]
    )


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
    sample_efficient: ClassVar = {
        "updates_per_step": 4,
        "layer_normalization": True,
        "gamma_start": None,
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
        numbers = sum(math.prod(leaf.shape) for leaf in spaces.observation.leaves)
        has_image = image_side(spaces.observation) > 0
        if has_image or numbers + spaces.action.size > _MOST_NUMBERS_FOR_A_SMALL_NETWORK:
            batch_size = 64 if has_image else 256
            chosen |= {"hidden": (256, 256), "batch_size": batch_size, "learning_rate": 3e-4}
        return chosen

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
        if not (is_new(given.get("actor")) and trained_layers(networks["actor"])):
            return self
        # A trained actor knows its way already, and its machine may not take random actions.
        # A critic that has not learned that way yet would lead it astray.
        defaults = dict.fromkeys(_EPSILONS, 0.0) | {"actor_warmup_updates": _CRITICS_LEAD}
        unset: Any = {name: value for name, value in defaults.items() if name not in given}
        config: Any = dataclasses.replace(self.config, **unset)
        return dataclasses.replace(self, config=config)

    def policy(self, progress: RunProgress) -> Policy:
        noise, epsilon = self.noise(progress.step), epsilon_at(self.config, progress)
        repeat = self.config.max_action_repeat
        return RepeatedRandomActions(noise, epsilon, repeat) if epsilon else noise

    def training_policy(self, progress: RunProgress) -> Policy:
        is_random = progress.is_warming_up and not self.config.actor_warmup_updates
        return UniformActions(self.policy(progress)) if is_random else self.policy(progress)
