"""keras-rl's memories."""

import collections
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.settings import whole
from keras_rl_parallel.compat._common.memory import TransitionMemory, seed_from_globals
from keras_rl_parallel.compat.rl import _windows
from keras_rl_parallel.compat.rl._windows import zeros_like as zeroed_observation

__all__ = [
    "EpisodeParameterMemory",
    "Experience",
    "Memory",
    "RingBuffer",
    "SequentialMemory",
    "sample_batch_indexes",
    "zeroed_observation",
]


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


def sample_batch_indexes(low: int, high: int, size: int) -> list[int]:
    """From `low` to below `high`, each at most once if there are enough."""
    if size > high - low:
        return np.random.randint(low, high, size).tolist()
    return (
        low + np.random.default_rng(seed_from_globals()).choice(high - low, size, False)
    ).tolist()


class RingBuffer(collections.deque[Any]):
    """The latest `maxlen` items, oldest first."""

    def __init__(self, maxlen: int) -> None:
        super().__init__(maxlen=maxlen)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.maxlen,), None, iter(self)

    def length(self) -> int:
        return len(self)


class Memory:
    """A base for a memory of your own. It keeps the window of the latest observations."""

    def __init__(self, window_length: int, ignore_episode_boundaries: bool = False) -> None:
        self.window_length = whole(1).check("window_length", window_length)
        self.ignore_episode_boundaries = ignore_episode_boundaries
        self._recent: collections.deque[Any] = collections.deque(maxlen=self.window_length - 1)
        self._follows_terminal = False

    def append(
        self, observation: Any, action: Any, reward: float, terminal: bool, training: bool = True
    ) -> None:
        self._recent.append(observation)
        if self._follows_terminal:
            self._end_episode()
        else:
            self._follows_terminal = terminal

    def get_recent_state(self, current_observation: Any) -> list[Any]:
        """The window that ends in this observation, with zeros before the episode's start."""
        missing = self.window_length - 1 - len(self._recent)
        blanks = [zeroed_observation(current_observation) for _ in range(missing)]
        return [*blanks, *self._recent, current_observation]

    def sample(self, batch_size: int, batch_idxs: Sequence[int] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `sample(batch_size)`.")

    def get_config(self) -> dict[str, Any]:
        names = ("limit", "window_length", "ignore_episode_boundaries")
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def _end_episode(self) -> None:
        self._follows_terminal = False
        if not self.ignore_episode_boundaries:
            self._recent.clear()


class SequentialMemory(Memory):
    """Takes a step's observation, action and reward. The next entry completes its transition.

    After a terminal entry comes one more, which holds only the episode's last observation.
    """

    def __init__(
        self, limit: int, *, window_length: int, ignore_episode_boundaries: bool = False
    ) -> None:
        super().__init__(window_length, ignore_episode_boundaries)
        self.limit = whole(1).check("limit", limit)
        self._steps = TransitionMemory(self.limit)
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

    def sample(self, batch_size: int, batch_idxs: Sequence[int] | None = None) -> list[Experience]:
        """`batch_idxs` count transitions from the oldest."""
        if not self._steps:
            raise ValueError("There is nothing to sample yet. A transition takes two entries.")
        if batch_idxs is None:
            batch_idxs = sample_batch_indexes(0, len(self._steps), batch_size)
        steps = self._steps.at_places(batch_idxs)
        return [
            Experience(_windows.unstacked(state), action, reward, _windows.unstacked(after), done)
            for state, action, reward, after, done in steps
        ]

    def _end_episode(self) -> None:
        super()._end_episode()
        self._open = None


class EpisodeParameterMemory(Memory):
    """For `CEMAgent`: the weights and the returns of the latest `limit` episodes."""

    def __init__(
        self, limit: int, *, window_length: int, ignore_episode_boundaries: bool = False
    ) -> None:
        super().__init__(window_length, ignore_episode_boundaries)
        self.limit = whole(1).check("limit", limit)
        self.params, self.total_rewards = RingBuffer(self.limit), RingBuffer(self.limit)
        self.intermediate_rewards: list[float] = []

    @property
    def nb_entries(self) -> int:
        return len(self.total_rewards)

    def append(
        self, observation: Any, action: Any, reward: float, terminal: bool, training: bool = True
    ) -> None:
        self.intermediate_rewards += [reward] * bool(training)
        super().append(observation, action, reward, terminal, training)

    def finalize_episode(self, params: Any) -> None:
        self.params.append(params)
        self.total_rewards.append(sum(self.intermediate_rewards))
        self.intermediate_rewards = []

    def sample(
        self, batch_size: int, batch_idxs: Sequence[int] | None = None
    ) -> tuple[list[Any], list[float]]:
        """The weights of so many episodes, and their returns."""
        if batch_idxs is None:
            batch_idxs = sample_batch_indexes(0, self.nb_entries, batch_size)
        return [self.params[n] for n in batch_idxs], [self.total_rewards[n] for n in batch_idxs]

    def _end_episode(self) -> None:
        super()._end_episode()
        self.intermediate_rewards = []
