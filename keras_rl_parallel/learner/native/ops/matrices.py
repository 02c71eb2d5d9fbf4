"""Matrix products, and the convolutions and pools that slide a window over images."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.learner.native.builder import Builder, identity, unpadded
from keras_rl_parallel.learner.native.expressions import where
from keras_rl_parallel.learner.native.ops.reductions import first_match
from keras_rl_parallel.learner.native.ops.table import Attributes, Op, OpTable
from keras_rl_parallel.learner.native.tensors import Tensor, UnsupportedError

OPS = OpTable()
_MOST_MULTIPLICATIONS_IN_A_LOOP = 2**22
_WINDOW_AXES = (3, 4)
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


@OPS.add("MatMul")
def _matmul(builder: Builder, attributes: Attributes, a: Tensor, b: Tensor) -> Tensor:
    a, b = _flipped(a, attributes["transpose_a"]), _flipped(b, attributes["transpose_b"])
    return builder.matmul(a, b)


@OPS.add("BatchMatMulV2")
def _batch_matmul(builder: Builder, attributes: Attributes, a: Tensor, b: Tensor) -> Tensor:
    a, b = _flipped(a, attributes["adj_x"]), _flipped(b, attributes["adj_y"])
    if b.rank == 2:
        return builder.matmul(a, b, a.rank - 1)
    a, b = a.expanded(a.rank), b.expanded(b.rank - 2)
    if math.prod(np.broadcast_shapes(a.shape, b.shape)) > _MOST_MULTIPLICATIONS_IN_A_LOOP:
        raise UnsupportedError("a large product of stacked matrices")
    return builder.reduce("add", [-2], operator.mul, a, b).at(-2, 0)


def _flipped(x: Tensor, is_transposed: bool) -> Tensor:
    return x.with_axes([*range(x.rank - 2), -1, -2]) if is_transposed else x


def _in_either_layout(*images: int, gives_images: bool = True) -> Callable[[Op], Op]:
    """Lets an op for channels last take them first. `images` are the places of such inputs."""

    def channels_last(x: Tensor) -> Tensor:
        if x.rank == 1:  # Not images, but their shape.
            return Tensor.constant(x.value()[_TO_CHANNELS_LAST])
        return x.with_axes(_TO_CHANNELS_LAST)

    def decorate(op: Op) -> Op:
        @functools.wraps(op)
        def either(builder: Builder, attributes: Attributes, *inputs: Tensor) -> Any:
            if attributes["data_format"] == "NHWC":
                return op(builder, attributes, *inputs)
            by_axis = attributes.keys() & {"strides", "ksize"}
            moved = {name: [attributes[name][i] for i in _TO_CHANNELS_LAST] for name in by_axis}
            tensors = [channels_last(x) if i in images else x for i, x in enumerate(inputs)]
            result: Any = op(builder, {**attributes, **moved}, *tensors)
            return result.with_axes(_TO_CHANNELS_FIRST) if gives_images else result

        return either

    return decorate


class _Windows:
    """Where a window of `size` lies on images of `shape`, which is [B, H, W, C]."""

    def __init__(self, attributes: Attributes, shape: Sequence[int], size: Sequence[int]) -> None:
        if attributes["padding"] == "EXPLICIT":
            raise UnsupportedError("explicit padding")
        if any(rate != 1 for rate in attributes.get("dilations", ())):
            raise UnsupportedError("a dilated convolution")
        self.size = tuple(size)
        self._steps = attributes["strides"][1:3]
        self._counts, margins = [], []
        for axis, length in enumerate(shape[1:3]):
            step, reach = self._steps[axis], size[axis]
            starts = length if attributes["padding"] == "SAME" else length - reach + 1
            self._counts.append(count := -(-starts // step))
            margin = max((count - 1) * step + reach - length, 0)
            margins.append((margin // 2, margin - margin // 2))
        self.padding = [(0, 0), *margins, (0, 0)]
        self.padded_shape = [n + sum(pair) for n, pair in zip(shape, self.padding, strict=True)]

    def of(self, padded: Tensor) -> Tensor:
        """A view with the axes: image, the window's row and column, those within it, channel."""
        image, *plane, channel = padded.strides
        moves = [*map(operator.mul, plane, self._steps), *plane]
        shape = (padded.shape[0], *self._counts, *self.size, padded.shape[3])
        return Tensor(padded.buffer, shape, (image, *moves, channel), padded.offset)

    def each_place(self, padded: Tensor) -> list[Tensor]:
        """For each place within a window, that element of every window."""
        return [self.of(padded).at(3, row).at(3, column) for row, column in np.ndindex(self.size)]


def _convolution_windows(
    attributes: Attributes, images: Sequence[int], filters: Sequence[int]
) -> _Windows:
    windows = _Windows(attributes, images, filters[:2])
    if images[3] != filters[2]:
        raise UnsupportedError("a convolution in groups")
    return windows


