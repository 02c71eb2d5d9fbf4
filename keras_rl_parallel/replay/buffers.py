"""Uniform and prioritized sampling from one `Storage`."""

import dataclasses
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.replay.chunk import Chunk
from keras_rl_parallel.replay.moments import Moments
from keras_rl_parallel.replay.storage import Storage, Transitions
from keras_rl_parallel.replay.sum_tree import SumTree

_PRIORITY_FLOOR = 1e-6


@dataclasses.dataclass(frozen=True)
class Sample:
    """A block of batches. Every array starts with [batches, batch_size]."""

    transitions: Transitions
    weights: Array
    rows: Array
    written: int  # The storage's count when this was drawn.
    noise: Array | None = None  # Standard normal, for algorithms that draw actions.
    statistics: Array | None = None  # For normalizing the observations.


class UniformReplay:
    def __init__(
        self, storage: Storage, rng: np.random.Generator, moments: Moments | None = None
    ) -> None:
        self.storage = storage
        self.moments = moments
        self._rng = rng

    def add(self, chunk: Chunk) -> None:
        self._note_rows(*self.storage.add(chunk))
        if self.moments:
            self.moments.add(chunk.observations)

    def sample(self, batches: int, batch_size: int, noise_size: int = 0) -> Sample:
        """Noise is drawn here, so that it is in checkpoints and the same for any replicas."""
        rows, weights = self._draw(batches, batch_size)
        return Sample(
            self.storage.gather(rows),
            weights,
            rows,
            self.storage.written,
            self._rng.standard_normal((*rows.shape, noise_size), np.float32),
            self.moments.statistics() if self.moments else None,
        )

    def record_errors(self, sample: Sample, errors: Array) -> None:
        """Take note of the sample's TD errors, which uniform sampling has no use for."""

    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What sampling depends on beside the storage, as JSON and as arrays."""
        arrays = {"moments": self.moments.get_state()} if self.moments else {}
        return {"rng": self._rng.bit_generator.state}, arrays

    def set_state(self, values: dict[str, Any], arrays: dict[str, Array]) -> None:
        """Call after the storage has been restored."""
        self._rng.bit_generator.state = values["rng"]
        if self.moments:
            self.moments.set_state(arrays["moments"])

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
    """Proportional prioritization (Schaul et al., 2016), with weights scaled within each batch."""

    def __init__(
        self,
        storage: Storage,
        rng: np.random.Generator,
        moments: Moments | None = None,
        *,
        alpha: float,
        beta: float,
    ) -> None:
        super().__init__(storage, rng, moments)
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
        return rows, (priorities.min(axis=1, keepdims=True) / priorities) ** self._beta

    def record_errors(self, sample: Sample, errors: Array) -> None:
        kept = self.storage.unchanged_since(sample.rows, sample.written)
        priorities = (np.abs(errors[kept]) + _PRIORITY_FLOOR) ** self._alpha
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

    def _rows_by_age(self) -> Array:
        return np.arange(self.storage.oldest, self.storage.written) % self.storage.capacity
