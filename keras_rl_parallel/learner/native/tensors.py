"""Tensors as strided views of buffers, so that slices, transposes and broadcasts move no data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from keras_rl_parallel.common.arrays import Array

DType = np.dtype[Any]
Shape = tuple[int, ...]
# A "streamed" buffer is an input or an output, and has another place in memory for each call.
BufferKind = Literal["temporary", "constant", "variable", "streamed"]


class UnsupportedError(Exception):
    """The graph needs something that is not compiled. The message names it."""

    scopes: tuple[str, ...] = ()  # The parts of the op's name, from the outermost.


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory for `size` elements. A constant has its `value`."""

    size: int
    dtype: DType
    kind: BufferKind = "temporary"
    value: Array | None = None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A view of a buffer. Its offset and strides count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(cls, shape: Iterable[int], dtype: Any, kind: BufferKind = "temporary") -> Tensor:
        sizes = tuple(map(int, shape))
        strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        return cls(Buffer(math.prod(sizes), np.dtype(dtype), kind), sizes, strides)

    @classmethod
    def constant(cls, value: Any, dtype: Any = None) -> Tensor:
        array = np.asarray(value, dtype)
        tensor = cls.new(array.shape, array.dtype, "constant")
        tensor.buffer.value = array.ravel()
        return tensor

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.buffer.value is not None

    def value(self) -> Array:
        if self.buffer.value is None:
            raise UnsupportedError("a shape or an axis that depends on the data")
        return np.asarray(self.buffer.value[self.offset + self.offsets()])

    def ints(self) -> list[int]:
        return [int(each) for each in self.value().ravel()]

    def offsets(self) -> Array:
        """How far each element lies from the first."""
        total = np.zeros((), np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            total = np.add.outer(total, np.arange(size, dtype=np.int64) * stride)
        return total

    def span(self) -> tuple[int, int]:
        """The first and the last place in the buffer that it covers."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        back = sum(reach for reach in reaches if reach < 0)
        return self.offset + back, self.offset + sum(reaches) - back

    def with_axes(self, axes: Iterable[int | None]) -> Tensor:
        """These axes in this order. None adds one of size 1, and one left out is taken at 0."""
        pairs = [(1, 0) if i is None else (self.shape[i], self.strides[i]) for i in axes]
        shape, strides = (tuple(pair[side] for pair in pairs) for side in (0, 1))
        return Tensor(self.buffer, shape, strides, self.offset)

    def expanded(self, axis: int, count: int = 1) -> Tensor:
        """With `count` new axes of size 1 before `axis`."""
        return self.with_axes([*range(axis), *[None] * count, *range(axis, self.rank)])

    def broadcast(self, shape: Sequence[int]) -> Tensor:
        own = self.expanded(0, len(shape) - self.rank)
        if any(size not in (1, full) for size, full in zip(own.shape, shape, strict=True)):
            raise ValueError(f"The shape {self.shape} does not broadcast to {tuple(shape)}.")
        strides = [stride * (n != 1) for n, stride in zip(own.shape, own.strides, strict=True)]
        return Tensor(self.buffer, tuple(shape), tuple(strides), self.offset)

    def sliced(self, axis: int, part: slice) -> Tensor:
        taken = range(self.shape[axis])[part]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(taken), strides[axis] * taken.step
        offset = self.offset + taken.start * self.strides[axis]
        return Tensor(self.buffer, tuple(shape), tuple(strides), offset)

    def at(self, axis: int, index: int) -> Tensor:
        """One index along an axis, without that axis."""
        rest = self.sliced(axis, slice(range(self.shape[axis])[index], None))
        return rest.with_axes(i for i in range(self.rank) if i != axis % self.rank)

    def reshaped(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements in another shape, or None if that takes a copy."""
        if not self.size:
            return Tensor.constant(np.zeros(shape), self.dtype)
        runs: list[tuple[int, int]] = []  # Of evenly spaced elements: their count and their stride.
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size > 1:
                is_joined = runs and runs[-1][1] == size * stride
                runs.append((size * runs.pop()[0] if is_joined else size, stride))
        strides: list[int] = []
        for size in reversed(shape):
            count, stride = runs.pop() if size > 1 else (1, 0)
            if count % size:
                return None
            strides.insert(0, stride)
            if count > size:
                runs.append((count // size, stride * size))
        return Tensor(self.buffer, tuple(shape), tuple(strides), self.offset)
