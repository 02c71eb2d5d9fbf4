"""Turns Python values into JSON and arrays, and back, without pickle.

Values of the same kind go into one array, so that a replay of a million tuples makes only a few.
"""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.handwritten.parts import is_kind, is_open

_SCALARS = (bool, int, float, complex, str)
_CONTAINERS = {each.__name__: each for each in (list, tuple, set, frozenset, dict)}


class Unstorable(Exception):
    """The message names what a value holds that only pickle could store."""


class ValueCodec:
    """`classes` are the user's that may be met. A file can name no other, and none is called."""

    def __init__(self, arrays: dict[str, Array], classes: Iterable[type]) -> None:
        self._arrays = arrays
        self._classes = {each.__qualname__: each for each in classes}

    def pack(self, values: Sequence[Any]) -> list[dict[str, Any]]:
        groups: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
        for place, value in enumerate(values):
            kind = type(value)
            is_plain = kind.__module__ == "builtins" or not hasattr(kind, "shape")
            groups[(kind,) if is_plain else (kind, value.dtype, *value.shape)].append(place)
        return [
            self._pack_alike([values[n] for n in places]) | {"places": self._keep(places)}
            for places in groups.values()
        ]

    def unpack(self, groups: list[dict[str, Any]]) -> list[Any]:
        """Raises LookupError if a class is not known any more."""
        values: dict[int, Any] = {}
        for group in groups:
            places = self._arrays[group["places"]].tolist()
            values.update(zip(places, self._unpack_alike(group), strict=False))
        return [values[place] for place in range(len(values))]

    def _pack_alike(self, values: list[Any]) -> dict[str, Any]:
        first, kind = values[0], type(values[0])
        if first is None:
            return {"kind": "none"}
        if kind in _SCALARS or isinstance(first, np.generic):
            return {
                "kind": "numpy" if isinstance(first, np.generic) else "scalar",
                "values": self._keep(values),
            }
        if is_kind(first, "Tensor") or (
            isinstance(first, np.ndarray) and not first.dtype.hasobject
        ):
            distinct = {id(value): value for value in values}  # A state is also a next state.
            numbers = {key: number for number, key in enumerate(distinct)}
            return {
                "kind": "array" if isinstance(first, np.ndarray) else "tensor",
                "values": self._keep(
                    [*distinct.values()] if values[1:] else np.asarray(first)[None]
                ),
                "numbers": self._keep([numbers[id(value)] for value in values]),
            }
        described: dict[str, Any] = {"kind": kind.__name__}
        if isinstance(first, np.ndarray):
            described, values = (
                {"kind": "objects", "shape": first.shape},
                [x.ravel() for x in values],
            )
        elif kind is collections.deque:
            described["maxlen"] = [value.maxlen for value in values]
        elif self._classes.get(kind.__qualname__) is kind and (
            isinstance(first, tuple) or is_open(first)
        ):
            described = {"kind": "instance", "class": kind.__qualname__}
            values = values if isinstance(first, tuple) else [*map(vars, values)]
        elif kind not in _CONTAINERS.values():
            raise Unstorable(f"a {kind.__name__}")
        if isinstance(values[0], dict):
            values = [[*itertools.chain(*value.items())] for value in values]
        items = self.pack([*itertools.chain.from_iterable(values)])
        return described | {"lengths": self._keep([*map(len, values)]), "items": items}

    def _unpack_alike(self, group: Mapping[str, Any]) -> Iterable[Any]:
        kind = group["kind"]
        if kind == "none":
            return itertools.repeat(None)
        if kind in ("scalar", "numpy"):
            values = self._arrays[group["values"]]
            return values.tolist() if kind == "scalar" else values
        if kind in ("array", "tensor"):
            stacked = self._arrays[group["values"]]
            convert = np.array if kind == "array" else tf.constant
            distinct = [convert(stacked[n, ...]) for n in range(len(stacked))]
            return [distinct[number] for number in self._arrays[group["numbers"]]]
        items = iter(self.unpack(group["items"]))
        lists = [[*itertools.islice(items, n)] for n in self._arrays[group["lengths"]].tolist()]
        if kind == "deque":
            return map(collections.deque, lists, group["maxlen"])
        if kind == "objects":
            return [np.fromiter(each, object).reshape(group["shape"]) for each in lists]
        if kind == "instance":
            return [_instance(self._classes[group["class"]], each) for each in lists]
        return map(_as_dict if kind == "dict" else _CONTAINERS[kind], lists)

    def _keep(self, values: Any) -> str:
        if (array := np.asarray(values)).dtype.hasobject:
            raise Unstorable("a number or a text that no array can hold")
        self._arrays[name := f"attribute_{len(self._arrays)}"] = array
        return name


def _as_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _instance(kind: type, items: list[Any]) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    vars(instance := object.__new__(kind)).update(_as_dict(items))
    return instance
