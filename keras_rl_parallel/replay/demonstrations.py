"""A run's demonstrations, which are kept apart from its replay and share each batch with it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.actions import ActionSpec
from keras_rl_parallel.envs.observations import split_leaves
from keras_rl_parallel.replay.buffers import ReplayBuffer, Sample
from keras_rl_parallel.replay.chunk import CUT, Chunk
from keras_rl_parallel.replay.recordings import Recording, episodes_in
from keras_rl_parallel.replay.sequences import SequenceBuffer
from keras_rl_parallel.replay.storage import Storage

_LEAST_SHARE = 0.25  # Of a batch.
_STEPS_HELD = 500  # A critic knows nothing of other actions than the teacher's at first.
_IMITATED_SHARE, _LEAST_STEPS_IMITATED = 0.75, 3000  # Of the rest of a run.
_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 300, 1000, 10_000
_ADVISED_STEPS = 3000
_ROWS_AT_ONCE = 256
_UNKNOWN_MEMORY = 1e-20  # As good as none, but not that of an episode's start.


def imitation_extras(actions: ActionSpec) -> dict[str, tuple[int, ...]]:
    """The shapes of those that an update gets in a run with demonstrations."""
    return {"advice": actions.stored_shape, "imitation": (), "hold": ()}


@dataclasses.dataclass
class Imitation:
    """How far a run has got with its demonstrations."""

    counted: list[str] = dataclasses.field(
        default_factory=list
    )  # Recordings that scaling has seen.
    updates_left: int = 0  # On the demonstrations alone.
    first_step: int = 0  # The run's count when the latest arrived.


class Demonstrations:
    """Recordings are never overwritten. The policy imitates them less with each step of its own."""

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.progress = Imitation()
        self._buffer: ReplayBuffer | None = None
        self._returns: Array | None = None

    def __len__(self) -> int:
        return sum(map(len, self.recordings))

    def has(self, source: str) -> bool:
        return any(each.source == source and not each.is_partial for each in self.recordings)

    def wants_advice(self, step: int) -> bool:
        return step - self.progress.first_step < _ADVISED_STEPS

    def new_episodes(self) -> list[tuple[float, int]]:
        """The return and the length of each, but for stumps, in the recordings that are new."""
        found: list[tuple[float, int]] = []
        for each in (each for each in self.recordings if each.key not in self.progress.counted):
            episodes = episodes_in(each.rows)
            is_whole = episodes.is_whole(each.rows)
            found += zip(
                episodes.returns[is_whole].tolist(),
                episodes.lengths[is_whole].tolist(),
                strict=True,
            )
        return found

    def open(
        self, replay: ReplayBuffer, batch_size: int, step: int, length: int, state_size: int
    ) -> None:
        """Get ready to sample beside `replay`. New recordings earn updates of their own."""
        storage = replay.storage.new_alike(len(self))
        starts = np.cumsum([0, *map(len, self.recordings)])
        parts = [
            {**each.rows, "serial": each.rows["serial"] + start}
            for each, start in zip(self.recordings, starts, strict=False)
        ]
        for rows in parts if state_size else ():
            memory = _UNKNOWN_MEMORY * ~episodes_in(rows).is_first
            rows["extra_memory"] = np.repeat(memory.astype(np.float32)[:, None], state_size, axis=1)
        storage.import_rows(0, len(self), parts)
        self._imitated = np.concatenate([rows["imitated"] for rows in parts])
        self._replay, self._length, self._returns = replay, length, None
        self._buffer = ReplayBuffer(storage, replay.rng, replay.scaling)
        if state_size:
            self._buffer = SequenceBuffer(storage, replay.rng, replay.scaling, length, length // 4)
            self._buffer.find_episodes()
        counted, new = {*self.progress.counted}, []
        for each, rows in zip(self.recordings, parts, strict=True):
            new += [rows["serial"][rows["has_step"]]] * (each.key not in counted)
        if new:
            self._add_to_scaling(storage, steps := np.concatenate(new))
            updates = min(max(_FEWEST_UPDATES, _EPOCHS * len(steps) // batch_size), _MOST_UPDATES)
            self.progress = Imitation([each.key for each in self.recordings], updates, step)

    def add_returns(self) -> None:
        """Give each sampled step its discounted return as "target", for a critic of states."""
        gamma, returns = self._replay.storage.gamma, []
        for rows in (each.rows for each in self.recordings):
            usual = float(rows["reward"][rows["has_step"]].mean()) / max(1 - gamma, 1 / len(self))
            returns.append(episodes_in(rows, gamma, value_after_cut=usual).returns)
        self._returns = np.concatenate(returns)
        if values := self._replay.scaling.values:
            ones = np.ones(len(self))
            values.add_targets(self._returns, 0 * ones, ones, self.progress.updates_left)

    def sample_alone(self, batches: int, batch_size: int, noise_size: int) -> Sample:
        """For the updates that give the policy its start."""
        sample = _weighted(self._sample(batches, batch_size, noise_size), imitation=1.0, hold=1.0)
        self.progress.updates_left -= batches
        if self._returns is not None:
            targets = (self._returns[~sample.rows] - sample.units.shift) / sample.units.scale
            sample.transitions.extras["target"] = targets.astype(np.float32)
        return sample

    def sample_with_replay(
        self, batches: int, batch_size: int, noise_size: int, step: int, last_step: float | None
    ) -> Sample:
        own_steps, length = step - self.progress.first_step, self._length
        share = max(_LEAST_SHARE, len(self) / (len(self) + self._replay.storage.rows))
        size = min(length * math.ceil(share * batch_size / length), batch_size - length)
        sample = self._replay.sample(batches, batch_size - size, noise_size)
        if size:
            sample = sample.beside(self._sample(batches, size, noise_size))
        span = last_step - self.progress.first_step if last_step and last_step < math.inf else 0
        imitation = max(0, 1 - own_steps / max(_IMITATED_SHARE * span, _LEAST_STEPS_IMITATED)) ** 2
        return _weighted(sample, imitation, hold=max(0, 1 - own_steps / _STEPS_HELD))

    def take_feedback(self, sample: Sample, outputs: Mapping[str, Array]) -> None:
        """The replay's own steps come first in each batch."""
        if own := int(np.count_nonzero(sample.rows[0] >= 0)):
            of_own = {name: each[:, :own] for name, each in outputs.items() if name != "q"}
            self._replay.take_feedback(sample.mapped(lambda each: each[:, :own]), of_own)
        if "q" in outputs and "td_error" in outputs:
            scaling = self._replay.scaling
            scaling.add_targets(sample.units, outputs["q"], outputs["td_error"], sample.weights)

    def _sample(self, batches: int, batch_size: int, noise_size: int) -> Sample:
        """Its rows are inverted, and so below 0, to tell them from the replay's."""
        assert self._buffer is not None
        self._buffer.storage.gamma = self._replay.storage.gamma
        sample = self._buffer.sample(batches, batch_size, noise_size)
        steps = sample.transitions
        steps.extras["advice"] = steps.action.astype(np.float32)
        steps.extras["is_advised"] = self._imitated[sample.rows].astype(np.float32)
        return dataclasses.replace(sample, rows=~sample.rows)

    def _add_to_scaling(self, storage: Storage, rows: Array) -> None:
        rewards = np.concatenate([each.rows["reward"] for each in self.recordings])
        for part in np.array_split(rows, math.ceil(len(rows) / _ROWS_AT_ONCE)):
            steps, ones = storage.gather(part), np.ones(len(part), np.int64)
            first, last = (_joined(x, storage) for x in (steps.observation, steps.next_observation))
            chunk = Chunk(
                first, steps.action, rewards[part], ones, CUT * ones, last, ones, ones < 0
            )
            self._replay.scaling.add(chunk)


def _weighted(sample: Sample, imitation: float, hold: float) -> Sample:
    """The steps that have advice share the weight of a whole batch."""
    extras = sample.transitions.extras
    if (is_advised := extras.get("is_advised")) is not None:
        share = np.maximum(is_advised.mean(axis=1, keepdims=True), 1 / is_advised.shape[1])
        extras["imitation"] = (imitation * is_advised / share).astype(np.float32)
    extras["hold"] = np.full(sample.rows.shape, hold, np.float32)
    return sample


def _joined(leaves: Any, storage: Storage) -> Array:
    """As a chunk holds observations."""
    parts, spec = split_leaves(leaves), storage.spaces.observation
    joined = np.empty((len(parts[0]), *spec.shape), spec.dtype)
    for field, part in zip(split_leaves(joined), parts, strict=True):
        field[...] = part
    return joined
