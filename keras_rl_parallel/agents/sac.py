"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Unpack

from keras_rl_parallel.actors.exploration import LARGEST_SQUASHED, LOG_STD_RANGE, SquashedGaussian
from keras_rl_parallel.agents import networks
from keras_rl_parallel.agents.actor_critic import (
    ActorCritic,
    ActorCriticConfig,
    ActorCriticSettings,
    Critics,
)
from keras_rl_parallel.agents.adoption import adopt, bind
from keras_rl_parallel.agents.config import new_descent
from keras_rl_parallel.agents.live_model import uncompiled
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.settings import FLAG, NUMBER, POSITIVE, setting
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.descent import Batch, TrainingPasses
from keras_rl_parallel.learner.loop import Update
from keras_rl_parallel.learner.network import Network, Weights
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.replay.scaling import Units

_FIRST_TEMPERATURE, _FIRST_TEMPERATURE_IN_OWN_UNITS = 1.0, 0.1
# A user's actor, whose means are through tanh already, joined to a network for the deviations.
# The name travels in files, and marks it when it is loaded.
_JOINED = "actor_with_log_std"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACConfig(ActorCriticConfig):
    """The settings of `SAC`. Each field's `metadata["help"]` says what it does."""

    temperature: float | str = setting(
        "auto", POSITIVE.or_("auto"), "The worth of entropy beside reward. Auto learns it."
    )
    target_entropy: float | str = setting(
        "auto",
        NUMBER.or_("auto"),
        "The entropy that a learned temperature aims at. Auto is -1 for each action element.",
    )
    correlated_noise: bool = setting(
        True, FLAG, "Draw actions with noise that changes over about ten steps, not anew at each."
    )


class SACSettings(ActorCriticSettings, total=False):
    temperature: float | str
    target_entropy: float | str
    correlated_noise: bool


def draw_action(outputs: Any, noise: Any, means_are_squashed: bool) -> tuple[Any, Any]:
    """outputs: [B, 2A]; noise: [B, A]. Returns actions, [B, A], and their log densities, [B]."""
    mean, log_std = tf.split(outputs, 2, axis=1)
    if means_are_squashed:
        mean = tf.atanh(tf.clip_by_value(mean, -LARGEST_SQUASHED, LARGEST_SQUASHED))
    log_std = tf.clip_by_value(log_std, *LOG_STD_RANGE)
    drawn = mean + tf.exp(log_std) * noise
    gaussian = -0.5 * (tf.square(noise) + math.log(2 * math.pi)) - log_std
    # log(1 - tanh(x)^2), in a form that stays finite.
    log_slope = 2 * (math.log(2) - drawn - tf.nn.softplus(-2 * drawn))
    return tf.tanh(drawn), tf.reduce_sum(gaussian - log_slope, axis=1)


class LogTemperature(Weights):
    """The log of the temperature, which is in the units of values."""

    def __init__(self, config: SACConfig) -> None:
        self._fixed = None if isinstance(config.temperature, str) else config.temperature
        is_rescaled = config.reward_scale == "auto"
        first = _FIRST_TEMPERATURE_IN_OWN_UNITS if is_rescaled else _FIRST_TEMPERATURE
        super().__init__([keras.Variable([math.log(self._fixed or first)], name="temperature")])
        # Apart from the trained variable, which an optimizer's old momentum may still move.
        self._given = keras.Variable([self._fixed or 0.0], trainable=False)

    def value(self) -> Any:
        return self._given.value if self._fixed else tf.stop_gradient(tf.exp(self.variables[0]))

    def set_units(self, units: Units) -> None:
        self._given.assign([(self._fixed or 0.0) / units.scale])

    def rescale(self, values: list[Array], old: Units, new: Units) -> None:
        if self._fixed:
            values[0][...] = math.log(self._fixed / new.scale)
        else:
            values[0] += math.log(old.scale / new.scale)


