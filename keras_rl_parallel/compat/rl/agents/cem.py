"""keras-rl's `CEMAgent`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policies import LEAST_PROBABILITY
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.settings import FRACTION, whole
from keras_rl_parallel.compat.rl import _windows
from keras_rl_parallel.compat.rl._regression import check_outputs
from keras_rl_parallel.compat.rl._weight_files import WeightFiles
from keras_rl_parallel.compat.rl.core import Agent, Processor
from keras_rl_parallel.compat.rl.memory import EpisodeParameterMemory
from keras_rl_parallel.handwritten.acceleration import accelerate
from keras_rl_parallel.networks.weights import read_weights, write_weights

__all__ = ["CEMAgent"]

_ROUNDING = 1e-5


class CEMAgent(WeightFiles, Agent):
    """The cross-entropy method. Each episode is played with weights drawn from a Gaussian, which
    is refitted to those of the best episodes. `fit` leaves the best weights seen in the model.

    Attributes:
        theta: The Gaussian's means, and then its deviations.
        best_seen: The highest return so far, and its weights.
    """

    def __init__(
        self,
        model: keras.Model,
        nb_actions: int,
        memory: EpisodeParameterMemory,
        batch_size: int = 50,
        nb_steps_warmup: int = 1000,
        train_interval: int = 50,
        elite_frac: float = 0.05,
        memory_interval: int = 1,
        theta_init: Array | None = None,
        noise_decay_const: float = 0.0,
        noise_ampl: float = 0.0,
        processor: Processor | None = None,
    ) -> None:
        super().__init__(processor)
        if not isinstance(memory, EpisodeParameterMemory):
            raise TypeError(
                f"Expected `memory` to be an `EpisodeParameterMemory`. Received: {memory!r}"
            )
        self.nb_actions = whole(1).check("nb_actions", nb_actions)
        check_outputs(model, "the model", self.nb_actions, "a score for each action")
        self.model, self.memory = accelerate(model), memory
        self.batch_size = whole(1).check("batch_size", batch_size)
        self.train_interval = whole(1).check("train_interval", train_interval)
        self.memory_interval = whole(1).check("memory_interval", memory_interval)
        self.elite_frac = FRACTION.check("elite_frac", elite_frac)
        self.num_best = max(1, int(self.batch_size * self.elite_frac))
        self.nb_steps_warmup = nb_steps_warmup
        self.noise_decay_const, self.noise_ampl = noise_decay_const, noise_ampl
        self.num_weights, self.episode = model.count_params(), 0
        self.best_seen: tuple[float, Array] = -math.inf, np.zeros(self.num_weights)
        self.update_theta(theta_init)
        self.reset_states()

    @property
    def metrics_names(self) -> list[str]:
        return ["mean_best_reward", *self._processor.metrics_names]

    def compile(self) -> None:
        self.compiled = True

    def reset_states(self) -> None:
        self.recent_observation: Any = None
        self.recent_action: int | None = None
        self.memory._end_episode()

    def update_theta(self, theta: Array | None) -> None:
        """None stands for means of 0 and deviations of 1."""
        theta = np.repeat([0.0, 1.0], self.num_weights) if theta is None else np.asarray(theta)
        if theta.shape != (2 * self.num_weights,) or (theta[self.num_weights :] < 0).any():
            raise ValueError(
                f"Expected `theta` to be {self.num_weights} means and then as many deviations, "
                f"none of those negative. Received an array of shape {theta.shape}."
            )
        self.theta = theta

    def choose_weights(self) -> None:
        means, deviations = self.theta.reshape(2, -1)
        write_weights(self.model.weights, means + deviations * np.random.randn(len(means)))

    def select_action(self, state: Sequence[Any], stochastic: bool = False) -> int:
        """While training, it samples by the model's outputs: probabilities, or else logits."""
        batch = self._processor.process_state_batch(_windows.as_batch([state]))
        scores = self.model.predict_on_batch(batch)[0]
        if not (stochastic or self.training):
            return int(scores.argmax())
        if scores.min() >= 0 and abs(scores.sum() - 1) < _ROUNDING:
            scores = np.log(scores + LEAST_PROBABILITY)
        return int((scores + np.random.gumbel(size=len(scores))).argmax())

    def forward(self, observation: Any) -> int:
        action = self.select_action(self.memory.get_recent_state(observation))
        self.recent_observation, self.recent_action = observation, action
        return action

    def backward(self, reward: float, terminal: bool) -> list[float]:
        is_kept = self.training and self.step % self.memory_interval == 0
        self.memory.append(self.recent_observation, self.recent_action, reward, terminal, is_kept)
        values = [math.nan] * len(self.metrics_names)
        if self.training and terminal:
            self.memory.finalize_episode(read_weights(self.model.weights))
            if self.step > self.nb_steps_warmup and self.episode % self.train_interval == 0:
                values = [self._refit(), *self._processor.metrics]
            self.choose_weights()
            self.episode += 1
        return values

    def _refit(self) -> float:
        """Returns the mean return of the best episodes."""
        weights, returns = map(np.array, self.memory.sample(self.batch_size))
        best = np.argsort(returns)[-self.num_best :]
        if returns[best[-1]] >= self.best_seen[0]:
            self.best_seen = returns[best[-1]], weights[best[-1]]
        floor = max(0.0, self.noise_ampl - self.step * self.noise_decay_const)
        self.update_theta(np.hstack([weights[best].mean(0), weights[best].std(0) + floor]))
        return float(returns[best].mean())

    @property
    def _saved_models(self) -> list[keras.Model]:
        return [self.model]

    def _on_train_end(self) -> None:
        if self.best_seen[0] > -math.inf:
            write_weights(self.model.weights, self.best_seen[1])
