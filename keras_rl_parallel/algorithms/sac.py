"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from keras_rl_parallel.actors.policies import LARGEST_SQUASHED, LOG_STD_RANGE, SquashedGaussian
from keras_rl_parallel.algorithms.actor_critic import (
    ActorCritic,
    ActorCriticConfig,
    ActorCriticSettings,
    policy_delay,
)
from keras_rl_parallel.algorithms.actor_critic_update import (
    ActorCriticUpdate,
    actor_loss,
    lowest_value,
)
from keras_rl_parallel.algorithms.base import register
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.settings import FLAG, NUMBER, POSITIVE, setting
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.gradient_step import Batch, TrainingPasses, Update
from keras_rl_parallel.learner.parameters import Parameters
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.defaults import columns, inputs_for, seeded, trunk
from keras_rl_parallel.networks.freshness import trained_layers
from keras_rl_parallel.networks.live_model import uncompiled
from keras_rl_parallel.networks.validation import bind
from keras_rl_parallel.replay.scaling import Units

_FIRST_TEMPERATURE, _FIRST_TEMPERATURE_IN_OWN_UNITS = 1.0, 0.1
_STD_AROUND_A_TRAINED_ACTOR = 0.1  # At first. Its machine may not take wild actions.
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
    policy_delay: int = policy_delay(1)
    correlated_noise: bool = setting(
        True, FLAG, "Draw actions with noise that changes over about ten steps, not anew at each."
    )


class SACSettings(ActorCriticSettings, total=False):
    temperature: float | str
    target_entropy: float | str
    policy_delay: int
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


class LogTemperature(Parameters):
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

    def values_for(self, units: Units) -> list[tuple[keras.Variable, Any]]:
        return [(self._given, [(self._fixed or 0.0) / units.scale])]

    def rescale(self, values: list[Array], old: Units, new: Units) -> None:
        if self._fixed:
            values[0][...] = math.log(self._fixed / new.scale)
        else:
            values[0] += math.log(old.scale / new.scale)


class SACUpdate(ActorCriticUpdate):
    actor_metrics = ("actor_loss", "entropy", "temperature")

    def __init__(self, algorithm: SACAlgorithm, networks: Mapping[str, BoundModel]) -> None:
        config, action_size = algorithm.config, algorithm.spaces.action.size
        self._temperature = LogTemperature(config)
        super().__init__(
            algorithm, networks, critics=2, delay=config.policy_delay, others=[self._temperature]
        )
        self._is_squashed = networks["actor"].model.name == _JOINED
        given = config.target_entropy
        self._target_entropy = -action_size if isinstance(given, str) else given
        self.noise_size = 2 * action_size

    def _next_value(self, batch: Batch) -> Any:
        following, noise = batch.transitions.next_observation, tf.split(batch.noise, 2, axis=1)[0]
        action, log_density = draw_action(self._actor(*following), noise, self._is_squashed)
        value = lowest_value(self._target_critics, following, action)
        return value - self._temperature.value() * log_density

    def _actor_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        observation, noise = batch.transitions.observation, tf.split(batch.noise, 2, axis=1)[1]
        action, log_density = draw_action(
            train(self._actor, *observation), noise, self._is_squashed
        )
        temperature = self._temperature.value() * tf.ones_like(log_density)
        value = lowest_value(self._critics, observation, action)
        loss = temperature * log_density + actor_loss(value, action, batch.transitions)
        values = {"actor_loss": loss, "entropy": -log_density, "temperature": temperature}
        if self._config.temperature == "auto":
            surplus = tf.stop_gradient(-log_density - self._target_entropy)
            loss += surplus * self._temperature.variables[0]
        return loss, values | {"value": value}


@register("SAC")
@dataclasses.dataclass(frozen=True)
class SACAlgorithm(ActorCritic[SACConfig]):
    means_are_squashed: bool = False  # As they are in a user's actor that gives actions.

    config_type = SACConfig
    sample_efficient: ClassVar = ActorCritic.sample_efficient | {
        "policy_delay": 2,
        "tau": 0.04,
        "correlated_noise": False,
    }

    @classmethod
    def default_settings(cls, spaces: Spaces, given: Mapping[str, Any]) -> dict[str, Any]:
        chosen = super().default_settings(spaces, given)
        return chosen | ({"target_entropy": -spaces.action.size / 2} if given.get("preset") else {})

    def last_actor_layer(self) -> keras.Layer:
        near_zero = keras.initializers.RandomUniform(-3e-3, 3e-3)
        return keras.layers.Dense(2 * self.spaces.action.size, kernel_initializer=near_zero)

    def output_shapes(self, role: str) -> Mapping[tuple[int, ...], str]:
        if role == "critic":
            return super().output_shapes(role)
        size = self.spaces.action.size
        return {(size,): "an action in [-1, 1]", (2 * size,): "means and then log deviations"}

    def bind_network(self, role: str, given: Any) -> BoundModel:
        network = super().bind_network(role, given)
        needs_deviations = role == "actor" and self.gives_actions(network)
        return self._with_log_std(network) if needs_deviations else network

    def adapted_to(self, networks: Mapping[str, BoundModel], given: Mapping[str, Any]) -> Self:
        is_joined = "actor" in networks and networks["actor"].model.name == _JOINED
        adapted = super().adapted_to(networks, given)
        return dataclasses.replace(adapted, means_are_squashed=is_joined)

    def head(self, outputs: Any) -> Any:
        """The greedy action."""
        mean = columns(outputs, 0, self.spaces.action.size)
        squash = keras.layers.Activation("tanh", dtype="float32")
        return super().head(mean if self.means_are_squashed else squash(mean))

    def new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        return self.imitating(SACUpdate(self, networks))

    def noise(self, step: int) -> SquashedGaussian:
        return SquashedGaussian(self.means_are_squashed, self.config.correlated_noise)

    def _with_log_std(self, actor: BoundModel) -> BoundModel:
        spec, size = self.spaces.observation, self.spaces.action.size
        with seeded(self.seed + 2):
            inputs = inputs_for(spec)
            features = trunk(spec, inputs, self.config)
            first = math.log(_STD_AROUND_A_TRAINED_ACTOR) if trained_layers(actor) else 0.0
            bias = keras.initializers.Constant(first)
            last = keras.layers.Dense(size, kernel_initializer="zeros", bias_initializer=bias)
            log_std = last(features)
        action = dataclasses.replace(actor, model=uncompiled(actor.model))(inputs)
        outputs = keras.layers.Concatenate(dtype="float32")([action, log_std])
        return bind(keras.Model(spec.nest(iter(inputs)), outputs, name=_JOINED), spec)
