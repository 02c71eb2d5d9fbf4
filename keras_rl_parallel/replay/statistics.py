"""Running statistics of the observations that all actors send."""

import math
from typing import NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import ArraySpec, ObservationSpec, split_leaves

_SAMPLE_VALUES, _SAMPLE_ROWS = 1 << 18, (256, 2048)
_GROWTH_BETWEEN_SUMMARIES = 1.02
# No value is further than this from the mean, so a feature that seldom moves cannot explode.
_MOST_DEVIATIONS = 10
# An extreme is a glitch if it lies this many widths of the usual values beyond them.
_GLITCH_WIDTHS = 10
_LEAST_USUAL_VALUES = 20
_ROUNDINGS = 4  # A feature that moves by no more steps of its dtype is constant.


class Summary(NamedTuple):
    """Each is [features]. A feature that has never moved has a deviation of 0."""

    low: Array
    high: Array
    mean: Array
    deviation: Array


class FeatureStatistics:
    """The range, mean and deviation of each feature, from its extremes and an even sample.

    With `clips`, a summary's range leaves out glitches and codes such as -9999 for "no reading",
    and its moments are those of the values clipped to that range.
    """

    def __init__(self, features: int, *, clips: bool, dtype: str = "float32") -> None:
        rows = int(np.clip(_SAMPLE_VALUES // features, *_SAMPLE_ROWS))
        self._clips = clips
        self._rounding = _ROUNDINGS * np.finfo(dtype).eps if "float" in dtype else 0
        self._sample = np.zeros((rows, features))
        self._extremes = np.full((2, features), [[np.inf], [-np.inf]])
        self._summary = np.zeros((len(Summary._fields), features))
        self._count = self._next_summary_at = 0

    @property
    def is_stale(self) -> bool:
        """Whether the next summary may differ from the last."""
        return self._count > self._next_summary_at

    def add(self, rows: Array) -> None:
        """rows: [count, features]."""
        low, high = rows.min(axis=0), rows.max(axis=0)
        if (low < self._extremes[0]).any() or (high > self._extremes[1]).any():
            self._extremes = np.array(
                [np.minimum(low, self._extremes[0]), np.maximum(high, self._extremes[1])]
            )
            self._next_summary_at = 0
        # Reservoir sampling. Its generator follows the count, and so needs no state of its own.
        numbers, size = np.arange(self._count, self._count + len(rows)), len(self._sample)
        draws = np.random.default_rng(self._count).integers(numbers + 1)
        places = np.where(numbers < size, numbers, draws)
        kept = places < size
        self._sample[places[kept]] = rows[kept]
        self._count += len(rows)

    def summary(self) -> Summary:
        if self.is_stale:
            self._next_summary_at = int(self._count * _GROWTH_BETWEEN_SUMMARIES)
            sample = self._sample[: self._count]
            low, high = _without_glitches(sample, self._extremes) if self._clips else self._extremes
            high = np.where(high - low > self._rounding * np.abs(low), high, low)
            above_low = np.clip(sample, low, high) - low
            mean = low + above_low.mean(axis=0)
            least = np.maximum(high - mean, mean - low) / _MOST_DEVIATIONS
            self._summary = np.array([low, high, mean, np.maximum(above_low.std(axis=0), least)])
        return Summary(*self._summary)

    def adopt(self, summary: Summary, count: int) -> None:
        """Go on from a summary, as if it came from `count` rows."""
        self._summary, self._extremes = np.array(summary), np.array(summary[:2])
        self._count = self._next_summary_at = max(count, len(self._sample))
        # Rows at both ends and at the mean, in the shares that give its mean and deviation.
        low, high, mean, deviation = summary
        distances = np.array([mean - low, high - mean])
        products = distances * (high - low)
        shares = np.divide(deviation**2, products, np.zeros_like(products), where=products > 0)
        shares /= np.maximum(1, shares.sum(axis=0))
        places = (np.arange(len(self._sample))[:, None] + 0.5) / len(self._sample)
        self._sample = np.select([places < shares[0], 1 - places < shares[1]], [low, high], mean)

    def get_state(self) -> Array:
        counts = np.broadcast_to([[self._count], [self._next_summary_at]], self._extremes.shape)
        return np.vstack([counts, self._extremes, self._summary, self._sample])

    def set_state(self, state: Array) -> None:
        counts, self._extremes, self._summary, self._sample = np.split(state.copy(), [2, 4, 8])
        self._count, self._next_summary_at = map(int, counts[:, 0])


def _without_glitches(sample: Array, extremes: Array) -> tuple[Array, Array]:
    """The extremes, each brought near to the usual values if it is far from them.

    The usual values are the middle 98% of those that are not an extreme themselves.
    """
    low, high = extremes
    ordered, columns = np.sort(sample, axis=0), np.arange(sample.shape[1])
    first, end = (sample <= low).sum(axis=0), (sample < high).sum(axis=0)
    count = np.maximum(end - first, 0)
    places = np.clip([first + count // 100, end - 1 - count // 100], 0, len(sample) - 1)
    lower, upper = ordered[places, columns]
    width = np.where(count >= _LEAST_USUAL_VALUES, upper - lower, 0)
    reach = np.where(width > 0, _GLITCH_WIDTHS * width, np.inf)
    return (
        np.where(lower - low > reach, lower - width, low),
        np.where(high - upper > reach, upper + width, high),
    )


def is_normalized(leaf: ArraySpec) -> bool:
    """Choices, flags and pixels have a known range already."""
    return not (leaf.counts or leaf.is_pixels or leaf.dtype in ("bool", "int8"))


class Moments:
    """The mean and the variance of each element, for `normalize_observations=True`."""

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
