"""Finds many items at once by cumulative priority."""

import numpy as np

from keras_rl_parallel.common.arrays import Array

_TOP_WIDTH = 8192


class SumTree:
    """A binary sum tree whose top is one flat level.

    One cumulative sum over a few thousand nodes is cheaper than thirteen more levels of NumPy
    calls, both to search and to keep up to date.
    """

    def __init__(self, capacity: int, top_width: int = _TOP_WIDTH) -> None:
        depth = ((capacity - 1) // top_width).bit_length()
        top = -(-capacity // 2**depth)
        self._levels = [np.zeros(top << level) for level in range(depth + 1)]

    @property
    def priorities(self) -> Array:
        return self._levels[-1]

    def set(self, items: Array, priorities: Array | float) -> None:
        self.priorities[items] = priorities
        # Parents are summed afresh, so repeated items do no harm and rounding never builds up.
        for children, parents in zip(self._levels[:0:-1], self._levels[-2::-1], strict=True):
            left = items & ~1
            items = items >> 1
            parents[items] = children.take(left) + children.take(left + 1)

    def find(self, fractions: Array) -> Array:
        """The item at each fraction of the total priority; never one with priority 0."""
        top = self._levels[0]
        sums = np.cumsum(top)
        remaining = np.minimum(fractions * sums[-1], np.nextafter(sums[-1], 0))
        nodes = np.searchsorted(sums, remaining, side="right")
        remaining = np.maximum(remaining - (sums.take(nodes) - top.take(nodes)), 0)
        for level in self._levels[1:]:
            nodes <<= 1
            left = level.take(nodes)
            go_right = (remaining >= left) & (level.take(nodes + 1) > 0)
            remaining -= left * go_right
            nodes += go_right
        return nodes
