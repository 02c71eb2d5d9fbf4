"""keras-rl's `SARSAAgent`."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.settings import FRACTION, whole
from keras_rl_parallel.compat.rl import _windows
from keras_rl_parallel.compat.rl._regression import Regression, check_outputs, checked_delta_clip
from keras_rl_parallel.compat.rl._weight_files import WeightFiles
from keras_rl_parallel.compat.rl.core import Agent, Processor
from keras_rl_parallel.compat.rl.policy import EpsGreedyQPolicy, GreedyQPolicy, Policy
from keras_rl_parallel.handwritten.acceleration import accelerate

__all__ = ["SARSAAgent", "SarsaAgent"]


class SARSAAgent(WeightFiles, Agent):
    """Learns from each step once, by the value of the action that it takes next.

    `model` takes `[batch, 1, *observation]`.
    """

    def __init__(
        self,
        model: keras.Model,
        nb_actions: int,
        policy: Policy | None = None,
        test_policy: Policy | None = None,
        gamma: float = 0.99,
        nb_steps_warmup: int = 10,
        train_interval: int = 1,
        delta_clip: float = math.inf,
        processor: Processor | None = None,
    ) -> None:
        super().__init__(processor)
        self.nb_actions = whole(1).check("nb_actions", nb_actions)
        check_outputs(model, "the model", self.nb_actions, "a Q-value for each action")
        self.model = accelerate(model)
        self.policy, self.test_policy = policy or EpsGreedyQPolicy(), test_policy or GreedyQPolicy()
        self.gamma = FRACTION.check("gamma", gamma)
        self.nb_steps_warmup, self.delta_clip = nb_steps_warmup, checked_delta_clip(delta_clip)
        self.train_interval = whole(1).check("train_interval", train_interval)
        self._was_cut = False
        self.reset_states()

    @property
    def metrics_names(self) -> list[str]:
        return [*self._regression.names, *self.policy.metrics_names, *self._processor.metrics_names]

    def compile(self, optimizer: Any, metrics: Sequence[Any] = ()) -> None:
        def compare(states: Any, actions: Any, targets: Any) -> tuple[Any, Any]:
            q = self.model(states, training=True)
            is_taken = tf.one_hot(actions, self.nb_actions, True, False)
            return tf.where(is_taken, targets[:, None], q), q

        self._regression = Regression(self.model, compare, optimizer, metrics, self.delta_clip)
        self.optimizer, self.compiled = self._regression.optimizer, True

    def reset_states(self) -> None:
        self._latest: Any = None  # The last `forward`'s observation, action and Q-value.
        self._waiting: Any = None  # A step whose target needs the next action.

    def forward(self, observation: Any) -> Any:
        q_values = self.compute_q_values([observation])
        policy = self.policy if self.training else self.test_policy
        policy._set_agent(self)
        action = policy.select_action(q_values=q_values)
        self._latest = copy.deepcopy(observation), action, q_values[action]
        return action

    def backward(self, reward: float, terminal: bool) -> list[float]:
        """Learn from the step before the last, now that the action after it is known."""
        *taken, next_value = self._latest
        discount = 0.0 if terminal and not self._was_cut else self.gamma
        earlier, self._waiting = self._waiting, (*taken, reward, discount)
        self._was_cut = False
        is_due = self.step > self.nb_steps_warmup and self.step % self.train_interval == 0
        if not (self.training and earlier and is_due):
            return [math.nan] * len(self.metrics_names)
        observation, action, reward, discount = earlier
        states, target = self.process_state_batch([[observation]]), reward + discount * next_value
        values = self._regression(states, np.array([action], int), np.array([target], float))
        return [*values, *self.policy.metrics, *self._processor.metrics]

    def process_state_batch(self, batch: Any) -> Any:
        return self._processor.process_state_batch(_windows.as_batch(batch))

    def compute_q_values(self, state: Sequence[Any]) -> Array:
        return self.compute_batch_q_values([state])[0]

    def compute_batch_q_values(self, state_batch: Any) -> Array:
        return self.model.predict_on_batch(self.process_state_batch(state_batch))

    def get_config(self) -> dict[str, Any]:
        names = ("nb_actions", "gamma", "nb_steps_warmup", "train_interval", "delta_clip")
        return {name: getattr(self, name) for name in names}

    @property
    def _saved_models(self) -> list[keras.Model]:
        return [self.model]

    def _note_step(self, *, was_cut: bool, info: Any) -> None:
        self._was_cut = was_cut


SarsaAgent = SARSAAgent
