"""Takes the arrays out of nested lists, tuples and dicts, and puts others in their places.

It serves actors too, which have no `keras.tree`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array


class Layout(NamedTuple):
    """The form of a nested value, without its arrays' first axes. It can be a dict's key."""

    kind: str  # "array", "list", "tuple", "dict" or "constant".
    content: Any  # An array's shape and dtype, a dict's keys, or the constant.
    parts: tuple["Layout", ...] = ()


def split(
    value: Any, arrays: list[Array], *, floats_as: str | None = None, lists_as: str = "list"
) -> Layout:
    """Add its arrays and tensors to `arrays`."""
    if isinstance(value, list | tuple | dict):
        keys, items = (tuple(value), value.values()) if isinstance(value, dict) else (None, value)
        kind = "dict" if keys is not None else lists_as if isinstance(value, list) else "tuple"
        parts = (split(each, arrays, floats_as=floats_as, lists_as=lists_as) for each in items)
        return Layout(kind, keys, tuple(parts))
    if not (isinstance(value, np.ndarray) or hasattr(value, "numpy")):
        return Layout("constant", value)
    array = np.asarray(value)
    if floats_as and array.dtype.kind == "f":
        array = array.astype(floats_as, copy=False)
    arrays.append(array)
    return Layout("array", (array.shape[1:], array.dtype.str))


def joined(layout: Layout, arrays: Iterator[Any]) -> Any:
    if layout.kind in ("array", "constant"):
        return next(arrays) if layout.kind == "array" else layout.content
    parts = [joined(part, arrays) for part in layout.parts]
    if layout.kind == "dict":
        return dict(zip(layout.content, parts, strict=True))
    return parts if layout.kind == "list" else tuple(parts)


def leaves(layout: Layout, kind: str) -> list[Any]:
    """The contents of its arrays, or its constants."""
    own = [layout.content] * (layout.kind == kind)
    return own + [leaf for part in layout.parts for leaf in leaves(part, kind)]


def flattened(value: Any) -> list[Any]:
    """Its leaves as they are, in the order of `split`."""
    if not isinstance(value, list | tuple | dict):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in flattened(item)]
