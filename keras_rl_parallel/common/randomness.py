"""A private stream for code that draws from `random` or `np.random`."""

import random

import numpy as np


def draw_seed(rng: np.random.Generator) -> int:
    """A seed small enough for every library and old env."""
    return int(rng.integers(2**31 - 1))


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class GlobalRandomStream:
    """Inside `with`, the global generators continue this stream; outside, they are untouched."""

    def __init__(self, seed: int) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy = np.random.RandomState(seed % 2**32).get_state(legacy=False)

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def _swap(self) -> None:
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python, self._numpy = python, numpy
