"""Double (van Hasselt et al., 2016), dueling (Wang et al., 2016) deep Q-learning."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from keras_rl_parallel.actors.policies import EpsilonGreedy, Policy
from keras_rl_parallel.algorithms.averaging import move_average
from keras_rl_parallel.algorithms.base import AUTO_N_STEP, MASKED_LOGIT, new_gradient_step, register
from keras_rl_parallel.algorithms.config import (
    AgentConfig,
    AgentSettings,
    RecurrentConfig,
    RecurrentSettings,
    reward_factor,
)
from keras_rl_parallel.algorithms.recurrent import SHAPING_SETTINGS, RecurrentAlgorithm
from keras_rl_parallel.algorithms.schedules import RunProgress, decay_steps, epsilon_greedy
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.settings import FLAG, given_or, one_of, setting, whole
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.gradient_step import Batch, TrainingPasses, Update
from keras_rl_parallel.learner.parameters import NetworkParameters
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.defaults import (
    LARGE_IMAGE_SIDE,
    dueling_sum,
    image_side,
)
from keras_rl_parallel.networks.recurrent import over_sequences
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.sequences import SequenceBuffer
from keras_rl_parallel.replay.storage import Storage, Transitions

_UPDATES_AVERAGED = 200
_NEARLY_RANDOM_SHARE = 0.1
_IMITATION_MARGIN = 0.1  # In the learner's units.
_AUTO_COPY_INTERVAL, _SHORT_COPY_INTERVAL = 250, 100
# One frozen matrix is the quickest dueling head, but it grows with the square of the actions.
_MOST_ACTIONS_FOR_ONE_MATRIX = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class D3QNConfig(RecurrentConfig, AgentConfig):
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
        "Updates between target updates. Auto is 250, 100 with a memory, or 1 if `tau` is below 1.",
    )
    loss: str = setting(
        "squared",
        one_of("squared", "huber"),
        "Squared learns the mean return. Huber discounts large errors, and so rare large rewards.",
    )
    average_weights: bool = setting(
        True, FLAG, "Act, evaluate and save with the mean of the last 200 updates' weights."
    )
    burn_in: int | str = setting(
        "auto",
        whole(0).or_("auto"),
        "Steps of a sequence that only bring a stored memory up to date. Auto is a quarter.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent and given_or(self.burn_in, 0) > self.sequence_length - 2:
            raise ValueError(
                f"burn_in={self.burn_in} leaves nothing of a sequence of {self.sequence_length} "
                "steps to learn from. Lower it, or raise `sequence_length`."
            )


class D3QNSettings(AgentSettings, RecurrentSettings, total=False):
    double: bool
    dueling: bool
    target_update_interval: int | str
    loss: str
    average_weights: bool
    burn_in: int | str


def td_target(
    reward: Any, discount: Any, next_q: Any, next_q_for_choice: Any = None, masked: Any = False
) -> Any:
    """reward, discount: [B]; the others: [B, actions]. Returns [B]."""
    if next_q_for_choice is None:
        return reward + discount * tf.reduce_max(tf.where(masked, -np.inf, next_q), axis=1)
    choice = tf.argmax(tf.where(masked, -np.inf, next_q_for_choice), 1, output_type=tf.int32)
    return reward + discount * value_of(next_q, choice)


def sequence_targets(reward: Any, discount: Any, value: Any, is_followed: Any, n_step: int) -> Any:
    """Returns of up to `n_step` rewards. A sum goes on only into a step that `is_followed`, and
    otherwise bootstraps from its `value`. Each argument and the result are [sequences, length].
    """

    def next_of(x: Any) -> Any:
        return tf.concat([x[:, 1:], tf.zeros_like(x[:, :1])], axis=1)

    target = reward + discount * next_of(value)
    for _ in range(min(n_step, reward.shape[1]) - 1):
        target = reward + discount * next_of(tf.where(is_followed, target, value))
    return target


def _best_value(q: Any, masked: Any) -> Any:
    """q, masked: [B, actions]. Returns [B]."""
    return tf.reduce_max(tf.where(masked, -np.inf, q), axis=1)


def value_of(q: Any, action: Any) -> Any:
    """q: [B, actions]; action: [B]. Returns [B]."""
    return tf.reduce_sum(q * tf.one_hot(action, q.shape[1]), axis=1)


def _imitation_loss(q: Any, step: Transitions) -> Any:
    """A demonstrated action is to be worth more than the others. q: [B, actions]. Returns [B]."""
    if "imitation" not in step.extras:
        return 0.0
    logits = tf.where(step.masked, MASKED_LOGIT, q / _IMITATION_MARGIN)
    likelihood = value_of(tf.nn.log_softmax(logits), tf.cast(step.extras["advice"], tf.int32))
    is_allowed = tf.cast(likelihood > MASKED_LOGIT / 2, tf.float32)  # Advice may ignore a mask.
    return -_IMITATION_MARGIN * step.extras["imitation"] * is_allowed * likelihood


def huber_loss(error: Any) -> Any:
    """Half the square up to an error of 1, and linear beyond. error: [B]. Returns [B]."""
    size = tf.abs(error)
    return tf.where(size <= 1, 0.5 * tf.square(error), size - 0.5)


def dueling_head(features: Any, actions: int) -> Any:
    """Q = V + A - mean(A), from stock layers: `keras.ops.mean` would not load from .h5."""
    layers, exact = keras.layers, {"dtype": "float32"}
    if actions > _MOST_ACTIONS_FOR_ONE_MATRIX:
        return dueling_sum(*(layers.Dense(units, **exact)(features) for units in (1, actions)))
    value_and_advantages = layers.Dense(1 + actions, name="value_and_advantages", **exact)(features)
    combine = layers.Dense(actions, use_bias=False, trainable=False, name="q_values", **exact)
    q = combine(value_and_advantages)
    combine.set_weights([np.vstack([np.ones(actions), np.eye(actions) - 1 / actions])])
    return q


class D3QNUpdate(Update):
    def __init__(self, model: BoundModel, config: D3QNConfig, seed: int) -> None:
        self._config = config
        self._online, self._target = NetworkParameters(model), NetworkParameters(model)
        self._gradient_step = new_gradient_step([self._online], config, seed)
        copies = _SHORT_COPY_INTERVAL if config.recurrent else _AUTO_COPY_INTERVAL
        self._interval = given_or(config.target_update_interval, copies if config.tau == 1 else 1)
        # The average is then the policy, and loading a policy sets the other two.
        self._average = NetworkParameters(model) if config.average_weights else None
        policy = self._average or self._online
        self.trained = [policy]
        self.targets = [(n, policy) for n in (self._target, self._online) if n is not policy]
        self.gradient_steps = [self._gradient_step]
        self.outputs = ("td_error", "gap") if config.n_step == "auto" else ("td_error",)

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        values = self._gradient_step.step(self._loss, batch, number)
        if self._interval == 1:
            self._move_target()
        else:
            tf.cond(tf.equal(number % self._interval, 0), self._move_target, lambda: None)
        if self._average:
            move_average(self._average, self._online, number, _UPDATES_AVERAGED)
        return values

    def _loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step = batch.transitions
        target = td_target(
            step.reward * reward_factor(self._config),
            step.discount,
            self._target(*step.next_observation),
            self._online(*step.next_observation) if self._config.double else None,
            step.next_masked,
        )
        values = train(self._online, *step.observation)
        q = value_of(values, step.action)
        error = tf.stop_gradient(target) - q
        results = {"td_error": error, "q": q}
        if "gap" in self.outputs:
            results["gap"] = _best_value(values, step.masked) - q
        return self._loss_of(error) + _imitation_loss(values, step), results

    def _loss_of(self, error: Any) -> Any:
        return huber_loss(error) if self._config.loss == "huber" else 0.5 * tf.square(error)

    def _move_target(self) -> None:
        self._target.soft_update(self._online, self._config.tau)


class RecurrentD3QNUpdate(D3QNUpdate):
    """The same on sequences, where each step's next values are those of the row after it."""

    def __init__(self, model: BoundModel, config: D3QNConfig, seed: int) -> None:
        super().__init__(model, config, seed)
        self.outputs, self.sequence_length = ("td_error",), config.sequence_length
        self.extras = {"memory": (model.state_size,), "keeps": (), "has_target": ()}

    def _loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step, config, model = batch.transitions, self._config, self._online.bound
        keeps, memory, has_target = (step.extras[n] for n in ("keeps", "memory", "has_target"))
        with over_sequences(model, self.sequence_length, keeps, memory):
            values = train(self._online, *step.observation, memory)[:, : -model.state_size]
            targets = self._target(*step.observation, memory)[:, : -model.state_size]
        best = td_target(0.0, 1.0, targets, values if config.double else None, step.masked)
        q, is_followed = value_of(values, step.action), has_target > 0
        if config.n_step == "auto":
            is_followed &= q >= _best_value(values, step.masked)
        fields = step.reward * reward_factor(config), step.discount, best, is_followed
        reward, discount, best, is_followed = (
            tf.reshape(field, [-1, self.sequence_length]) for field in fields
        )
        n_step = given_or(config.n_step, AUTO_N_STEP)
        target = tf.reshape(sequence_targets(reward, discount, best, is_followed, n_step), [-1])
        error = has_target * (tf.stop_gradient(target) - q)
        return self._loss_of(error) + _imitation_loss(values, step), {"td_error": error, "q": q}


