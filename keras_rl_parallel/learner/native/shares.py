"""How much of each kernel goes to each thread, so that unequal cores finish together."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.learner.native.kernels import Split

_WEIGHT_OF_LAST_RUN = 0.5
_MOST_UNEQUAL = 2.0  # A part gets at most so many times an equal share, and at least the inverse.


class Shares:
    """The parts' shares of the work, which follow how fast each was done."""

    def __init__(self, splits: Sequence[Split], parts: int) -> None:
        self._lengths, self._granules = np.array(splits, np.int64).reshape(-1, 2).T[:, :, None]
        self._shares = np.full(parts, 1 / parts)

    def bounds(self) -> Array:
        """For each kernel: where each part starts, and where the last one stops."""
        fractions = np.concatenate([[0], np.cumsum(self._shares)])
        granules = (self._lengths / self._granules * fractions + 0.5).astype(np.int64)
        cuts = np.minimum(granules * self._granules, self._lengths)
        cuts[:, -1:] = self._lengths
        return cuts

    def record(self, times: Array) -> None:
        """Take in the time that each part took in a run, in any unit. Zeros tell nothing."""
        if len(times) > 1 and times.min() > 0:
            speeds = self._shares / times
            wanted = np.clip(speeds / speeds.mean(), 1 / _MOST_UNEQUAL, _MOST_UNEQUAL)
            self._shares += _WEIGHT_OF_LAST_RUN * (wanted / wanted.sum() - self._shares)
