"""Double (van Hasselt et al., 2016), dueling (Wang et al., 2016) deep Q-learning."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Unpack

import numpy as np

from keras_rl_parallel.actors.exploration import EpsilonGreedy
from keras_rl_parallel.agents import networks
from keras_rl_parallel.agents.base import Agent
from keras_rl_parallel.agents.config import AgentConfig, AgentSettings, new_optimizer
from keras_rl_parallel.common.settings import FLAG, FRACTION, setting, whole
from keras_rl_parallel.learner.descent import Batch, Descent
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.replay.storage import Transitions
from keras_rl_parallel.training.options import given_or

_AUTO_DECAY_SHARE = 0.2
_AUTO_COPY_INTERVAL = 250


@dataclasses.dataclass(frozen=True, kw_only=True)
class D3QNConfig(AgentConfig):
    """The settings of `D3QN`. Each field's `metadata["help"]` says what it does."""

    double: bool = setting(
        True, FLAG, "Pick the next action with the online network, and value it with the target."
    )
    dueling: bool = setting(
        True, FLAG, "Give the default network a state value and an advantage for each action."
    )
    target_update_interval: int | str = setting(
        "auto",
        whole(1).or_("auto"),
        "Updates between target updates. Auto is 250, or 1 if `tau` is below 1.",
    )
    epsilon_start: float = setting(1.0, FRACTION, "The chance of a random action at step 0.")
    epsilon_end: float = setting(0.02, FRACTION, "The chance of a random action after the decay.")
    epsilon_decay_steps: int | str = setting(
        "auto",
        whole(0).or_("auto"),
        "Steps over which epsilon falls linearly. Auto is a fifth of the first budget.",
    )


class D3QNSettings(AgentSettings, total=False):
    double: bool
    dueling: bool
    target_update_interval: int | str
    epsilon_start: float
    epsilon_end: float
    epsilon_decay_steps: int | str


def td_target(reward: Any, discount: Any, next_q: Any, next_q_for_choice: Any = None) -> Any:
    """reward, discount: [B]; next_q, next_q_for_choice: [B, actions]. Returns [B]."""
    if next_q_for_choice is None:
        return reward + discount * tf.reduce_max(next_q, axis=1)
    choice = tf.argmax(next_q_for_choice, axis=1, output_type=tf.int32)
    return reward + discount * value_of(next_q, choice)


def value_of(q: Any, action: Any) -> Any:
    """q: [B, actions]; action: [B]. Returns [B]."""
    return tf.reduce_sum(q * tf.one_hot(action, q.shape[1]), axis=1)


def huber_loss(error: Any) -> Any:
    """Half the square up to an error of 1, and linear beyond. error: [B]. Returns [B]."""
    size = tf.abs(error)
    return tf.where(size <= 1, 0.5 * tf.square(error), size - 0.5)


def dueling_head(features: Any, actions: int) -> Any:
    """Q = V + A - mean(A), as a frozen Dense layer: `keras.ops.mean` would not load from .h5."""
    value_and_advantages = keras.layers.Dense(1 + actions, name="value_and_advantages")(features)
    combine = keras.layers.Dense(actions, use_bias=False, trainable=False, name="q")
    q = combine(value_and_advantages)
    combine.set_weights([np.vstack([np.ones(actions), np.eye(actions) - 1 / actions])])
    return q


class D3QNUpdate:
    def __init__(self, model: keras.Model, config: D3QNConfig, seed: int) -> None:
        self._config = config
        self._online, self._target = networks.clone(model, seed), networks.clone(model, seed)
        self._descent = Descent(self._online, new_optimizer(config), config.max_grad_norm)
        self._interval = given_or(
            config.target_update_interval, _AUTO_COPY_INTERVAL if config.tau == 1 else 1
        )
        self.networks = [self._online, self._target]
        self.descents = [self._descent]
        self.metrics = ["loss", "q"]

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        values = self._descent.step(self._loss, batch)
        if self._interval == 1:
            self._move_target(self._config.tau)
        else:
            is_due = tf.equal(number % self._interval, 0)
            tf.cond(is_due, lambda: self._move_target(self._config.tau), lambda: None)
        return values

    def reset_targets(self) -> None:
        self._move_target(1.0)

    def _loss(self, step: Transitions) -> tuple[Any, dict[str, Any]]:
        next_observation = tf.cast(step.next_observation, tf.float32)
        target = td_target(
            step.reward * self._config.reward_scale,
            step.discount,
            self._target(next_observation, training=False),
            self._online(next_observation, training=False) if self._config.double else None,
        )
        all_q = self._online(tf.cast(step.observation, tf.float32), training=True)
        q = value_of(all_q, step.action)
        error = tf.stop_gradient(target) - q
        return huber_loss(error), {"td_error": error, "q": q}

    def _move_target(self, tau: float) -> None:
        for target, online in zip(self._target.weights, self._online.weights, strict=True):
            target.assign(online if tau == 1 else target + tau * (online - target))


class D3QN(Agent[D3QNConfig]):
    """Double, dueling DQN, for envs with a Discrete action space.

    Args:
        env: A Gymnasium id, "module:Id-v0", "file.py:ClassOrFunction", a callable that makes an
            env, or an env. A callable with a parameter `index` gets a number of its own.
        model: A Keras model from raw observations to Q-values, or a function that builds one.
            It is the starting point, and holds the trained weights afterwards.
        strategy: A `tf.distribute.MirroredStrategy`. By default all GPUs, else the CPU.
        seed: Seeds the weights, the envs, exploration and sampling.
        **settings: Fields of `D3QNConfig`, which is kept as `config`.
    """

    _algorithm = "D3QN"
    _config_type = D3QNConfig
    _network_settings = ("hidden", "dueling")

    def __init__(
        self,
        env: Any,
        *,
        model: Any = None,
        strategy: Any = None,
        seed: int | None = None,
        **settings: Unpack[D3QNSettings],
    ) -> None:
        super().__init__(env, model, strategy, seed, settings)

    def _default_model(self) -> keras.Model:
        observation, features = networks.trunk(self._spaces.observation, self.config.hidden)
        actions = self._spaces.action.count
        if self.config.dueling:
            q = dueling_head(features, actions)
        else:
            q = keras.layers.Dense(actions, name="q")(features)
        return keras.Model(observation, q, name="q_network")

    def _new_update(self) -> D3QNUpdate:
        return D3QNUpdate(self.model, self.config, self.seed)

    def _exploration(self, step: int) -> EpsilonGreedy:
        start, end = self.config.epsilon_start, self.config.epsilon_end
        decay_steps = self.config.epsilon_decay_steps
        span = (
            decay_steps
            if isinstance(decay_steps, int)
            else _AUTO_DECAY_SHARE * (self._state.horizon or math.inf)
        )
        return EpsilonGreedy(end if step >= span else start + (end - start) * step / span)
