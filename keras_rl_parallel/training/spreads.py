"""What the run's distributions look like between two reports: Q, TD errors, actions and infos."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.text import printable
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions

_MOST_ACTIONS_WITH_CURVES = 18
_MOST_ELEMENTS = 8
_MOST_INFO_KEYS = 64
_DEEPEST_INFO = 3
_LARGEST = 1e38  # TensorBoard holds float32.
_RECENT = 16  # Blocks or chunks that a histogram is made of.


class Spreads:
    def __init__(self, actions: ActionSpec) -> None:
        self._spec = actions
        self.has_shares = actions.mask_size in range(1, _MOST_ACTIONS_WITH_CURVES + 1)
        self._counts = np.zeros(actions.mask_size, np.int64)
        self._actions = collections.deque[Array](maxlen=_RECENT)
        self._blocks = collections.deque[tuple[Array, Array]](maxlen=_RECENT)
        self._info_keys: set[str] = set()

    def add_actions(self, actions: Array) -> None:
        if self.has_shares and actions.ndim == 1:
            self._counts += np.bincount(actions, minlength=len(self._counts))[: len(self._counts)]
        else:
            self._actions.append(actions)

    def add_batch(self, td_errors: Array, q: Array) -> None:
        self._blocks.append((td_errors, q))

    def take_shares(self) -> dict[str, float]:
        total, digits = int(self._counts.sum()), len(str(len(self._counts) - 1))
        counts = enumerate(self._counts.tolist() if total else ())
        shares = {f"actions/share_{action:0{digits}}": count / total for action, count in counts}
        self._counts[:] = 0
        return shares

    def histograms(self) -> dict[str, Array]:
        found = {}
        if self._blocks:
            errors, q = zip(*self._blocks, strict=True)
            found["learner/td_errors"] = np.concatenate(errors)
            found["learner/q_values"] = np.concatenate(q)
        if self._actions and isinstance(spec := self._spec, BoxActions):
            taken = spec.centre + spec.radius * np.concatenate(self._actions)
            found |= {f"actions/element_{i}": x for i, x in enumerate(taken.T[:_MOST_ELEMENTS])}
        elif self._actions:
            found["actions/index"] = np.concatenate(self._actions)
        return found

    def numbers_in(self, info: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
        """Of the first few keys only, as an env may make up a new one for every episode."""
        for key, value in _flattened(info, _DEEPEST_INFO):
            if key in self._info_keys or len(self._info_keys) < _MOST_INFO_KEYS:
                self._info_keys.add(key)
                yield key, value


def _flattened(info: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        name = printable(key)[:100]
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, Mapping) and depth > 1:
            yield from ((f"{name}/{inner}", x) for inner, x in _flattened(value, depth - 1))
        elif isinstance(value, int | float) and abs(value) < _LARGEST:
            yield name, float(value)
