"""Windows of observations: as lists for users, as arrays for the replay, and as models' input."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import NestedSpec, ObservationSpec
from keras_rl_parallel.replay.buffers import ReplayBuffer, Sample


def zeros_like(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: zeros_like(part) for key, part in observation.items()}
    if _has_parts(observation):
        return [zeros_like(part) for part in observation]
    return np.zeros_like(observation)


def stacked(window: Sequence[Any]) -> Any:
    """One array, or a dict or tuple with one for each part of an observation."""
    last = window[-1]
    if isinstance(last, dict):
        return {key: np.array([observation[key] for observation in window]) for key in last}
    return tuple(map(np.array, zip(*window, strict=True))) if _has_parts(last) else np.array(window)


def unstacked(state: Any) -> list[Any]:
    if isinstance(state, dict):
        return [dict(zip(state, parts, strict=True)) for parts in zip(*state.values(), strict=True)]
    return list(zip(*state, strict=True)) if isinstance(state, tuple) else list(state)


def is_integer(state: Any) -> bool:
    return isinstance(state, np.ndarray) and state.dtype.kind in "iu" and state.itemsize > 1


def as_batch(windows: Any) -> Array:
    """[batch, window, ...]; of objects, if an observation has parts."""
    last = windows[0][-1]
    if not (isinstance(last, dict) or _has_parts(last)):
        return np.asarray(windows)
    batch = np.empty((len(windows), len(windows[0])), object)
    for row, column in np.ndindex(batch.shape):
        batch[row, column] = windows[row][column]
    return batch


def _has_parts(observation: Any) -> bool:
    is_sequence = isinstance(observation, tuple | list)
    return is_sequence and len({np.shape(part) for part in observation}) > 1


class ProcessedReplay(ReplayBuffer):
    """Another replay's steps, with each sampled batch of states as the models take it."""

    def __init__(
        self,
        replay: ReplayBuffer,
        stored: ObservationSpec,
        taken: ObservationSpec,
        process: Callable[[Any], Any],
        *,
        holds_integers: bool,
    ) -> None:
        super().__init__(replay.storage, replay.rng)
        self._stored, self._taken, self._process = stored, taken, process
        self._holds_integers = holds_integers

    def sample(self, batches: int, batch_size: int, noise_size: int = 0) -> Sample:
        sample = super().sample(batches, batch_size, noise_size)
        steps = sample.transitions._replace(
            observation=self._processed(sample.transitions.observation),
            next_observation=self._processed(sample.transitions.next_observation),
        )
        return dataclasses.replace(sample, transitions=steps)

    def _processed(self, states: Array | list[Array]) -> list[Array]:
        leaves = states if isinstance(states, list) else [states]
        outputs = [self._process(self._batch(parts)) for parts in zip(*leaves, strict=True)]
        inputs = zip(*outputs, strict=True) if self._taken.leaves[1:] else [outputs]
        shape = leaves[0].shape[:2]
        return [
            np.asarray(values, np.float32).reshape(*shape, *leaf.shape)
            for values, leaf in zip(inputs, self._taken.leaves, strict=True)
        ]

    def _batch(self, parts: Sequence[Array]) -> Array:
        if isinstance(self._stored, NestedSpec):
            keys, is_dict = self._stored.keys, self._stored.kind == "Dict"
            states = zip(*parts, strict=True)
            return as_batch(
                [unstacked(dict(zip(keys, s, strict=True)) if is_dict else s) for s in states]
            )
        is_whole = self._holds_integers and not (parts[0] % 1).any()
        return parts[0].astype(np.int64) if is_whole else parts[0]
