"""Action spaces, and the way from what models and the replay hold to what an env takes."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import choices_text


@dataclasses.dataclass(frozen=True)
class DiscreteActions:
    """Models and the replay number the combinations from 0, the last element changing fastest."""

    counts: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "int64"

    stored_shape: ClassVar[tuple[int, ...]] = ()
    stored_dtype: ClassVar[str] = "int32"

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    @property
    def mask_size(self) -> int:
        return self.size

    def __str__(self) -> str:
        return choices_text(self.shape, self.counts, self.starts)

    def to_env(self, index: Any) -> Any:
        if not self.shape:
            return int(index) + self.starts[0]
        elements = np.add(np.unravel_index(index, self.counts), self.starts)
        return elements.astype(self.dtype).reshape(self.shape)

    def batch_to_env(self, indices: Array) -> Array:
        if not self.shape:
            return (indices + self.starts[0]).astype(self.dtype)
        elements = np.transpose(np.unravel_index(indices, self.counts)) + self.starts
        return elements.astype(self.dtype).reshape(-1, *self.shape)

    def from_env(self, rows: Array) -> Array:
        """The index of each row of elements. Raises ValueError if one is not an action."""
        if (rows % 1).any() or rows.shape[1] != len(self.counts):
            raise ValueError
        return np.asarray(
            np.ravel_multi_index(tuple((rows.astype(int) - self.starts).T), self.counts)
        )

    def masked_by(self, mask: Any) -> Array:
        """The combinations that a mask rules out. A ValueError says what is wrong with it."""
        try:
            is_split = isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0])
            flat = np.concatenate([np.ravel(m) for m in mask]) if is_split else np.ravel(mask)
        except ValueError:
            flat = np.array(None)
        if flat.dtype.kind not in "biuf" or not ((flat == 0) | (flat == 1)).all():
            raise ValueError(f"must hold 1 or True for allowed, else 0. Received: {mask!r:.200}")
        is_by_element = len(self.counts) > 1 and len(flat) == sum(self.counts)
        if is_by_element and len(flat) == self.size:
            is_by_element = bool(is_split) and len(mask) == len(self.counts)
            if not is_by_element and np.shape(mask) != (1, self.size):
                parts = ", ".join(str([1] * count) for count in self.counts)
                raise ValueError(
                    "could mean either each element's choices or their combinations. Give the "
                    f"first as a tuple, `({parts})`, or the second as a row, `[{[1] * self.size}]`"
                )
        if is_by_element:
            elements = np.split(flat, np.cumsum(self.counts)[:-1])
            flat = functools.reduce(np.multiply.outer, elements).ravel()
        if len(flat) != self.size:
            each = f", or for each element's choices ({sum(self.counts)})" if self.shape else ""
            raise ValueError(
                f"must have an entry for each of the {self.size} actions{each}. "
                f"Received: {len(flat)} entries"
            )
        return flat == 0


@dataclasses.dataclass(frozen=True)
class BoxActions:
    """Models and the replay hold a flat vector in [-1, 1]."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str = "float32"

    stored_dtype: ClassVar[str] = "float32"
    mask_size: ClassVar[int] = 0

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @functools.cached_property
    def centre(self) -> Array:
        return np.add(self.high, self.low) / 2

    @functools.cached_property
    def radius(self) -> Array:
        return np.subtract(self.high, self.low) / 2

    def __str__(self) -> str:
        low, high = (np.reshape(bound, self.shape).tolist() for bound in (self.low, self.high))
        return f"Box({low!s:.100}, {high!s:.100})"

    def to_env(self, action: Any) -> Array:
        return self._in_bounds(action).reshape(self.shape)

    def batch_to_env(self, actions: Array) -> Array:
        return self._in_bounds(actions).reshape(-1, *self.shape)

    def _in_bounds(self, action: Any) -> Array:
        scaled = np.minimum(np.maximum(self.centre + self.radius * action, self.low), self.high)
        rounded = scaled if self.dtype.startswith("float") else np.rint(scaled)
        return rounded.astype(self.dtype)

    def from_env(self, rows: Array) -> Array:
        """Each row of elements in [-1, 1]. Raises ValueError if one is out of bounds."""
        actions = (rows - self.centre) / np.where(self.radius, self.radius, 1)
        if rows.shape[1] != self.size or not (np.abs(actions) <= 1.001).all():
            raise ValueError
        return actions


ActionSpec = DiscreteActions | BoxActions


def actions_from_dict(stored: dict[str, Any]) -> ActionSpec:
    fields: Any = {name: v if name == "dtype" else tuple(v) for name, v in stored.items()}
    return DiscreteActions(**fields) if "counts" in stored else BoxActions(**fields)