@register("D3QN")
class D3QNAlgorithm(RecurrentAlgorithm[D3QNConfig]):
    config_type = D3QNConfig
    network_settings: ClassVar = ("dueling", *SHAPING_SETTINGS)
    sample_efficient: ClassVar = {
        "updates_per_step": 2,
        "layer_normalization": True,
        "prioritized": False,
        "recent_share": 0.5,
    }

    @classmethod
    def default_settings(cls, spaces: Spaces, given: Mapping[str, Any]) -> dict[str, Any]:
        side, chosen = image_side(spaces.observation), dict[str, Any](learning_rate=2e-3)
        if side:
            chosen = {"hidden": (128,), "batch_size": 64, "updates_per_step": 0.25}
        if side >= LARGE_IMAGE_SIDE:
            chosen |= {"hidden": (512,), "batch_size": 32, "learning_rate": 1e-4}
        if given.get("recurrent"):
            chosen |= {"batch_size": 512, "updates_per_step": 1 / 16, "prioritized": False}
            chosen |= {} if side else {"hidden": (64, 64)}
        return chosen | super().default_settings(spaces, given)

    @classmethod
    def configured(cls, spaces: Spaces, settings: Mapping[str, Any], seed: int) -> Self:
        for name in ("prioritized", "recent_share"):
            if settings.get("recurrent") and settings.get(name):
                raise ValueError(
                    f"With `recurrent`, sequences are drawn evenly. Leave out `{name}`."
                )
        if settings.get("recurrent") and settings.get("preset"):
            # Its batches are larger.
            settings = {"updates_per_step": 0.25, "recent_share": 0.0, **settings}
        return super().configured(spaces, settings, seed)

    def default_network(self, role: str) -> keras.Model:
        def q_values(features: Any) -> Any:
            if self.config.dueling:
                return dueling_head(features, actions)
            return keras.layers.Dense(actions, name="q_values", dtype="float32")(features)

        actions = self.spaces.action.size
        return self.first_network(q_values)

    def output_shapes(self, role: str) -> Mapping[tuple[int, ...], str]:
        return {(self.spaces.action.size + self.state_size,): "a Q-value for each action"}

    def new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        kind = RecurrentD3QNUpdate if self.state_size else D3QNUpdate
        return self.imitating(kind(networks["model"], self.config, self.seed))

    @property
    def outputs_are_values(self) -> bool:
        return True

    def new_buffer(self, scaling: Scaling) -> ReplayBuffer:
        if not self.state_size:
            return super().new_buffer(scaling)
        storage = Storage(self.spaces, self.buffer_size(), n_step=1, gamma=self.config.gamma)
        length, rng = self.sequence_length, np.random.default_rng(self.seed)
        burn_in = given_or(self.config.burn_in, length // 4)
        return SequenceBuffer(storage, rng, scaling, length, burn_in)

    def policy(self, progress: RunProgress) -> Policy:
        return self.with_memory(epsilon_greedy(self.config, progress))

    def training_policy(self, progress: RunProgress) -> Policy:
        is_random = self._warms_up_at_random and progress.is_warming_up
        return self.with_memory(EpsilonGreedy(1.0)) if is_random else self.policy(progress)

    def random_steps(self, progress: RunProgress) -> float:
        if self.state_size:  # Each step is stored with the network's state.
            return 0
        if self._warms_up_at_random:
            return math.inf
        span = decay_steps(self.config, progress.schedule_steps or 0)
        return _NEARLY_RANDOM_SHARE * span if self.config.epsilon_start == 1 else 0

    @property
    def _warms_up_at_random(self) -> bool:
        return self.config.epsilon_start == 1 and self.config.epsilon_decay_steps == "auto"
