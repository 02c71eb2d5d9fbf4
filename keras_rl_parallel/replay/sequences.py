"""Samples sequences, with stored states and a burn-in (Kapturowski et al., 2019)."""

from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.replay.buffers import ReplayBuffer, Sample
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.storage import Storage


def sequence_fields(memory: Array, keeps: Array) -> dict[str, Array]:
    """The extras of a recurrent update. A step that keeps no earlier state has its stored one."""
    memory[keeps] = 0
    return {"memory": memory, "keeps": keeps.astype(np.float32)}


class SequenceBuffer(ReplayBuffer):
    """A batch is sequences of `length` rows, one after the other, with rewards of one step.

    A sequence begins at any step. Where its episode's rows end, it goes on with the start of any
    episode, so that nothing is padded and all steps are drawn about equally often.

    A row "has_target" if it has a step, and that terminates or is followed in the sequence. Others
    get no weight. Nor do the first `burn_in` after a stored state, which older weights computed.
    """

    def __init__(
        self,
        storage: Storage,
        rng: np.random.Generator,
        scaling: Scaling,
        length: int,
        burn_in: int,
    ) -> None:
        super().__init__(storage, rng, scaling)
        self._length, self._burn_in = length, burn_in
        self._is_first = np.zeros(storage.capacity, bool)

    def sample(self, batches: int, batch_size: int, noise_size: int = 0) -> Sample:
        rows, keeps = self._walk(batches * batch_size // self._length)
        has_target = self.storage.has_step[rows]
        has_target[:, -1] &= self.storage.following(rows[:, -1]) < 0
        places = np.arange(self._length)
        begun_at = np.maximum.accumulate(np.where(keeps, 0, places), axis=1)
        is_exact = self._is_first[np.take_along_axis(rows, begun_at, axis=1)]
        is_trained = has_target & (is_exact | (places - begun_at >= self._burn_in))
        rows, keeps, has_target, is_trained = (
            each.reshape(batches, batch_size) for each in (rows, keeps, has_target, is_trained)
        )
        weights = np.where(is_trained.any(axis=1, keepdims=True), is_trained, has_target)
        weights = (weights / weights.mean(axis=1, keepdims=True)).astype(np.float32)
        steps = self.storage.gather(rows)
        extras = sequence_fields(steps.extras["memory"], keeps)
        extras["has_target"] = has_target.astype(np.float32)
        return self._in_learners_units(steps._replace(extras=extras), rows, weights, noise_size)

    def set_state(self, values: dict[str, Any], arrays: dict[str, Array]) -> None:
        super().set_state(values, arrays)
        self.find_episodes()

    def find_episodes(self) -> None:
        """Call after rows have been imported into the storage."""
        self._is_first[:] = False
        if len(rows := np.flatnonzero(self.storage.has_step)):
            self._on_rows_written(rows, rows[:0])

    def _on_rows_written(self, rows: Array, bare_rows: Array) -> None:
        self._is_first[rows] = ~self.storage.extra("memory")[rows].any(axis=1)
        self._is_first[bare_rows] = False

    def _walk(self, count: int) -> tuple[Array, Array]:
        """Rows, [count, length], and whether each follows the one before it."""
        firsts = np.flatnonzero(self._is_first)
        others = firsts if len(firsts) else np.flatnonzero(self.storage.has_step)
        rows = self.rng.choice(others, (self._length, count))
        rows[0], keeps = self._draw(1, count)[0], np.zeros(rows.shape, bool)
        for place in range(1, self._length):
            following = self.storage.following(rows[place - 1])
            keeps[place] = following >= 0
            np.copyto(rows[place], following, where=keeps[place])
        return rows.T, keeps.T
