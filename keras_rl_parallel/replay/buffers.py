"""Uniform and prioritized sampling from one `Storage`."""

import dataclasses
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.replay.chunk import Chunk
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


class UniformReplay:
    def __init__(self, storage: Storage, rng: np.random.Generator) -> None:
        self.storage = storage
        self._rng = rng

    def __len__(self) -> int:
        return int(np.count_nonzero(self.storage.has_step))

    def add(self, chunk: Chunk) -> None:
        self.storage.add(chunk)

    def sample(self, batches: int, batch_size: int) -> Sample:
        rows = self._rng.integers(self.storage.rows, size=batches * batch_size)
        redraw = np.flatnonzero(~self.storage.has_step.take(rows))
        while len(redraw):
            rows[redraw] = self._rng.integers(self.storage.rows, size=len(redraw))
            redraw = redraw[~self.storage.has_step[rows[redraw]]]
        rows = rows.reshape(batches, batch_size)
        weights = np.ones(rows.shape, np.float32)
        return Sample(self.storage.gather(rows), weights, rows, self.storage.written)

    def record_errors(self, sample: Sample, errors: Array) -> None:
        """Take note of the sample's TD errors, which uniform sampling has no use for."""

    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """What sampling depends on beside the storage, as JSON and as arrays."""
        return {"rng": self._rng.bit_generator.state}, {}

    def set_state(self, values: dict[str, Any], arrays: dict[str, Array]) -> None:
        """Call after the storage has been restored."""
        self._rng.bit_generator.state = values["rng"]


class PrioritizedReplay(UniformReplay):
    """Proportional prioritization (Schaul et al., 2016), with weights scaled within each batch."""

    def __init__(
        self, storage: Storage, rng: np.random.Generator, *, alpha: float, beta: float
    ) -> None:
        super().__init__(storage, rng)
        self._tree = SumTree(storage.capacity)
        self._alpha = alpha
        self._beta = beta
        self._top_priority = 1.0

    def add(self, chunk: Chunk) -> None:
        rows, bare_rows = self.storage.add(chunk)
        changed = np.concatenate([rows, bare_rows])
        self._tree.set(changed, self._top_priority * self.storage.has_step[changed])

    def sample(self, batches: int, batch_size: int) -> Sample:
        # Each batch takes one step from each of `batch_size` equal shares of the priority.
        strata = np.arange(batch_size)[:, None] + self._rng.random((batch_size, batches))
        rows = np.ascontiguousarray(self._tree.find(strata / batch_size).T)
        priorities = self._tree.priorities.take(rows).astype(np.float32)
        weights = (priorities.min(axis=1, keepdims=True) / priorities) ** self._beta
        return Sample(self.storage.gather(rows), weights, rows, self.storage.written)

    def record_errors(self, sample: Sample, errors: Array) -> None:
        kept = self.storage.unchanged_since(sample.rows, sample.written)
        priorities = (np.abs(errors[kept]) + _PRIORITY_FLOOR) ** self._alpha
        self._tree.set(sample.rows[kept], priorities)
        self._top_priority = float(priorities.max(initial=self._top_priority))

    def get_state(self) -> tuple[dict[str, Any], dict[str, Array]]:
        values = {**super().get_state()[0], "top_priority": self._top_priority}
        return values, {"priorities": self._tree.priorities[self._rows_by_age()].astype(np.float32)}

    def set_state(self, values: dict[str, Any], arrays: dict[str, Array]) -> None:
        super().set_state(values, arrays)
        self._top_priority = values.get("top_priority", 1.0)
        rows = self._rows_by_age()
        stored = arrays.get("priorities", np.ones(len(rows)))  # The run may have had none.
        self._tree = SumTree(self.storage.capacity)
        self._tree.set(rows, stored[len(stored) - len(rows) :] * self.storage.has_step[rows])

    def _rows_by_age(self) -> Array:
        return np.arange(self.storage.oldest, self.storage.written) % self.storage.capacity
