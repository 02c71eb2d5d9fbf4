"""Uniform and prioritized sampling from one `Storage`."""

import dataclasses
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.replay.chunk import Chunk
from keras_rl_parallel.replay.scaling import Scaling, Units
from keras_rl_parallel.replay.storage import Storage, Transitions
from keras_rl_parallel.replay.sum_tree import SumTree

_PRIORITY_FLOOR = 1e-6
_SHARE_OF_MEAN_ERROR = 0.1
# An action that is worse than the best by less than this, in mean TD errors, may be as good.
_TOLERATED_GAP = 0.5


@dataclasses.dataclass(frozen=True)
class Sample:
    """A block of batches. Every array starts with [batches, batch_size]."""

    transitions: Transitions
    weights: Array
    rows: Array
    written: int  # The storage's count when this was drawn.
    noise: Array | None = None  # Standard normal, for algorithms that draw actions.
    statistics: Array | None = None  # For normalizing the observations.
    units: Units | None = None  # Those of the rewards, and of the networks that learn from them.


class UniformReplay:
    """With `cuts_returns`, an n-step return stops before an action that the policy would not take.

    That is Watkins's rule, and keeps exploration and old mistakes out of the values. An action is
    judged anew whenever its own step is sampled, which costs the learner no further pass.
    """

    def __init__(
        self,
        storage: Storage,
        rng: np.random.Generator,
        scaling: Scaling | None = None,
        *,
        cuts_returns: bool = False,
    ) -> None:
        self.storage = storage
        self.scaling = scaling or Scaling()
        self._rng = rng
        self._is_off_policy = np.zeros(storage.capacity, bool) if cuts_returns else None

    def add(self, chunk: Chunk) -> None:
        rows, bare_rows = self.storage.add(chunk)
        self._note_rows(rows, bare_rows)
        if self._is_off_policy is not None:
            self._is_off_policy[rows] = False
        self.scaling.add(chunk)

    def sample(self, batches: int, batch_size: int, noise_size: int = 0) -> Sample:
        """Noise is drawn here, so that it is in checkpoints and the same for any replicas."""
        rows, weights = self._draw(batches, batch_size)
        steps, statistics, units = self.scaling.apply(
            self.storage.gather(rows, self._is_off_policy)
        )
        noise = self._rng.standard_normal((*rows.shape, noise_size), np.float32)
        return Sample(steps, weights, rows, self.storage.written, noise, statistics, units)

    def record_errors(self, sample: Sample, errors: Array) -> None:
        """Take note of the sample's TD errors, which uniform sampling has no use for."""

    def record_gaps(self, sample: Sample, gaps: Array, errors: Array) -> None:
        """Take note of how much less each step's action is worth than the best one."""
        if self._is_off_policy is not None:
            kept = self.storage.unchanged_since(sample.rows, sample.written)
            tolerance = _TOLERATED_GAP * np.abs(errors).mean()
            self._is_off_policy[sample.rows[kept]] = gaps[kept] > tolerance

    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What sampling depends on beside the storage, as JSON and as arrays."""
        arrays = self.scaling.get_state()
        if self._is_off_policy is not None:
            arrays["is_off_policy"] = self._is_off_policy[self._rows_by_age()]
        return {"rng": self._rng.bit_generator.state}, arrays

    def set_state(self, values: dict[str, Any], arrays: dict[str, Array]) -> None:
        """Call after the storage has been restored."""
        self._rng.bit_generator.state = values["rng"]
        self.scaling.set_state(arrays)
        if self._is_off_policy is not None:
            rows = self._rows_by_age()
            stored = arrays.get("is_off_policy", np.zeros(len(rows), bool))
            self._is_off_policy[rows] = stored[len(stored) - len(rows) :]

    def _rows_by_age(self) -> Array:
        return np.arange(self.storage.oldest, self.storage.written) % self.storage.capacity

    def _note_rows(self, rows: Array, bare_rows: Array) -> None:
        """Take note of rows that were just written."""

    def _draw(self, batches: int, batch_size: int) -> tuple[Array, Array]:
        """Rows, and their importance weights."""
        rows = self._rng.integers(self.storage.rows, size=batches * batch_size)
        redraw = np.flatnonzero(~self.storage.has_step.take(rows))
        while len(redraw):
            rows[redraw] = self._rng.integers(self.storage.rows, size=len(redraw))
            redraw = redraw[~self.storage.has_step[rows[redraw]]]
        return rows.reshape(batches, batch_size), np.ones((batches, batch_size), np.float32)


class PrioritizedReplay(UniformReplay):
    """Proportional prioritization (Schaul et al., 2016), with weights scaled within each batch.

    With `beta` at 1 the weights undo the priorities fully, so the expected gradient is that of
    uniform sampling. They then average 1, and a floor under the priorities keeps them bounded.
    """

    def __init__(
        self,
        storage: Storage,
        rng: np.random.Generator,
        scaling: Scaling | None = None,
        *,
        alpha: float,
        beta: float,
        cuts_returns: bool = False,
    ) -> None:
        super().__init__(storage, rng, scaling, cuts_returns=cuts_returns)
        self._tree = SumTree(storage.capacity)
        self._alpha = alpha
        self._beta = beta
        self._top_priority = 1.0

    def _note_rows(self, rows: Array, bare_rows: Array) -> None:
        changed = np.concatenate([rows, bare_rows])
        self._tree.set(changed, self._top_priority * self.storage.has_step[changed])

    def _draw(self, batches: int, batch_size: int) -> tuple[Array, Array]:
        # Each batch takes one step from each of `batch_size` equal shares of the priority.
        strata = np.arange(batch_size)[:, None] + self._rng.random((batch_size, batches))
        rows = np.ascontiguousarray(self._tree.find(strata / batch_size).T)
        priorities = self._tree.priorities.take(rows).astype(np.float32)
        if self._beta == 1:
            weights = 1 / priorities
            return rows, weights / weights.mean(axis=1, keepdims=True)
        return rows, (priorities.min(axis=1, keepdims=True) / priorities) ** self._beta

    def record_errors(self, sample: Sample, errors: Array) -> None:
        kept = self.storage.unchanged_since(sample.rows, sample.written)
        sizes = np.abs(errors)
        floor = _PRIORITY_FLOOR + (_SHARE_OF_MEAN_ERROR * sizes.mean() if self._beta == 1 else 0)
        priorities = (sizes[kept] + floor) ** self._alpha
        self._tree.set(sample.rows[kept], priorities)
        self._top_priority = float(priorities.max(initial=self._top_priority))

    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        values, arrays = super().get_state()
        priorities = self._tree.priorities[self._rows_by_age()].astype(np.float32)
        return values | {"top_priority": self._top_priority}, arrays | {"priorities": priorities}

    def set_state(self, values: dict[str, Any], arrays: dict[str, Array]) -> None:
        super().set_state(values, arrays)
        self._top_priority = values.get("top_priority", 1.0)
        rows = self._rows_by_age()
        stored = arrays.get("priorities", np.ones(len(rows)))  # The run may have had none.
        self._tree = SumTree(self.storage.capacity)
        self._tree.set(rows, stored[len(stored) - len(rows) :] * self.storage.has_step[rows])
