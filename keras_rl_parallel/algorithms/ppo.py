"""Proximal policy optimization (Schulman et al., 2017)."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from keras_rl_parallel.actors.policies import (
    LEAST_PROBABILITY,
    LOG_STD_RANGE,
    Categorical,
    Gaussian,
    Policy,
)
from keras_rl_parallel.algorithms.actor_critic import refuse_shared_weights
from keras_rl_parallel.algorithms.base import MASKED_LOGIT, new_gradient_step, register
from keras_rl_parallel.algorithms.config import (
    RecurrentConfig,
    RecurrentSettings,
    reward_factor,
    with_default,
)
from keras_rl_parallel.algorithms.recurrent import SHAPING_SETTINGS, RecurrentAlgorithm
from keras_rl_parallel.algorithms.schedules import RunProgress
from keras_rl_parallel.common import limits
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.machine import total_memory
from keras_rl_parallel.common.settings import (
    FLAG,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    given_or,
    setting,
    whole,
)
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.base import Learner
from keras_rl_parallel.learner.gradient_step import Batch, TrainingPasses, Update
from keras_rl_parallel.learner.parameters import NetworkParameters
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.defaults import clipped, columns, image_side, inputs_for, trunk
from keras_rl_parallel.networks.distributions import (
    completed_actor,
    distribution_layers,
    own_output_shapes,
)
from keras_rl_parallel.networks.freshness import trained_layers
from keras_rl_parallel.networks.live_model import refuse_whole_policy
from keras_rl_parallel.networks.recurrent import over_sequences
from keras_rl_parallel.networks.validation import gives_probabilities, is_new
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.replay.rollouts import RolloutBuffer
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.storage import Storage, Transitions
from keras_rl_parallel.replay.update_schedule import RoundSchedule, UpdateSchedule

_AUTO_ROUNDS, _SHORTEST_AUTO_ROUND, _LONGEST_AUTO_ROUND = 100, 256, 4096
_STEPS_OF_EACH_VECTOR_ENV = 16
# Up to three rounds' steps may wait, and one that is cut takes a second row.
_ROWS_FOR_A_STEP = 6
_VALUE_WEIGHT = 0.1  # Values have a spread of about 3 in the learner's units.
_KL_WEIGHT = 3.0
_BOUNDS_WEIGHT = 0.01
_CHANCE_KEPT, _STD_KEPT = 0.05, 0.25  # Of exploring, after imitation.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOConfig(RecurrentConfig):
    """The settings of `PPO`. Each field's `metadata["help"]` says what it does."""

    hidden: tuple[int, ...] = with_default("hidden", (64, 64))
    learning_rate: Any = with_default("learning_rate", 5e-4)
    gamma: float = with_default("gamma", 0.995)
    max_grad_norm: float | None = with_default("max_grad_norm", 0.5)
    weight_decay: float = with_default("weight_decay", 0.0)
    rollout_steps: int | str = setting(
        "auto",
        whole(2).or_("auto"),
        "Steps in a round, over all envs. Auto is a hundredth of the budget, from 256 to 4,096.",
    )
    epochs: int = setting(10, whole(1, limits.MOST_EPOCHS), "Passes over each round's steps.")
    gae_lambda: float = setting(
        0.95, FRACTION, "How far advantages trust later rewards (1) over the critic (0)."
    )
    clip_range: float = setting(
        0.2, POSITIVE, "The share by which a round may change an action's probability."
    )
    entropy_weight: float = setting(
        0.01, NOT_NEGATIVE, "The bonus for keeping actions varied. The default is 0 for a Box."
    )
    random_actions: bool = setting(
        True,
        FLAG,
        "Whether a run may play at random, to check the env and for a baseline. The default is "
        "False for a trained `actor`.",
    )


class PPOSettings(RecurrentSettings, total=False):
    rollout_steps: int | str
    epochs: int
    gae_lambda: float
    clip_range: float
    entropy_weight: float
    random_actions: bool


def clipped_loss(ratio: Any, advantage: Any, clip_range: float) -> Any:
    """ratio, advantage: [B]. Returns [B]."""
    near = tf.clip_by_value(ratio, 1 - clip_range, 1 + clip_range)
    return -tf.minimum(ratio * advantage, near * advantage)


class CategoricalDistribution(NamedTuple):
    """Each method returns [B]."""

    parameters: Any  # [B, actions], the log-probabilities.

    def log_probability(self, action: Any) -> Any:
        return tf.reduce_sum(self.parameters * tf.one_hot(action, self.parameters.shape[1]), 1)

    def entropy(self) -> Any:
        return -tf.reduce_sum(tf.exp(self.parameters) * self.parameters, axis=1)

    def divergence_from(self, old: Any) -> Any:
        return tf.reduce_sum(tf.exp(old) * (old - self.parameters), axis=1)

    def imitation_loss(self, action: Any) -> Any:
        """The other allowed actions keep some chance, so that they are still tried."""
        is_allowed = tf.cast(self.parameters > MASKED_LOGIT / 2, tf.float32)
        others = tf.reduce_sum(is_allowed * self.parameters, 1) / tf.reduce_sum(is_allowed, 1)
        return -(1 - _CHANCE_KEPT) * self.log_probability(action) - _CHANCE_KEPT * others


