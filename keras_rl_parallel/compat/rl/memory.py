"""keras-rl's memory, over our replay."""

import collections
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.settings import whole
from keras_rl_parallel.compat._common.memory import TransitionMemory
from keras_rl_parallel.compat.rl import _windows
from keras_rl_parallel.compat.rl._left_out import left_out

__all__ = ["Experience", "SequentialMemory"]


class Experience(NamedTuple):
    """Each state is a list of `window_length` observations, oldest first."""

    state0: list[Any]
    action: Any
    reward: float
    state1: list[Any]
    terminal1: bool


class _Entry(NamedTuple):
    state: Any
    action: Any
    reward: float
    terminal: bool
    was_cut: bool
    info: Any


class SequentialMemory:
    """Takes a step's observation, action and reward. The next entry completes its transition.

    After a terminal entry comes one more, which holds only the episode's last observation.
    """

    def __init__(
        self, limit: int, *, window_length: int, ignore_episode_boundaries: bool = False
    ) -> None:
        self.limit = whole(1).check("limit", limit)
        self.window_length = whole(1).check("window_length", window_length)
        self.ignore_episode_boundaries = ignore_episode_boundaries
        self._steps = TransitionMemory(self.limit)
        self._recent: collections.deque[Any] = collections.deque(maxlen=self.window_length - 1)
        self._open: _Entry | None = None
        self._entries = 0
        self._holds_integers = False
        # What the agent knows of the coming entry beside `append`'s arguments.
        self._was_cut, self._info = False, None

    @property
    def nb_entries(self) -> int:
        return min(self.limit, max(self._entries, len(self._steps)))

    def append(
        self, observation: Any, action: Any, reward: float, terminal: bool, training: bool = True
    ) -> None:
        """With `training` off, the observation only joins the window."""
        observation = copy.deepcopy(observation)
        window, earlier = self.get_recent_state(observation), self._open
        state = _windows.stacked(window)
        if not self._steps:
            self._holds_integers = _windows.is_integer(state)
        if earlier and earlier.state is not None:
            step = earlier.state, earlier.action, earlier.reward, state, earlier.terminal
            self._steps.add(*step, was_cut=earlier.was_cut, info=earlier.info)
        self._entries += bool(training)
        self._recent.append(observation)
        if earlier and earlier.terminal:
            self._end_episode()
        else:
            kept = state if training else None
            self._open = _Entry(kept, action, reward, terminal, self._was_cut, self._info)
        self._was_cut = False

    def get_recent_state(self, current_observation: Any) -> list[Any]:
        """The window that ends in this observation, with zeros before the episode's start."""
        missing = self.window_length - 1 - len(self._recent)
        blanks = [_windows.zeros_like(current_observation) for _ in range(missing)]
        return [*blanks, *self._recent, current_observation]

    def sample(self, batch_size: int, batch_idxs: Sequence[int] | None = None) -> list[Experience]:
        """`batch_idxs` count transitions from the oldest."""
        if not self._steps:
            raise ValueError("There is nothing to sample yet. A transition takes two entries.")
        if batch_idxs is None:
            repeats = batch_size > len(self._steps)
            batch_idxs = np.random.choice(len(self._steps), batch_size, repeats).tolist()
        steps = [self._steps[int(index)] for index in batch_idxs]
        return [
            Experience(_windows.unstacked(state), action, reward, _windows.unstacked(after), done)
            for state, action, reward, after, done in steps
        ]

    def get_config(self) -> dict[str, Any]:
        names = ("limit", "window_length", "ignore_episode_boundaries")
        return {name: getattr(self, name) for name in names}

    def _end_episode(self) -> None:
        self._open = None
        if not self.ignore_episode_boundaries:
            self._recent.clear()


__getattr__ = left_out(__name__, "EpisodeParameterMemory")
