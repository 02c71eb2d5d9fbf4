"""keras-rl's `NAFAgent`: normalized advantage functions (Gu et al., 2016)."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.settings import one_of
from keras_rl_parallel.compat.rl import util
from keras_rl_parallel.compat.rl._continuous_agent import ContinuousAgent
from keras_rl_parallel.compat.rl._memory_agent import AbstractDQNAgent
from keras_rl_parallel.compat.rl._regression import Regression, check_outputs
from keras_rl_parallel.compat.rl._weight_files import WeightFiles
from keras_rl_parallel.compat.rl.random import RandomProcess
from keras_rl_parallel.handwritten.acceleration import accelerate


def advantage(entries: Any, best: Any, action: Any, mode: str) -> Any:
    """Half the squared distance from the best action, negated. Returns [B, 1].

    With "full", `entries` are the lower triangle of the metric's Cholesky factor, row by row and
    with logarithms on the diagonal. With "diag", they are the metric's own diagonal.
    """
    ops, offset = keras.ops, action - best
    if mode == "diag":
        return -0.5 * ops.sum(entries * ops.square(offset), axis=1, keepdims=True)
    rows, columns = np.tril_indices(size := best.shape[1])
    on_diagonal, identity = (rows == columns).astype("float32"), np.eye(size, dtype="float32")
    factor = entries * (1 - on_diagonal) + ops.exp(entries * on_diagonal) * on_diagonal
    projected = ops.matmul(factor * ops.matmul(offset, identity[:, rows]), identity[columns])
    return -0.5 * ops.sum(ops.square(projected), axis=1, keepdims=True)


class NAFAgent(WeightFiles, ContinuousAgent, AbstractDQNAgent):
    """Q-learning for continuous actions. Its other arguments are `AbstractDQNAgent`'s.

    Args:
        V_model: From a window of observations to its value.
        L_model: From `[action, window]` to the entries of the advantage's metric.
        mu_model: From a window to the best action, which is never clipped or scaled.
        covariance_mode: "full" or "diag".
    """

    def __init__(
        self,
        V_model: keras.Model,
        L_model: keras.Model,
        mu_model: keras.Model,
        random_process: RandomProcess | None = None,
        covariance_mode: str = "full",
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        super().__init__(*arguments, **keywords)
        self.covariance_mode = one_of("full", "diag").check("covariance_mode", covariance_mode)
        size = self.nb_actions
        entries = size if covariance_mode == "diag" else size * (size + 1) // 2
        check_outputs(V_model, "V_model", 1, "a value")
        check_outputs(L_model, "L_model", entries, f'for covariance_mode="{covariance_mode}"')
        check_outputs(mu_model, "mu_model", size, "an action")
        self.V_model, self.L_model, self.mu_model = V_model, L_model, accelerate(mu_model)
        self.random_process = random_process

    @property
    def metrics_names(self) -> list[str]:
        return [*self._regression.names, *self._processor.metrics_names]

    @functools.cached_property
    def combined_model(self) -> keras.Model:
        """From the action and then the window's arrays to the Q-value."""
        action = keras.Input((self.nb_actions,))
        state = [keras.Input(each.shape[1:]) for each in self.V_model.inputs]
        alone = state if state[1:] else state[0]
        parts = self.L_model([action, *state]), self.mu_model(alone), action
        return keras.Model(
            [action, *state], self.V_model(alone) + advantage(*parts, self.covariance_mode)
        )

    def compile(self, optimizer: Any, metrics: Sequence[Any] = ()) -> None:
        def compare(states: Any, actions: Any, rewards: Any, after: Any, discounts: Any) -> Any:
            targets = rewards[:, None] + discounts[:, None] * self.target_V_model(after)
            return targets, self.combined_model([actions, *tf.nest.flatten(states)], training=True)

        def follow() -> None:
            if (tau := self.target_model_update) < 1:
                for variable, value in util.get_soft_target_model_updates(
                    self.target_V_model, self.V_model, tau
                ):
                    variable.assign(value())

        self.target_V_model = accelerate(util.clone_model(self.V_model))
        self._regression = Regression(
            self.combined_model, compare, optimizer, metrics, self.delta_clip, follow
        )
        self.optimizer, self.compiled = self._regression.optimizer, True

    def backward(self, reward: float, terminal: bool) -> list[float]:
        is_kept = self.training and self.step % self.memory_interval == 0
        self.memory.append(self.recent_observation, self.recent_action, reward, terminal, is_kept)
        values, cadence = [math.nan] * len(self.metrics_names), self.target_model_update
        is_due = self.step > self.nb_steps_warmup and self.step % self.train_interval == 0
        if self.training and is_due:
            states, actions, rewards, after, ended = zip(
                *self.memory.sample(self.batch_size), strict=True
            )
            states, after = map(self.process_state_batch, (states, after))
            discounts = self.gamma * np.logical_not(ended)
            values = self._regression(
                states, np.array(actions), np.array(rewards), after, discounts
            )
            values += self._processor.metrics
        if self.training and cadence >= 1 and self.step % cadence == 0:
            self.update_target_model_hard()
        return values

    def update_target_model_hard(self) -> None:
        self.target_V_model.set_weights(self.V_model.get_weights())

    def _outputs(self, states: Any) -> Array:
        return self.mu_model.predict_on_batch(self.process_state_batch(states))

    @property
    def _saved_models(self) -> list[keras.Model]:
        return [self.combined_model]

    def _copy_to_targets(self) -> None:
        if self.compiled:
            self.update_target_model_hard()
