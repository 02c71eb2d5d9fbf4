"""The numbers in an episode's last `info`, which become columns of a run's history."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_rl_parallel.common.text import printable

PREFIX = "info/"
_MOST_KEYS = 64  # An env may make up a new one for every episode.
_DEEPEST = 3
_LARGEST = 1e38  # TensorBoard holds float32.


def info_names(columns: Mapping[str, Any]) -> list[str]:
    return [name for name in columns if name.startswith(PREFIX)]


def add_numbers(columns: dict[str, list[Any]], info: Mapping[str, Any]) -> dict[str, float]:
    """Fill in the latest episode's row, and return its numbers. One that it lacks is NaN."""
    numbers, names = dict(_flattened(info, PREFIX, _DEEPEST)), info_names(columns)
    for name in [name for name in numbers if name not in columns][: _MOST_KEYS - len(names)]:
        columns[name] = [math.nan] * (len(columns["step"]) - 1)
        names.append(name)
    for name in names:
        columns[name].append(numbers.get(name, math.nan))
    return {name: value for name, value in numbers.items() if name in columns}


def _flattened(info: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        name = prefix + printable(key)[:100]
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, Mapping) and depth > 1:
            yield from _flattened(value, f"{name}/", depth - 1)
        elif isinstance(value, int | float) and abs(value) < _LARGEST:
            yield name, float(value)
