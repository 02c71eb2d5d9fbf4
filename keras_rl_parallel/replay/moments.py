"""Running means and variances of the observations that all actors send."""

import math

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import ArraySpec, ObservationSpec, split_leaves


def is_normalized(leaf: ArraySpec) -> bool:
    """Choices, flags and pixels have a known range already."""
    return not (leaf.counts or leaf.is_pixels or leaf.dtype in ("bool", "int8"))


class Moments:
    def __init__(self, spec: ObservationSpec) -> None:
        leaves = enumerate(spec.leaves)
        self._sizes = {i: math.prod(leaf.shape) for i, leaf in leaves if is_normalized(leaf)}
        self._count = 0.0
        self._mean = np.zeros(self.size // 2)
        self._variance = np.ones(self.size // 2)

    @property
    def size(self) -> int:
        return 2 * sum(self._sizes.values())

    def add(self, observations: Array) -> None:
        """Merge a batch in (Chan et al., 1979), which stays exact far from zero."""
        leaves, count = split_leaves(observations), len(observations)
        batch = np.hstack([leaves[i].reshape(count, -1) for i in self._sizes], dtype=np.float64)
        self._count += count
        share, shift = count / self._count, batch.mean(axis=0) - self._mean
        within = (1 - share) * self._variance + share * batch.var(axis=0)
        self._variance = within + share * (1 - share) * shift**2
        self._mean += share * shift

    def statistics(self) -> Array:
        """Each leaf's means and then its variances, as the model's weights hold them."""
        return self.get_state()[1:][self._weight_order()].astype(np.float32)

    def adopt(self, statistics: Array, count: int) -> None:
        """Go on from a model's statistics, as if they came from `count` observations."""
        if (statistics != self.statistics()).any():
            self.set_state(np.hstack([count, statistics[np.argsort(self._weight_order())]]))

    def get_state(self) -> Array:
        return np.hstack([self._count, self._mean, self._variance])

    def set_state(self, state: Array) -> None:
        self._count = float(state[0])
        self._mean, self._variance = np.split(state[1:].astype(np.float64), 2)

    def _weight_order(self) -> Array:
        places = np.arange(self.size).reshape(2, -1)
        parts = np.split(places, np.cumsum(list(self._sizes.values()))[:-1], axis=1)
        return np.concatenate([part.ravel() for part in parts])
