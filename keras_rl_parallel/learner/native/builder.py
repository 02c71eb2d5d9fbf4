"""Builds a list of kernels from operations on whole tensors."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.learner.native.expressions import Expr, load, multiply_add
from keras_rl_parallel.learner.native.kernels import Combine, Kernel, Loop, Product, Store
from keras_rl_parallel.learner.native.tensors import Shape, Tensor, UnsupportedError

Function = Callable[..., Expr]
_THIN = 4  # A product with a side this short would leave most of a tile empty.
_FEW_COLUMNS = 8


def identity(x: Expr) -> Expr:
    return x


class Builder:
    """Each method appends kernels. A `function` gets an element of each of the `inputs`."""

    def __init__(self, panels: Sequence[int]) -> None:
        self.kernels: list[Kernel] = []
        self.guard: Tensor | None = None
        self._panels = panels

    @contextlib.contextmanager
    def guarded(self, guard: Tensor | None) -> Iterator[None]:
        """Kernels built inside run only while `guard` is true."""
        outer, self.guard = self.guard, guard
        yield
        self.guard = outer

    def assign(self, target: Tensor, function: Function, *inputs: Tensor) -> None:
        self.assign_all([target], lambda *values: [function(*values)], *inputs)

    def assign_all(
        self, targets: Sequence[Tensor], function: Callable[..., Sequence[Expr]], *inputs: Tensor
    ) -> None:
        shape = targets[0].shape
        values = function(*(load(_in_loop(each, shape)) for each in inputs))
        pairs = zip(targets, values, strict=True)
        self._add_loop(shape, (), [Store(_in_loop(target, shape), x) for target, x in pairs])

    def map(self, function: Function, *inputs: Tensor) -> Tensor:
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        value = function(*(load(_in_loop(each, shape)) for each in inputs))
        result = Tensor.new(shape, value.dtype)
        self._add_loop(shape, (), [Store(_in_loop(result, shape), value)])
        return result

    def reduce(
        self, combine: Combine, axes: Iterable[int], function: Function, *inputs: Tensor
    ) -> Tensor:
        """The result keeps the reduced axes, with a size of 1."""
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        reduced = {axis % len(shape) for axis in axes if shape[axis] != 1}
        if not reduced:
            return self.map(function, *inputs)
        if any(shape[axis] == 0 for axis in reduced):
            raise UnsupportedError("a reduction of no elements")
        value = function(*(load(_in_loop(each, shape)) for each in inputs))
        result = Tensor.new((1 if i in reduced else n for i, n in enumerate(shape)), value.dtype)
        self._add_loop(shape, reduced, [Store(_in_loop(result, shape), value, combine)])
        return result

    def copy(self, tensor: Tensor) -> Tensor:
        return self.map(identity, tensor)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A view if there is one, and otherwise a copy. One size may be -1."""
        known = math.prod(size for size in shape if size != -1)
        shape = [tensor.size // max(known, 1) if size == -1 else size for size in shape]
        if math.prod(shape) != tensor.size:
            raise ValueError(f"The shape {tensor.shape} cannot be reshaped to {tuple(shape)}.")
        return tensor.reshaped(shape) or self.reshape(self.copy(tensor), shape)

    def filled(self, shape: Sequence[int], value: float, dtype: Any) -> Tensor:
        """A new tensor, to be overwritten in part."""
        return self.copy(Tensor.constant(value, dtype).broadcast(shape))

    def pad(self, tensor: Tensor, widths: Sequence[Sequence[int]], value: float = 0) -> Tensor:
        if not any(map(any, widths)):
            return tensor
        shape = [size + sum(pair) for size, pair in zip(tensor.shape, widths, strict=True)]
        padded = self.filled(shape, value, tensor.dtype)
        self.assign(unpadded(padded, widths), identity, tensor)
        return padded

    def matmul(self, a: Tensor, b: Tensor, row_axes: int = 1) -> Tensor:
        """`a @ b` for a matrix `b`. After its `row_axes`, all axes of `a` run along b's rows."""
        rows, (depth, columns) = a.shape[:row_axes], b.shape
        if a.rank == row_axes + 1 and 0 < depth <= _THIN:
            terms = [x for i in range(depth) for x in (a.at(-1, i).expanded(row_axes), b.at(0, i))]
            return self.map(_sum_of_products, *terms)
        if a.rank == row_axes + 1 and (math.prod(rows) <= _THIN or columns <= _FEW_COLUMNS):
            across = b.with_axes([1, 0])
            if a.strides[-1] == 1 and across.strides[-1] != 1 and columns <= _FEW_COLUMNS:
                across = self.copy(across)
            return self.reduce("add", [-1], operator.mul, a.expanded(row_axes), across).at(-1, 0)
        out = Tensor.new((*rows, self.padded_columns(columns)), np.float32)
        self.multiply_into(out, a, b, adds=False)
        return out.sliced(-1, slice(columns))

    def padded_columns(self, columns: int) -> int:
        """The room that a product needs in each row of its output."""
        return columns + -columns % self._panels[0]

    def multiply_into(self, out: Tensor, a: Tensor, b: Tensor, *, adds: bool) -> None:
        if a.dtype != np.float32 or not (a.size and b.size):
            raise UnsupportedError(f"a product of {a.dtype} in the shapes {a.shape}, {b.shape}")
        room = self.padded_columns(b.shape[1])
        panel = max(width for width in self._panels if room % width == 0)
        self.kernels.append(Product(a, b, out, adds, panel, self.guard))

    def _add_loop(self, shape: Shape, reduced: Iterable[int], stores: Sequence[Store]) -> None:
        if math.prod(shape):
            axes = _long_axes(shape)
            places = tuple(sorted(map(axes.index, reduced)))
            sizes = tuple(shape[axis] for axis in axes)
            self.kernels.append(Loop(sizes, places, tuple(stores), self.guard))


def unpadded(tensor: Tensor, widths: Sequence[Sequence[int]]) -> Tensor:
    for axis, (before, after) in enumerate(widths):
        tensor = tensor.sliced(axis, slice(before, tensor.shape[axis] - after))
    return tensor


def positions(size: int, axis: int, rank: int, dtype: Any) -> Tensor:
    """0, 1, 2 and so on along one axis of `rank`."""
    return Tensor.constant(np.arange(size), dtype).expanded(1, rank - axis - 1).expanded(0, axis)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _in_loop(tensor: Tensor, shape: Shape) -> Tensor:
    """Loops have no axes of size 1, so that those over [B] and [B, 1] can be fused."""
    return tensor.broadcast(shape).with_axes(_long_axes(shape))


def _sum_of_products(*factors: Expr) -> Expr:
    if factors[0].dtype.kind != "f":
        raise UnsupportedError("a product of integer matrices")
    total = factors[0] * factors[1]
    for x, y in zip(factors[2::2], factors[3::2], strict=True):
        total = multiply_add(x, y, total)
    return total
