"""`normalize_observations="auto"` for default networks, in NumPy: for the replay and for actors.

Each element is clipped to the range that has been seen, and standardized. The statistics travel
as the weights of the stock layers that do the same in a saved model (`networks/normalizers.py`).
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import (
    ArraySpec,
    ObservationSpec,
    image_layout,
    split_leaves,
)
from keras_rl_parallel.replay.statistics import FeatureStatistics, Summary

_FIRST_SUMMARY = (-10.0, 10.0, 0.0, 1.0)  # Until there is data, it only clips.
_FEW_FEATURES = 64
_LEAST_WIDTH = 1e-30  # A narrower range counts as constant, or its inverse would overflow.


@dataclasses.dataclass(frozen=True)
class StandardizedLeaf:
    """One array of the observation. Its features are its elements, or an image's channels."""

    index: int
    spec: ArraySpec
    channel_axis: int | None  # Of a batch of images.

    @property
    def features(self) -> int:
        shape, axis = self.spec.shape, self.channel_axis
        return math.prod(shape) if axis is None else shape[axis - 1]

    @property
    def has_origin(self) -> bool:
        """Whether an origin is subtracted in float64, before the values are rounded to float32."""
        return self.channel_axis is None and self.spec.is_wide

    @property
    def size(self) -> int:
        return self.features * (8 if self.has_origin else 6)

    def weights_for(self, summary: Summary) -> Array:
        """The layers' weights: to the origin, from there to [0, 1], and then to deviations."""
        low, high, mean, deviation = summary
        moves, ones = high - low > _LEAST_WIDTH, np.ones_like(low)
        width = np.where(moves, high - low, np.inf)
        origin = low.astype(np.float32) * self.has_origin
        spread = np.divide(high - low, deviation, np.zeros_like(low), where=moves)
        rows = [origin, ones] if self.has_origin else []
        rows += [1 / width, low - origin, ones, spread, (mean - low) / width, ones]
        return np.concatenate(rows, dtype=np.float32)

    def summary_of(self, weights: Array) -> Summary:
        rows = weights.reshape(-1, self.features).astype(np.float64)
        gain, low, _, spread, share, _ = rows[-6:]
        low = low + rows[0] * self.has_origin
        width = _inverse(gain)
        return Summary(low, low + width, low + share * width, width * _inverse(spread))

    def bind(self, weights: Array) -> Callable[[Array], Array]:
        """A function from raw values, with any leading axes, to standardized float32."""
        low, high, mean, deviation = self.summary_of(weights)
        shape = self.spec.shape
        if self.channel_axis is not None:
            shape = (self.features, *[1] * (len(shape) - self.channel_axis))
        centre = mean.astype(np.float64 if self.has_origin else np.float32)
        gain = _inverse(deviation)
        gain, least, most = (
            row.astype(np.float32).reshape(shape)
            for row in (gain, (low - centre) * gain, (high - centre) * gain)
        )
        centre = centre.reshape(shape)

        def standardize(values: Array) -> Array:
            rows: Iterable[Array] = centre, gain, least, most
            if self.features < _FEW_FEATURES and values.ndim == len(self.spec.shape) + 2:
                # NumPy is slow to repeat a short row over a block of batches.
                rows = (np.broadcast_to(row, values.shape[1:]).copy() for row in rows)
            shift, factor, lowest, highest = rows
            result = ((values - shift) * factor).astype(np.float32, copy=False)
            return np.minimum(np.maximum(result, lowest, out=result), highest, out=result)

        return standardize

    def rows_of(self, values: Array) -> Array:
        if self.channel_axis is not None:
            values = np.moveaxis(values, self.channel_axis, -1)
        return values.reshape(-1, self.features)


@dataclasses.dataclass(frozen=True)
class Standardization:
    """Which leaves are standardized. Choices, booleans and images of bytes need no statistics."""

    leaves: tuple[StandardizedLeaf, ...]

    @classmethod
    def of(cls, spec: ObservationSpec) -> "Standardization":
        leaves = []
        for index, leaf in enumerate(spec.leaves):
            side, axes = image_layout(leaf)
            if not (leaf.counts or leaf.dtype == "bool" or (side and leaf.is_pixels)):
                channel_axis = (1 if axes[-1] == 0 else len(axes)) if side else None
                leaves += [StandardizedLeaf(index, leaf, channel_axis)] if leaf.nbytes else []
        return cls(tuple(leaves))

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    def first_weights(self) -> Array:
        return np.concatenate(
            [
                leaf.weights_for(Summary(*np.outer(_FIRST_SUMMARY, np.ones(leaf.features))))
                for leaf in self.leaves
            ]
        )

    def split(self, weights: Array) -> Iterator[tuple[StandardizedLeaf, Array]]:
        ends = np.cumsum([leaf.size for leaf in self.leaves])
        return zip(self.leaves, np.split(weights, ends), strict=False)

    def bind(self, weights: Array) -> Callable[[Sequence[Array]], list[Array]]:
        """A function from an observation's leaves to those that the networks take."""
        functions = [(leaf.index, leaf.bind(part)) for leaf, part in self.split(weights)]

        def standardize(leaves: Sequence[Array]) -> list[Array]:
            result = list(leaves)
            for index, function in functions:
                result[index] = function(result[index])
            return result

        return standardize


class ObservationStatistics:
    """The running statistics of the observations that all actors send."""

    def __init__(self, standardization: Standardization) -> None:
        self._standardization = standardization
        self._leaves = {
            leaf: FeatureStatistics(leaf.features, clips=True, dtype=leaf.spec.dtype)
            for leaf in standardization.leaves
        }
        self.size = standardization.size
        self._use(standardization.first_weights())

    def add(self, observations: Array) -> None:
        values = split_leaves(observations)
        for leaf, statistics in self._leaves.items():
            statistics.add(leaf.rows_of(values[leaf.index]))

    def statistics(self) -> Array:
        """As the model's weights hold them. `standardize` then goes by the same."""
        if any(statistics.is_stale for statistics in self._leaves.values()):
            parts = [leaf.weights_for(each.summary()) for leaf, each in self._leaves.items()]
            self._use(np.concatenate(parts))
        return self._weights

    def adopt(self, weights: Array, count: int) -> None:
        """Go on from a model's statistics, as if they came from `count` observations."""
        if not any(
            np.array_equal(weights, known)
            for known in (self._weights, self._standardization.first_weights())
        ):
            self._use(weights.copy())
            for leaf, part in self._standardization.split(weights):
                rows = count * math.prod(leaf.spec.shape) // leaf.features
                self._leaves[leaf].adopt(leaf.summary_of(part), rows)

    def get_state(self) -> Array:
        states = [statistics.get_state().ravel() for statistics in self._leaves.values()]
        return np.concatenate([self._weights, *states])

    def set_state(self, state: Array) -> None:
        weights, state = np.split(state, [self.size])
        self._use(weights.astype(np.float32))
        for statistics in self._leaves.values():
            like = statistics.get_state()
            own, state = np.split(state, [like.size])
            statistics.set_state(own.reshape(like.shape))

    def _use(self, weights: Array) -> None:
        self._weights, self.standardize = weights, self._standardization.bind(weights)


def _inverse(values: Array) -> Array:
    return np.divide(1, values, np.zeros_like(values), where=values != 0)