class SACUpdate(Update):
    metrics = ("loss", "q", "actor_loss", "entropy", "temperature")

    def __init__(
        self, actor: BoundModel, critic: BoundModel, config: SACConfig, seed: int, action_size: int
    ) -> None:
        self._config = config
        self._actor, self._is_squashed = Network(actor), actor.model.name == _JOINED
        self._critics = Critics(critic, 2, config, seed)
        self._temperature = temperature = LogTemperature(config)
        given = config.target_entropy
        self._target_entropy = -action_size if isinstance(given, str) else given
        # One optimizer serves both, as their losses have no weight in common.
        self._descent = new_descent(
            [self._actor, temperature], config, seed, held_updates=config.actor_warmup_updates
        )
        self.trained = [self._actor, *self._critics.online, temperature]
        self.targets = self._critics.targets
        self.descents = [self._descent, self._critics.descent]
        self.noise_size = 2 * action_size

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        critic_values = self._critics.descent.step(self._critic_loss, batch, number)
        actor_values = self._descent.step(self._actor_and_temperature_loss, batch, number)
        for target, online in self.targets:
            target.follow(online, self._config.tau)
        return actor_values | critic_values

    def _critic_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        following, noise = batch.transitions.next_observation, tf.split(batch.noise, 2, axis=1)[0]
        action, log_density = draw_action(self._actor(*following), noise, self._is_squashed)
        value = (
            self._critics.lowest_target(following, action) - self._temperature.value() * log_density
        )
        return self._critics.loss(batch.transitions, value, train)

    def _actor_and_temperature_loss(
        self, batch: Batch, train: TrainingPasses
    ) -> tuple[Any, dict[str, Any]]:
        observation, noise = batch.transitions.observation, tf.split(batch.noise, 2, axis=1)[1]
        action, log_density = draw_action(
            train(self._actor, *observation), noise, self._is_squashed
        )
        temperature = self._temperature.value() * tf.ones_like(log_density)
        loss = temperature * log_density - self._critics.lowest_value(observation, action)
        values = {"actor_loss": loss, "entropy": -log_density, "temperature": temperature}
        if self._config.temperature == "auto":
            surplus = tf.stop_gradient(-log_density - self._target_entropy)
            loss += surplus * self._temperature.variables[0]
        return loss, values


class SAC(ActorCritic[SACConfig]):
    """Soft actor-critic, for envs with a Box action space.

    It takes the arguments of `DDPG`, and the settings of `SACConfig`. `critic` is the first
    critic; its twin has the same layers and weights of its own.

    An `actor` that gives an action in [-1, 1] is the greedy policy, and a default network beside it
    learns how far to stray. One with twice the outputs gives the means before tanh, and then the
    log standard deviations.
    """

    _algorithm = "SAC"
    _config_type = SACConfig

    def __init__(
        self,
        env: Any,
        *,
        actor: Any = None,
        critic: Any = None,
        strategy: Any = None,
        seed: int | None = None,
        **settings: Unpack[SACSettings],
    ) -> None:
        self._means_are_squashed = False
        super().__init__(env, actor, critic, strategy, seed, settings)

    def _default_actor_head(self, features: Any) -> Any:
        near_zero = keras.initializers.RandomUniform(-3e-3, 3e-3)
        return keras.layers.Dense(2 * self._actions.size, kernel_initializer=near_zero)(features)

    def _adopt_network(self, given: Any) -> BoundModel:
        spec, size = self._spaces.observation, self._actions.size
        outputs = {(size,): "an action in [-1, 1]", (2 * size,): "means and then log deviations"}
        actor = adopt(given, "actor", spec, outputs, self.seed)
        if actor(actor.blank_inputs()).shape[1] == size:
            actor = self._with_log_std(self._bounded(actor))
        self._means_are_squashed = actor.model.name == _JOINED
        return actor

    def _with_log_std(self, actor: BoundModel) -> BoundModel:
        spec = self._spaces.observation
        with networks.seeded(self.seed + 2):
            inputs = networks.inputs_for(spec)
            features = networks.trunk(spec, inputs, self.config)
            log_std = keras.layers.Dense(self._actions.size, kernel_initializer="zeros")(features)
        action = dataclasses.replace(actor, model=uncompiled(actor.model))(inputs)
        outputs = keras.layers.Concatenate(dtype="float32")([action, log_std])
        return bind(keras.Model(spec.nest(iter(inputs)), outputs, name=_JOINED), spec)

    def _head(self, outputs: Any) -> Any:
        """The greedy action. Slicing is done with layers, as an op would not load from .h5."""
        layers, size, exact = keras.layers, self._actions.size, {"dtype": "float32"}
        halves = layers.Reshape((2, size), **exact)(outputs)
        mean = layers.Reshape((size,), **exact)(layers.Cropping1D((0, 1), **exact)(halves))
        squash = layers.Activation("tanh", **exact)
        return super()._head(mean if self._means_are_squashed else squash(mean))

    def _new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        return SACUpdate(
            networks["actor"], networks["critic"], self.config, self.seed, self._actions.size
        )

    def _noise(self, step: int) -> SquashedGaussian:
        return SquashedGaussian(self._means_are_squashed, self.config.correlated_noise)
