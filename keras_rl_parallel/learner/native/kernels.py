"""The two kinds of kernel, loops and matrix products, and how each is split among threads.

A kernel is split along one axis into parts. No sum is ever split, so results do not depend on the
number of parts.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from keras_rl_parallel.learner.native.expressions import Expr
from keras_rl_parallel.learner.native.tensors import Shape, Tensor

LEAST_TO_SPLIT = 16
SPARSE_SIDE = 64  # Of the blocks of `b` in a product that skips zeros: the bits in a mask.
Combine = Literal["add", "mul", "max", "min"]


class Split(NamedTuple):
    """A range of `length` indices, to be cut only at multiples of `granule`."""

    length: int
    granule: int

    @classmethod
    def of_axis(cls, length: int) -> Split:
        return cls(length, 4 if length < 128 else 8 if length < 1024 else 16)


UNSPLIT = Split(1, 1)


class Access(NamedTuple):
    """A kernel's use of a tensor. Each part keeps to its range of `axis`, or else may use all."""

    tensor: Tensor
    axis: int | None


class Store(NamedTuple):
    """A value for each element of `target`, which `combine` gathers over the reduced axes."""

    target: Tensor
    value: Expr
    combine: Combine | None = None
    is_kept: bool = True  # False if only later stores of the same loop read it.


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Runs its stores in order for each index of `shape`, which all its tensors have.

    Like a product, it is skipped while its `guard`, a boolean scalar, is false.
    """

    shape: Shape
    reduced: tuple[int, ...]
    stores: tuple[Store, ...]
    guard: Tensor | None

    @functools.cached_property
    def split_axis(self) -> int | None:
        long = (axis for axis, size in enumerate(self.shape) if size >= LEAST_TO_SPLIT)
        return next((axis for axis in long if axis not in self.reduced), None)

    @property
    def split(self) -> Split:
        return UNSPLIT if self.split_axis is None else Split.of_axis(self.shape[self.split_axis])

    @functools.cached_property
    def reads(self) -> list[Access]:
        loaded: dict[Tensor, None] = {}
        stored = set()
        for store in self.stores:
            loaded |= {each: None for each in _loads(store.value, set()) if each not in stored}
            stored.add(store.target)
        return [Access(tensor, self.split_axis) for tensor in loaded]

    @functools.cached_property
    def writes(self) -> list[Access]:
        return [Access(store.target, self.split_axis) for store in self.stores if store.is_kept]


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """The matrix product `out = a @ b`, or `out += a @ b`, in float32.

    The rows of `a` and `out`, and the columns of `a`, may each be several axes, as they are in a
    convolution. The rows of `out` are contiguous, and have room for whole panels of columns.
    """

    a: Tensor
    b: Tensor
    out: Tensor
    adds: bool
    panel: int
    guard: Tensor | None

    @property
    def rows(self) -> int:
        return math.prod(self.out.shape[:-1])

    @property
    def multiplications(self) -> int:
        return self.rows * self.b.size

    @property
    def may_be_sparse(self) -> bool:
        """Whether its shapes suit the code that skips the zeros of `a`."""
        depth, columns = self.b.shape
        is_plain = self.a.rank == 2 and 1 in self.a.strides and not self.adds
        return is_plain and min(self.rows, depth) >= 32 and columns % SPARSE_SIDE == 0

    @property
    def splits_columns(self) -> bool:
        """Whether `b` is so large that each part should read only its own columns of it."""
        return self.rows <= 64 and self.b.size >= 2**17 and self.b.shape[1] >= 8 * self.panel

    @property
    def _splits_first_axis(self) -> bool:
        return self.out.shape[0] >= LEAST_TO_SPLIT and not self.splits_columns

    @property
    def split(self) -> Split:
        if self.splits_columns:
            granule = SPARSE_SIDE // self.panel if self.may_be_sparse else 1
            return Split(self.out.shape[-1] // self.panel, granule)
        if self._splits_first_axis:
            return Split.of_axis(self.out.shape[0])
        return Split(self.rows, 4) if self.rows >= 8 else UNSPLIT

    @property
    def reads(self) -> list[Access]:
        rows = Access(self.a, 0 if self._splits_first_axis else None)
        return [rows, Access(self.b, None), *(self.writes if self.adds else [])]

    @property
    def writes(self) -> list[Access]:
        return [Access(self.out, 0 if self._splits_first_axis else None)]


Kernel = Loop | Product


def all_reads(kernel: Kernel) -> list[Access]:
    """What a kernel reads, with its guard."""
    return kernel.reads if kernel.guard is None else [*kernel.reads, Access(kernel.guard, None)]


def _loads(expression: Expr, seen: set[Expr]) -> Iterator[Tensor]:
    if expression not in seen:
        seen.add(expression)
        if expression.op == "load":
            yield expression.value
        for argument in expression.args:
            yield from _loads(argument, seen)