class GaussianDistribution(NamedTuple):
    """Each method returns [B]."""

    parameters: Any  # [B, 2A], the means and the log deviations.

    def log_probability(self, action: Any) -> Any:
        mean, log_std = _halves(self.parameters)
        squares = tf.square((action - mean) * tf.exp(-log_std))
        return tf.reduce_sum(-0.5 * (squares + math.log(2 * math.pi)) - log_std, axis=1)

    def entropy(self) -> Any:
        return tf.reduce_sum(_halves(self.parameters)[1] + 0.5 * math.log(2 * math.pi * math.e), 1)

    def divergence_from(self, old: Any) -> Any:
        (mean, log_std), (old_mean, old_log_std) = _halves(self.parameters), _halves(old)
        change = log_std - old_log_std
        squares = tf.square((old_mean - mean) * tf.exp(-log_std)) + tf.exp(-2 * change)
        return tf.reduce_sum(change + 0.5 * (squares - 1), axis=1)

    def imitation_loss(self, action: Any) -> Any:
        mean, log_std = _halves(self.parameters)
        return tf.reduce_sum(
            tf.square((mean - action) / _STD_KEPT) / 2 + tf.square(log_std - math.log(_STD_KEPT)), 1
        )


def _halves(parameters: Any) -> tuple[Any, Any]:
    mean, log_std = tf.split(parameters, 2, axis=1)
    return mean, tf.clip_by_value(log_std, *LOG_STD_RANGE)


class PPOUpdate(Update):
    """With a memory, the critic reads the actor's, and both losses train it."""

    metrics = ("loss", "value", "actor_loss", "entropy", "kl", "clip_share")
    metric_units: ClassVar = {"loss": (2, 0), "value": (1, 1)}
    outputs = ()

    def __init__(self, actor: BoundModel, critic: BoundModel, algorithm: PPOAlgorithm) -> None:
        self._algorithm, self._config = algorithm, algorithm.config
        self._actor, self._critic = NetworkParameters(actor), NetworkParameters(critic)
        self.trained = [self._actor, self._critic]
        self.gradient_steps = [new_gradient_step(self.trained, self._config, algorithm.seed)]
        self.sequence_length = algorithm.sequence_length
        memory = {"memory": (actor.state_size,), "keeps": ()} if actor.state_size else {}
        self.extras = {"advantage": (), "target": (), "log_probability": (), **memory}
        self._is_box = isinstance(actions := algorithm.spaces.action, BoxActions)
        self.extras["distribution"] = (actions.size * (1 + self._is_box),)

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        values = self.gradient_steps[0].step(self._loss, batch, number)
        return values | {"loss": values["critic_loss"]}

    def predict(self, batch: Batch) -> dict[str, Any]:
        step = batch.transitions
        outputs, state = self._act(step, _inference)
        following = self._split(self._actor(*step.next_observation, *state))[1] if state else []
        distribution = self._distribution(outputs, step)
        factor = reward_factor(self._config)  # The buffer's rewards lack it.
        return {
            "log_probability": distribution.log_probability(step.action),
            "distribution": distribution.parameters,
            "value": self._value(step.observation, state, _inference) / factor,
            "next_value": self._value(step.next_observation, following, _inference) / factor,
        }

    def _loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step, config = batch.transitions, self._config
        # Dropout or a batch's statistics would change the probabilities that the ratio compares.
        outputs, state = self._act(step, train.without_noise)
        distribution = self._distribution(outputs, step)
        entropy = distribution.entropy()
        kl = distribution.divergence_from(step.extras["distribution"])
        change = distribution.log_probability(step.action) - step.extras["log_probability"]
        ratio = tf.exp(tf.minimum(change, 10.0))
        actor_loss = clipped_loss(ratio, step.extras["advantage"], config.clip_range)
        value = self._value(step.observation, state, train)
        critic_loss = 0.5 * tf.square(step.extras["target"] * reward_factor(config) - value)
        loss = actor_loss - config.entropy_weight * entropy
        # The clip only stops a step from pushing on. Other steps could still drag its policy far.
        loss += _KL_WEIGHT * tf.nn.relu(kl - config.clip_range**2 / 2)
        if self._is_box:
            # Far beyond a bound, all draws are clipped to the same action and teach nothing.
            beyond = tf.nn.relu(tf.abs(tf.split(outputs, 2, axis=1)[0]) - 1)
            loss += _BOUNDS_WEIGHT * tf.reduce_sum(tf.square(beyond), axis=1)
        if "imitation" in step.extras:
            copying = step.extras["imitation"] * distribution.imitation_loss(step.action)
            loss = tf.where(step.extras["hold"] > 0, copying, loss)
        return loss + _VALUE_WEIGHT * critic_loss, {
            "critic_loss": critic_loss,
            "value": value,
            "actor_loss": actor_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_share": tf.cast(tf.abs(ratio - 1) > config.clip_range, tf.float32),
        }

    def _act(self, step: Transitions, run: Any) -> tuple[Any, list[Any]]:
        """The actor's outputs, and with a memory its state after each step."""
        if not self._actor.bound.state_size:
            return run(self._actor, *step.observation), []
        keeps, memory = step.extras["keeps"], step.extras["memory"]
        with over_sequences(self._actor.bound, self.sequence_length, keeps, memory):
            return self._split(run(self._actor, *step.observation, memory))

    def _split(self, joined: Any) -> tuple[Any, list[Any]]:
        size = self._actor.bound.state_size
        return joined[:, :-size], [joined[:, -size:]]

    def _value(self, observation: list[Any], state: list[Any], run: Any) -> Any:
        remembered = [each[:, : self._config.recurrent_units] for each in state]
        return tf.reshape(run(self._critic, *observation, *remembered), [-1])

    def _distribution(
        self, outputs: Any, step: Transitions
    ) -> CategoricalDistribution | GaussianDistribution:
        if self._is_box:
            return GaussianDistribution(outputs)
        logits = (
            tf.math.log(outputs + LEAST_PROBABILITY) if self._algorithm.has_softmax else outputs
        )
        return CategoricalDistribution(
            tf.nn.log_softmax(tf.where(step.masked, MASKED_LOGIT, logits))
        )


