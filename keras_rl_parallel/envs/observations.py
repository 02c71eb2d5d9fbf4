"""Observation spaces as plain array descriptions, which files and actors can hold."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array

LEAST_IMAGE_SIDE = 5


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """One array as it is stored. `counts` and `starts` are those of a (Multi)Discrete space."""

    shape: tuple[int, ...]
    dtype: str
    counts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    is_pixels: bool = False  # Bytes from 0 to 255.
    is_stack: bool = dataclasses.field(default=False, compare=False)  # Known to repeat frames.

    @property
    def leaves(self) -> list["ArraySpec"]:
        return [self]

    @property
    def paths(self) -> list[tuple[str, ...]]:
        return [()]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_wide(self) -> bool:
        """Whether it holds measurements that float32 would round, such as a Unix time."""
        return not self.counts and not np.can_cast(self.dtype, np.float32)

    def __str__(self) -> str:
        return choices_text(self.shape, self.counts, self.starts) or f"shape {self.shape}"

    def fits(self, other: "ObservationSpec") -> bool:
        """Whether one model can read both. It casts, so the dtype does not matter."""
        return isinstance(other, ArraySpec) and (
            (other.shape, other.counts, other.starts) == (self.shape, self.counts, self.starts)
        )

    def convert(self, observation: Any) -> Array:
        """Return it in this shape and dtype. A ValueError says what is wrong with it."""
        given = _as_array(observation)
        if given.dtype.kind not in "biuf":
            raise ValueError(f"is not an array of numbers: {observation!r:.200}")
        if _without_ones(given.shape) != _without_ones(self.shape):
            raise ValueError(f"has shape {given.shape}, but its space has shape {self.shape}")
        given = given.reshape(self.shape)
        with np.errstate(all="ignore"):
            stored = given.astype(self.dtype, copy=False)
            narrow = stored.astype(np.float32, copy=False) if self.is_float else None
        if narrow is not None:
            _require(np.isfinite(narrow), given, "not a finite float32")
        elif stored is not given:
            _require(stored == given, given, f"not a value of its space's dtype, {self.dtype}")
        if self.counts:
            index = stored.ravel() - self.starts
            if not ((index >= 0) & (index < self.counts)).all():
                raise ValueError(f"is {stored}, which is outside {self}")
        return stored

    def unbatch(self, given: Any) -> list[Any] | None:
        """The observations in a batch, or None if `given` is not one."""
        array = _as_array(given)
        return list(array) if array.ndim and array.shape[1:] == self.shape else None

    def from_leaves(self, leaves: Iterator[Array]) -> Any:
        """An observation as the env gives it, from its stored arrays."""
        leaf = np.array(next(leaves))
        return leaf.item() if self.counts and not self.shape else leaf

    def as_float(self) -> "ArraySpec":
        dtype = "float64" if self.is_wide else "float32"
        return self if self.counts else dataclasses.replace(self, dtype=dtype)

    def nest(self, leaves: Iterator[Any]) -> Any:
        return next(leaves)

    def blank(self) -> Any:
        return np.reshape(self.starts, self.shape) if self.counts else np.zeros(self.shape)


@dataclasses.dataclass(frozen=True)
class NestedSpec:
    """A Dict, Tuple or OneOf space. An observation is one NumPy record, with a field per leaf.

    A OneOf's parts are its index and then every option; those not chosen are blank.
    """

    kind: str
    keys: tuple[Any, ...]
    parts: tuple["ArraySpec | NestedSpec", ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([(f"f{i}", leaf.dtype, leaf.shape) for i, leaf in enumerate(self.leaves)])

    @property
    def leaves(self) -> list[ArraySpec]:
        return [leaf for part in self.parts for leaf in part.leaves]

    @property
    def paths(self) -> list[tuple[str, ...]]:
        return [(str(key), *path) for key, part in self._items for path in part.paths]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(f'{key}: {part}' for key, part in self._items)})"

    def fits(self, other: "ObservationSpec") -> bool:
        return (
            isinstance(other, NestedSpec)
            and (other.kind, other.keys) == (self.kind, self.keys)
            and all(ours.fits(theirs) for ours, theirs in zip(self.parts, other.parts, strict=True))
        )

    def convert(self, observation: Any) -> Array:
        return np.array(tuple(self._converted_leaves(observation)), self.dtype)

    def unbatch(self, given: Any) -> list[Any] | None:
        """A batch is this structure with a batch in each part, or a list of observations."""
        if self.kind != "OneOf" and (values := self._values(given)) is not None:
            columns = [part.unbatch(v) or [] for part, v in zip(self.parts, values, strict=True)]
            if len(set(map(len, columns))) == 1 and columns[0]:
                rows = list(zip(*columns, strict=True))
                is_dict = self.kind == "Dict"
                return [dict(zip(self.keys, r, strict=True)) if is_dict else r for r in rows]
        try:
            self.convert(given)
        except ValueError:
            if isinstance(given, list) and all(isinstance(o, Mapping | tuple) for o in given):
                return given
        return None

    def from_leaves(self, leaves: Iterator[Array]) -> Any:
        values = [part.from_leaves(leaves) for part in self.parts]
        if self.kind == "OneOf":
            return values[0], values[1 + values[0]]
        return dict(zip(self.keys, values, strict=True)) if self.kind == "Dict" else tuple(values)

    def as_float(self) -> "NestedSpec":
        return dataclasses.replace(self, parts=tuple(part.as_float() for part in self.parts))

    def nest(self, leaves: Iterator[Any]) -> Any:
        """One value for each leaf, in the dicts and lists that a model takes."""
        nested = {str(key): part.nest(leaves) for key, part in self._items}
        return nested if self.kind == "Dict" else list(nested.values())

    def blank(self) -> Any:
        if self.kind == "OneOf":
            return 0, self.parts[1].blank()
        blanks = {key: part.blank() for key, part in self._items}
        return blanks if self.kind == "Dict" else tuple(blanks.values())

    @property
    def _items(self) -> Iterator[tuple[Any, "ObservationSpec"]]:
        return zip(self.keys, self.parts, strict=True)

    def _values(self, observation: Any) -> list[Any] | None:
        if self.kind == "Dict":
            has_keys = isinstance(observation, Mapping) and all(k in observation for k in self.keys)
            return [observation[key] for key in self.keys] if has_keys else None
        is_sequence = isinstance(observation, tuple | list) or np.ndim(observation) > 0
        if not is_sequence or len(observation) != (2 if self.kind == "OneOf" else len(self.parts)):
            return None
        if self.kind == "Tuple":
            return list(observation)
        index, options = int(self.parts[0].convert(observation[0])), enumerate(self.parts[1:])
        return [index, *(observation[1] if i == index else part.blank() for i, part in options)]

    def _converted_leaves(self, observation: Any) -> Iterator[Array]:
        if (values := self._values(observation)) is None:
            raise ValueError(f"does not have the parts of {self}: {observation!r:.200}")
        for (key, part), value in zip(self._items, values, strict=True):
            try:
                if isinstance(part, NestedSpec):
                    yield from part._converted_leaves(value)
                else:
                    yield part.convert(value)
            except ValueError as error:
                raise ValueError(f"has a part {key!r} that {error}") from None


ObservationSpec = ArraySpec | NestedSpec


def split_leaves(observations: Array | list[Array]) -> list[Array]:
    """A list is taken to be split already."""
    if isinstance(observations, list):
        return observations
    names = observations.dtype.names
    return [observations[name] for name in names] if names else [observations]


def image_layout(leaf: ArraySpec) -> tuple[int, tuple[int, ...]]:
    """An image's shorter side, or 0; and its axes as height, width, and frames or channels."""
    shape = leaf.shape
    if leaf.counts or not (len(shape) in (3, 4) or (len(shape) == 2 and leaf.is_pixels)):
        return 0, ()
    is_square_first = len(shape) == 3 and shape[0] == shape[1] != shape[2]
    has_planes_first = len(shape) == 4 or (len(shape) == 3 and shape[0] < shape[2])
    axes = tuple(range(len(shape)))
    if has_planes_first and not is_square_first:
        axes = (1, 2, 0, *axes[3:])
    side = min(shape[axes[0]], shape[axes[1]])
    return side if side >= LEAST_IMAGE_SIDE else 0, axes


def observation_from_dict(stored: dict[str, Any]) -> ObservationSpec:
    if "parts" in stored:
        parts = tuple(map(observation_from_dict, stored["parts"]))
        return NestedSpec(stored["kind"], tuple(stored["keys"]), parts)
    tuples: dict[str, Any] = {name: tuple(stored[name]) for name in ("shape", "counts", "starts")}
    return ArraySpec(**stored | tuples)


def choices_text(shape: tuple[int, ...], counts: Sequence[int], starts: Sequence[int]) -> str:
    if not counts:
        return ""
    sizes, firsts = (np.reshape(numbers, shape).tolist() for numbers in (counts, starts))
    start = f", start={firsts}" if any(starts) else ""
    return f"{'MultiDiscrete' if shape else 'Discrete'}({sizes}{start})"


def _as_array(value: Any) -> Array:
    try:
        return np.asarray(value)
    except ValueError:  # Ragged.
        return np.asarray(None)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _require(good: Array, values: Array, fault: str) -> None:
    if not good.all():
        place = np.unravel_index(int(np.argmin(good)), values.shape)
        where = f" at element {list(map(int, place))}" if place else ""
        raise ValueError(f"holds {values[place]}{where}, which is {fault}")
