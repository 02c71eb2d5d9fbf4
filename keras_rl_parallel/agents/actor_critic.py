"""What DDPG, TD3 and SAC share: an actor in [-1, 1], critics, and their settings."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from keras_rl_parallel.actors.exploration import (
    Exploration,
    RepeatedRandomActions,
    UniformActions,
    new_memory,
)
from keras_rl_parallel.agents import networks
from keras_rl_parallel.agents.adoption import adopt, is_new
from keras_rl_parallel.agents.base import Agent
from keras_rl_parallel.agents.config import (
    LEARNING_RATE,
    AgentConfig,
    AgentSettings,
    new_descent,
    reward_factor,
    with_default,
)
from keras_rl_parallel.agents.live_model import LiveModel, refuse_whole_policy
from keras_rl_parallel.agents.output_range import check_actor
from keras_rl_parallel.agents.schedules import epsilon_at
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.settings import setting, whole
from keras_rl_parallel.envs.actions import BoxActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.descent import TrainingPasses
from keras_rl_parallel.learner.freshness import trained_layers
from keras_rl_parallel.learner.network import Network
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.weights import Snapshot, read_weights, write_weights
from keras_rl_parallel.replay.storage import Transitions

_MOST_NUMBERS_FOR_A_SMALL_NETWORK = 16
_CRITICS_LEAD = 2000
_EPSILONS = ("epsilon_start", "epsilon_end")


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
        self.online = [Network(model) for _ in range(count)]
        for twin in self.online[1:]:
            # Shuffled, a critic that was trained on raw units could give values of any size.
            (twin.perturb if trained_layers(model) else twin.shuffle)(np.random.default_rng(seed))
        self.targets = [(critic.copy(), critic) for critic in self.online]
        self.descent = new_descent(self.online, config, seed + 1, config.critic_learning_rate)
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


def _lowest(critics: list[Network], observation: list[Any], action: Any) -> Any:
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


class ActorCritic(Agent[Config]):
    _network_role, _value_role = "actor", "critic"
    _action_type = BoxActions
    _sample_efficient: ClassVar = {"updates_per_step": 4, "layer_normalization": True}

    def __init__(
        self,
        env: Any,
        actor: Any,
        critic: Any,
        strategy: Any,
        seed: int | None,
        settings: Mapping[str, Any],
    ) -> None:
        self._shown_in_critic: Snapshot | None = None
        self._has_given_critic, self._checks_actor = critic is not None, is_new(actor)
        super().__init__(env, {"actor": actor, "critic": critic}, strategy, seed, settings)

    def _adopt_networks(self, networks: Mapping[str, Any]) -> None:
        super()._adopt_networks(networks)
        critic = networks["critic"]
        self._built_critic = None if critic is None else self._adopt_critic(critic)
        if self._built_model and self._built_critic:
            refuse_shared_weights(self._built_model.network.model, self._built_critic.model)
        if self._checks_actor and trained_layers(self._live_model.network):
            # A trained actor knows its way already, and its machine may not take random actions.
            # A critic that has not learned that way yet would lead it astray.
            defaults = dict.fromkeys(_EPSILONS, 0.0) | {"actor_warmup_updates": _CRITICS_LEAD}
            unset: Any = {k: v for k, v in defaults.items() if k not in self._given_settings}
            self.config = dataclasses.replace(self.config, **unset)

    @classmethod
    def _defaults_beside(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        sets_noise = not settings.keys().isdisjoint(("noise", "noise_std", "noise_decay_steps"))
        return super()._defaults_beside(settings) | dict.fromkeys(_EPSILONS * sets_noise, 0.0)

    def _rebuild_models(self) -> None:
        super()._rebuild_models()
        self._built_critic = self._built_critic if self._has_given_critic else None

    @abc.abstractmethod
    def _noise(self, step: int) -> Exploration:
        """How it explores around its own action."""

    @abc.abstractmethod
    def _default_actor_head(self, features: Any) -> Any: ...

    @property
    def _actions(self) -> BoxActions:
        assert isinstance(self._spaces.action, BoxActions)
        return self._spaces.action

    def _build_other_models(self) -> None:
        self._built_critic = self._built_critic or self._adopt_critic(self._default_critic)

    @staticmethod
    def _defaults_for(spaces: Spaces) -> dict[str, Any]:
        numbers = sum(math.prod(leaf.shape) for leaf in spaces.observation.leaves)
        if networks.image_side(spaces.observation):
            return {"hidden": (256, 256), "batch_size": 64, "learning_rate": 3e-4}
        if numbers + spaces.action.size > _MOST_NUMBERS_FOR_A_SMALL_NETWORK:
            return {"hidden": (256, 256), "batch_size": 256, "learning_rate": 3e-4}
        return {}

    def _default_network(self) -> keras.Model:
        spec = self._spaces.observation
        inputs = networks.inputs_for(spec)
        outputs = self._default_actor_head(networks.trunk(spec, inputs, self.config))
        return keras.Model(spec.nest(iter(inputs)), outputs, name="actor_network")

    def _default_critic(self) -> keras.Model:
        spec, action = self._spaces.observation, keras.Input((self._actions.size,))
        inputs = networks.inputs_for(spec)
        q = keras.layers.Dense(1)(networks.trunk(spec, [*inputs, action], self.config))
        return keras.Model([spec.nest(iter(inputs)), action], q, name="critic_network")

    def _adopt_critic(self, critic: Any) -> BoundModel:
        outputs = {(1,): "one Q-value", (): "the same"}
        spec, size = self._spaces.observation, self._actions.size
        return adopt(critic, "critic", spec, outputs, self.seed + 1, size)

    def _adopt_network(self, given: Any) -> BoundModel:
        outputs = {(self._actions.size,): "a value in [-1, 1] for each element of the action"}
        return self._bounded(adopt(given, "actor", self._spaces.observation, outputs, self.seed))

    def _bounded(self, actor: BoundModel) -> BoundModel:
        refuse_whole_policy(actor.model)
        if self._checks_actor:
            check_actor(actor, self._spaces.observation)
        return actor

    def _head(self, action: Any) -> Any:
        """From [-1, 1] to the env's bounds and shape."""
        actions, exact = self._actions, {"dtype": "float32"}
        scale = keras.layers.Rescaling(actions.radius.tolist(), actions.centre.tolist(), **exact)
        if len(actions.shape) == 1:
            return scale(action)
        return keras.layers.Reshape(actions.shape, **exact)(scale(action))

    def _new_live_model(self, network: BoundModel) -> LiveModel:
        spec = self._spaces.observation
        return LiveModel(network, spec, normalizes=self._normalizer, head=self._head)

    def _exploration(self, step: int) -> Exploration:
        noise, epsilon = self._noise(step), epsilon_at(self.config, self._state, step)
        return (
            RepeatedRandomActions(noise, epsilon, self.config.max_action_repeat)
            if epsilon
            else noise
        )

    def _training_exploration(self, step: int) -> Exploration:
        exploration = self._exploration(step)
        is_random = self._is_warming_up(step) and not self.config.actor_warmup_updates
        return UniformActions(exploration) if is_random else exploration

    def _may_act_at_random(self) -> bool:
        return self._is_warming_up(0) or super()._may_act_at_random()

    def _random_steps(self, budget: int) -> int:
        return 0 if self.config.actor_warmup_updates else budget

    def _networks(self) -> dict[str, BoundModel]:
        return super()._networks() | ({"critic": self._built_critic} if self._built_critic else {})

    def _q_values(self, observations: Array, actions: Array | None) -> Array:
        live, latest = self._live_model, self._state.latest
        if latest and len(latest.weights) <= live.size:
            raise RunError(
                "This agent was loaded without its critic. Pass `critic=` or `custom_objects` to "
                "`krp.load`, or train on."
            )
        if actions is None:
            memory = new_memory(self._actions, len(observations))
            actions = (
                self._noise(0).greedy().choose(live.forward(observations), self._rng, None, memory)
            )
        inputs = [*live.network_inputs(observations), tf.constant(actions, tf.float32)]
        return np.reshape(self._value_network(inputs, training=False), -1)

    def _shown_weights(self) -> Array:
        weights, start = super()._shown_weights(), self._live_model.size
        if self._built_critic and len(weights) > start:
            critic = read_weights(self._built_critic.model.weights)
            weights[start : start + len(critic)] = critic
        return weights

    def _show_latest(self) -> None:
        super()._show_latest()
        latest, live = self._state.latest, self._live_model
        if self._built_critic and latest and latest is not self._shown_in_critic:
            if len(latest.weights) > live.size:
                write_weights(self._built_critic.model.weights, latest.weights[live.size :])
            self._shown_in_critic = latest
