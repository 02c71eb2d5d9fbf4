"""How keras-rl's agents for continuous actions act and explore."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.compat.rl._memory_agent import MemoryAgent
from keras_rl_parallel.compat.rl.random import RandomProcess


class ContinuousAgent(MemoryAgent, metaclass=abc.ABCMeta):
    random_process: RandomProcess | None

    def forward(self, observation: Any) -> Array:
        self.recent_action = self.select_action(self.memory.get_recent_state(observation))
        self.recent_observation = observation
        return self.recent_action.copy()  # An env may clip it in place.

    def select_action(self, state: Sequence[Any]) -> Array:
        """`state` is a window of observations. Noise is added while training."""
        action = self._outputs([state])[0]
        if self.training and self.random_process is not None:
            action = action + np.asarray(self.random_process.sample(), action.dtype)
        return action

    def reset_states(self) -> None:
        super().reset_states()
        if self.random_process is not None:
            self.random_process.reset_states()

    @abc.abstractmethod
    def _outputs(self, states: Any) -> Array:
        """The actions for a batch of windows, without noise."""
