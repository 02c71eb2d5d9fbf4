"""A random policy's episodes: those of the warm-up, and any that are played beside evaluations."""

import dataclasses
import statistics
from collections.abc import Sequence

from keras_rl_parallel.actors.messages import Episode

# With more of the warm-up in unfinished episodes, the finished ones would be the short ones.
_LEAST_SHARE_IN_EPISODES = 0.6


@dataclasses.dataclass
class Baseline:
    returns: list[float] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)
    random_steps: int = 0  # The run's first steps, as far as they were all random.
    is_played: bool = False  # Whether it includes an evaluation of the random policy.

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    @property
    def is_of_training_env(self) -> bool:
        """Whether training episodes may be compared with it."""
        return self.random_steps >= 0

    def add_training(self, first_step: int, steps: int, episodes: Sequence[Episode]) -> None:
        """Take in a chunk of random steps, if every step before it was random too."""
        if first_step == self.random_steps:
            self.random_steps += steps
            self.returns += [episode.episode_return for episode in episodes]
            self.lengths += [episode.length for episode in episodes]

    def suffices(self, episodes: int, cap: int) -> bool:
        """Whether it can stand beside evaluations of so many episodes, cut at `cap` steps."""
        return self.is_played or (self._is_fair(cap) and len(self.returns) >= episodes)

    def add_played(self, returns: list[float], lengths: list[int], cap: int) -> None:
        if not self._is_fair(cap):
            self.returns, self.lengths = [], []
        self.returns, self.lengths = self.returns + returns, self.lengths + lengths
        self.is_played = True

    def forget(self) -> None:
        """For when models are scored on other terms than these episodes had."""
        self.returns, self.lengths, self.random_steps, self.is_played = [], [], -1, False

    def _is_fair(self, cap: int) -> bool:
        is_whole = sum(self.lengths) >= _LEAST_SHARE_IN_EPISODES * self.random_steps
        return is_whole and max(self.lengths, default=0) <= cap