def _inference(network: NetworkParameters, *inputs: Any) -> Any:
    return network(*inputs)


@register("PPO")
@dataclasses.dataclass(frozen=True)
class PPOAlgorithm(RecurrentAlgorithm[PPOConfig]):
    has_softmax: bool = False

    config_type: ClassVar = PPOConfig
    action_type: ClassVar = ActionSpec
    roles: ClassVar = ("actor", "critic")
    network_settings: ClassVar = SHAPING_SETTINGS
    network_copies: ClassVar = 2
    replays_demonstrations: ClassVar = False
    work_settings: ClassVar = "`epochs`"

    @classmethod
    def default_settings(cls, spaces: Spaces, given: Mapping[str, Any]) -> dict[str, Any]:
        chosen: dict[str, Any] = {"batch_size": 256} if given.get("recurrent") else {}
        if isinstance(spaces.action, BoxActions):
            chosen["entropy_weight"] = 0.0
        if image_side(spaces.observation):
            chosen |= {"hidden": (256,), "epochs": 4, "learning_rate": 3e-4}
        return chosen | super().default_settings(spaces, given)

    @classmethod
    def configured(cls, spaces: Spaces, settings: Mapping[str, Any], seed: int) -> Self:
        algorithm = super().configured(spaces, settings, seed)
        config, length = algorithm.config, algorithm.sequence_length
        if isinstance(steps := config.rollout_steps, str):
            return algorithm
        size = config.batch_size
        if "batch_size" not in settings:
            size = length * max(1, min(math.ceil(size / length), steps // length))
        if size > steps:
            cause = "batch_size" if size > length else "sequence_length"
            raise ValueError(
                f"A batch of {size:,} steps does not fit a round of {steps:,}. Lower `{cause}`, "
                f"or raise `rollout_steps` to at least {size:,}."
            )
        return dataclasses.replace(algorithm, config=dataclasses.replace(config, batch_size=size))

    # Networks

    def default_network(self, role: str) -> keras.Model:
        if role == "actor":
            return self.first_network(lambda x: distribution_layers(x, self.spaces.action))
        spec, units = self.spaces.observation, self.further_input_size(role)
        leaves, memory = inputs_for(spec), [keras.Input((units,))] if units else []
        value = keras.layers.Dense(1, dtype="float32")(trunk(spec, leaves + memory, self.config))
        observation = spec.nest(iter(leaves))
        inputs = [observation, *memory] if memory else observation
        return keras.Model(inputs, value, name="critic_network")

    def output_shapes(self, role: str) -> Mapping[tuple[int, ...], str]:
        if role == "critic":
            return {(1,): "the observation's value", (): "the same"}
        shapes = own_output_shapes(self.spaces.action).items()
        return {(width + self.state_size,): meaning for width, meaning in shapes}

    def further_input_size(self, role: str) -> int:
        if role == "critic":
            return self.config.recurrent_units * bool(self.state_size)
        return self.state_size

    def gives_actions(self, actor: BoundModel) -> bool:
        return False

    def bind_network(self, role: str, given: Any) -> BoundModel:
        network = super().bind_network(role, given)
        refuse_whole_policy(network.model)
        if role == "critic" or self.state_size:
            return network
        return completed_actor(network, self.spaces, self.seed)

    def adapted_to(self, networks: Mapping[str, BoundModel], given: Mapping[str, Any]) -> Self:
        if (actor := networks.get("actor")) is None:
            return self
        if "critic" in networks:
            refuse_shared_weights(actor.model, networks["critic"].model)
        config, is_box = self.config, isinstance(self.spaces.action, BoxActions)
        if is_new(given["actor"]) and trained_layers(actor) and "random_actions" not in given:
            config = dataclasses.replace(config, random_actions=False)
        has_softmax = not is_box and gives_probabilities(actor, self.spaces.observation)
        return dataclasses.replace(self, config=config, has_softmax=has_softmax)

    def head(self, outputs: Any) -> Any:
        if not isinstance(actions := self.spaces.action, BoxActions):
            return outputs
        return super().head(clipped(columns(outputs, 0, actions.size), 1.0))

    @property
    def output_name(self) -> str:
        if isinstance(self.spaces.action, BoxActions):
            return "action"
        return "probabilities" if self.has_softmax else "logits"

    @property
    def critic_takes_action(self) -> bool:
        return False

    # Acting

    def policy(self, progress: RunProgress) -> Policy:
        is_box = isinstance(self.spaces.action, BoxActions)
        return self.with_memory(Gaussian() if is_box else Categorical(self.has_softmax))

    def training_policy(self, progress: RunProgress) -> Policy:
        return self.policy(progress)

    def may_act_at_random(self, start: RunProgress) -> bool:
        return self.config.random_actions

    # Rounds

    def new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        return self.imitating(PPOUpdate(networks["actor"], networks["critic"], self))

    @property
    def updates_per_step(self) -> float:
        return self.config.epochs / self.config.batch_size

    def round_steps(self, budget: float | None) -> int:
        steps = min(max(_SHORTEST_AUTO_ROUND, (budget or 0) / _AUTO_ROUNDS), self._longest_round)
        steps = max(steps, _STEPS_OF_EACH_VECTOR_ENV * self.vector_size)
        size = self.config.batch_size
        return given_or(self.config.rollout_steps, size * math.ceil(steps / size))

    @functools.cached_property
    def _longest_round(self) -> int:
        return min(_LONGEST_AUTO_ROUND, total_memory() // (4 * _ROWS_FOR_A_STEP * self.row_bytes))

    def buffer_size(self) -> int:
        rows, memory = _ROWS_FOR_A_STEP * self.round_steps(math.inf), total_memory()
        if rows * self.row_bytes > 0.8 * memory:
            raise ValueError(
                f"Rounds of {self.round_steps(math.inf):,} steps need "
                f"{rows * self.row_bytes / 1e9:,.1f} GB, but there are {memory / 1e9:,.1f} GB of "
                "memory. Lower `rollout_steps`."
            )
        return rows

    def check_envs_at_once(self, envs: int, source: str) -> None:
        if envs > self.round_steps(math.inf):
            raise ValueError(f"With {source}, set `rollout_steps` to at least {envs}.")

    def new_buffer(self, scaling: Scaling) -> ReplayBuffer:
        config = self.config
        return RolloutBuffer(
            Storage(self.spaces, self.buffer_size(), n_step=1, gamma=config.gamma),
            np.random.default_rng(self.seed),
            scaling,
            gae_lambda=config.gae_lambda,
            epochs=config.epochs,
            sequence_length=self.sequence_length,
        )

    def new_schedule(self, steps: int | None, episodes: int | None) -> UpdateSchedule:
        return RoundSchedule(self.updates_per_step, 0, round_steps=self.round_steps(steps))

    def prepare_updates(
        self,
        buffer: ReplayBuffer,
        schedule: UpdateSchedule,
        learner: Learner,
        progress: RunProgress,
        *,
        is_ending: bool,
    ) -> None:
        assert isinstance(buffer, RolloutBuffer) and isinstance(schedule, RoundSchedule)
        super().prepare_updates(buffer, schedule, learner, progress, is_ending=is_ending)
        # A budget of episodes has no length in steps until some have ended.
        budget = progress.schedule_steps
        schedule.round_steps = self.round_steps(None if budget == math.inf else budget)
        if schedule.is_round_due(is_ending=is_ending):
            schedule.begin_round(buffer.begin_round(learner.batch_size, learner.predict))