@OPS.add("Conv2D")
@_in_either_layout(0)
def _convolve(builder: Builder, attributes: Attributes, x: Tensor, filters: Tensor) -> Tensor:
    windows = _convolution_windows(attributes, x.shape, filters.shape)
    matrix = builder.reshape(filters, [-1, filters.shape[3]])
    return builder.matmul(windows.of(builder.pad(x, windows.padding)), matrix, row_axes=3)


@OPS.add("Conv2DBackpropFilter")
@_in_either_layout(0, 2, gives_images=False)
def _filter_gradient(builder: Builder, attributes: Attributes, *inputs: Tensor) -> Tensor:
    x, shape, gradient = inputs
    windows = _convolution_windows(attributes, x.shape, shape.ints())
    by_place = windows.of(builder.pad(x, windows.padding)).with_axes([3, 4, 5, 0, 1, 2])
    return builder.matmul(by_place, builder.reshape(gradient, [-1, gradient.shape[3]]), row_axes=3)


@OPS.add("Conv2DBackpropInput")
@_in_either_layout(0, 2)
def _image_gradient(builder: Builder, attributes: Attributes, *inputs: Tensor) -> Tensor:
    shape, filters, gradient = inputs
    windows = _convolution_windows(attributes, shape.ints(), filters.shape)
    *plane, channels = windows.padded_shape
    total = builder.filled([*plane, builder.padded_columns(channels)], 0, gradient.dtype)
    for place, (row, column) in zip(
        windows.each_place(total), np.ndindex(windows.size), strict=True
    ):
        matrix = filters.at(0, row).at(0, column).with_axes([1, 0])
        builder.multiply_into(place, gradient, matrix, adds=True)
    return unpadded(total.sliced(3, slice(channels)), windows.padding)


def _pool_windows(attributes: Attributes, shape: Sequence[int]) -> _Windows:
    if any(attributes[name][axis] != 1 for name in ("ksize", "strides") for axis in (0, 3)):
        raise UnsupportedError("a pool across images or channels")
    return _Windows(attributes, shape, attributes["ksize"][1:3])


@OPS.add("MaxPool")
@_in_either_layout(0)
def _max_pool(builder: Builder, attributes: Attributes, x: Tensor) -> Tensor:
    windows = _pool_windows(attributes, x.shape)
    patches = windows.of(builder.pad(x, windows.padding, -math.inf))
    return builder.reduce("max", _WINDOW_AXES, identity, patches).with_axes([0, 1, 2, 5])


@OPS.add("MaxPoolGrad")
@_in_either_layout(0, 1, 2)
def _max_pool_grad(builder: Builder, attributes: Attributes, *inputs: Tensor) -> Tensor:
    x, largest, gradient = inputs
    windows = _pool_windows(attributes, x.shape)
    patches = windows.of(builder.pad(x, windows.padding, -math.inf))
    numbers = np.arange(math.prod(windows.size), dtype=np.int32)
    places = Tensor.constant(numbers.reshape(*windows.size, 1))
    winners = first_match(builder, patches, largest.expanded(3, 2), places, _WINDOW_AXES)
    total = builder.filled(windows.padded_shape, 0, x.dtype)
    for number, place in zip(numbers, windows.each_place(total), strict=True):
        builder.assign(
            place,
            lambda own, winner, number, g: own + where(winner.equals(number), g, 0),
            *(place, winners.with_axes([0, 1, 2, 5]), Tensor.constant(number), gradient),
        )
    return unpadded(total, windows.padding)


@OPS.add("AvgPool")
@_in_either_layout(0)
def _average_pool(builder: Builder, attributes: Attributes, x: Tensor) -> Tensor:
    windows = _pool_windows(attributes, x.shape)
    counts = _pixel_counts(builder, windows, x.shape)
    return builder.map(operator.truediv, _window_sums(builder, windows, x), counts)


@OPS.add("AvgPoolGrad")
@_in_either_layout(0, 1)
def _average_pool_grad(builder: Builder, attributes: Attributes, *inputs: Tensor) -> Tensor:
    shape, gradient = inputs
    windows = _pool_windows(attributes, shape.ints())
    share = builder.map(operator.truediv, gradient, _pixel_counts(builder, windows, shape.ints()))
    total = builder.filled(windows.padded_shape, 0, gradient.dtype)
    for place in windows.each_place(total):
        builder.assign(place, operator.add, place, share)
    return unpadded(total, windows.padding)


def _window_sums(builder: Builder, windows: _Windows, x: Tensor) -> Tensor:
    patches = windows.of(builder.pad(x, windows.padding))
    return builder.reduce("add", _WINDOW_AXES, identity, patches).with_axes([0, 1, 2, 5])


def _pixel_counts(builder: Builder, windows: _Windows, shape: Sequence[int]) -> Tensor:
    """How much of each window is not padding."""
    return _window_sums(builder, windows, Tensor.constant(np.ones((1, *shape[1:3], 1), np.float32)))
