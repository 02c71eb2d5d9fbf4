"""Tutorial 05's prioritized memory, over our prioritized replay."""

from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.compat._common.memory import Transition, TransitionMemory
from keras_rl_parallel.replay.buffers import PrioritizedReplayBuffer, Sample
from keras_rl_parallel.replay.storage import Storage


class Memory(TransitionMemory):
    """Holds `(state, action, reward, next_state, done)`, and samples large errors more often."""

    PER_e = 0.01
    PER_a = 0.6
    PER_b = 0.4
    absolute_error_upper = 1.0

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)

    @property
    def tree(self) -> "SumTree":
        return SumTree(self)

    def store(self, experience: Transition) -> None:
        self.append(experience)

    def sample(self, n: int) -> tuple[Array, list[list[Any]]]:
        """One transition from each of `n` equal shares of the priority, and their places."""
        if not self:
            raise ValueError("There is nothing to sample yet. Call `store` first.")
        rows = self.replay.sample(1, n).rows[0]
        return rows, [*map(list, self.at_rows(rows))]

    def batch_update(self, tree_idx: Array, abs_errors: Array) -> None:
        self.tree.update(tree_idx, self._priorities(np.ravel(abs_errors)))

    def _priorities(self, errors: Array) -> Array:
        return np.minimum(np.abs(errors) + self.PER_e, self.absolute_error_upper) ** self.PER_a

    def _new_replay(self, storage: Storage, rng: np.random.Generator) -> "_CappedReplay":
        return _CappedReplay(storage, rng, self)


class SumTree:
    """A view of a `Memory`'s priorities. A place in it is what `Memory.sample` returns."""

    def __init__(self, memory: Memory) -> None:
        if not isinstance(memory, Memory):
            raise TypeError("A `SumTree` is part of a memory. Use `Memory(capacity).tree`.")
        self.capacity = memory.maxlen
        self._memory = memory

    @property
    def total_priority(self) -> float:
        return float(self._tree.priorities.sum()) if self._memory else 0.0

    def update(self, tree_index: Any, priority: Any) -> None:
        self._tree.set(np.ravel(tree_index), priority)

    def get_leaf(self, v: float) -> tuple[int, float, Transition]:
        """The place, priority and transition at which the priorities' running sum passes `v`."""
        row = int(self._tree.find(np.array([v / self.total_priority]))[0])
        return row, float(self._tree.priorities[row]), self._memory.at_rows(np.array([row]))[0]

    @property
    def _tree(self) -> Any:
        replay = self._memory.replay
        assert isinstance(replay, _CappedReplay)
        return replay.tree


class _CappedReplay(PrioritizedReplayBuffer):
    def __init__(self, storage: Storage, rng: np.random.Generator, memory: Memory) -> None:
        super().__init__(storage, rng, alpha=memory.PER_a, beta=memory.PER_b)
        self._memory = memory

    def update_priorities(self, sample: Sample, errors: Array) -> None:
        kept = self.storage.unchanged_since(sample.rows, sample.written)
        self.tree.set(sample.rows[kept], self._memory._priorities(errors[kept]))

    def new_priority(self) -> float:
        return self.tree.priorities.max() or self._memory.absolute_error_upper

    def _draw(self, batches: int, batch_size: int) -> tuple[Array, Array]:
        self._beta = self._memory.PER_b
        return super()._draw(batches, batch_size)
