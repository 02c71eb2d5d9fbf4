"""What each step brought about, as the targets of `predict_dynamics`."""

import math

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import ObservationSpec, image_layout
from keras_rl_parallel.replay.storage import Storage

_ROWS_FOR_STATISTICS = 1024
_MOST_DEVIATIONS = 5
# Of the mean. A clock changes by the same at each step, so that all its spread is rounding.
_LEAST_DEVIATION = 0.01


def outcome_extras(spec: ObservationSpec) -> dict[str, tuple[int, ...]]:
    """The shapes of the fields that `outcomes` gives."""
    size = sum(math.prod(spec.leaves[index].shape) for index in _measured_leaves(spec))
    return {"outcome": (1 + size,), "has_outcome": ()}


def outcomes(storage: Storage, rows: Array) -> dict[str, Array]:
    """Each step's reward and its change of the observation, standardized over the replay.

    A step that terminates has none, as the replay does not hold the observation after it.
    """
    spaced = np.arange(0, storage.rows, math.ceil(storage.rows / _ROWS_FOR_STATISTICS))
    spaced = spaced[storage.following(spaced) >= 0]
    if not len(spaced):
        return {}
    usual = _in_env_units(storage, spaced)
    mean = usual.mean(axis=0)
    deviation = np.maximum(usual.std(axis=0), _LEAST_DEVIATION * np.abs(mean))
    gain = np.divide(1, deviation, np.zeros_like(deviation), where=deviation > 0)
    found = (_in_env_units(storage, rows) - mean) * gain
    return {
        "outcome": found.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).astype(np.float32),
        "has_outcome": (storage.following(rows) >= 0).astype(np.float32),
    }


def _in_env_units(storage: Storage, rows: Array) -> Array:
    following = np.maximum(storage.following(rows), 0)
    changes = (
        np.subtract(storage.leaf(index, following), storage.leaf(index, rows), dtype=np.float64)
        for index in _measured_leaves(storage.spaces.observation)
    )
    parts = [each.reshape(*rows.shape, -1) for each in (storage.rewards(rows), *changes)]
    return np.concatenate(parts, axis=-1, dtype=np.float64)


def _measured_leaves(spec: ObservationSpec) -> list[int]:
    """All but choices, whose differences mean nothing, and images."""
    leaves = enumerate(spec.leaves)
    return [i for i, leaf in leaves if leaf.nbytes and not (leaf.counts or image_layout(leaf)[0])]
