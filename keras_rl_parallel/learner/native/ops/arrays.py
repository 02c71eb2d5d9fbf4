"""Ops that only move elements. Most of them are views."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from keras_rl_parallel.learner.native.builder import Builder, identity, positions
from keras_rl_parallel.learner.native.expressions import where
from keras_rl_parallel.learner.native.kernels import Combine
from keras_rl_parallel.learner.native.ops.table import Attributes, OpTable
from keras_rl_parallel.learner.native.tensors import Tensor, UnsupportedError

OPS = OpTable()
# A view of a constant is a constant, so these need no folding, which would fill whole arrays.
VIEWS = {"Shape", "Fill", "BroadcastTo", "ExpandDims", "Squeeze", "StridedSlice", "ZerosLike"}
# A lookup compares each index with every row of its table, which does not suit large ones.
_MOST_COMPARISONS = 2**21


@OPS.add("StopGradient", "Snapshot", "EnsureShape", "PreventGradient")
def _identity(_: Builder, __: Attributes, *inputs: Tensor) -> Sequence[Tensor]:
    return inputs


@OPS.add("Shape", "ShapeN")
def _shape(_: Builder, attributes: Attributes, *inputs: Tensor) -> Sequence[Tensor]:
    return [Tensor.constant(x.shape, attributes["out_type"].as_numpy_dtype) for x in inputs]


@OPS.add("Size")
def _size(_: Builder, attributes: Attributes, x: Tensor) -> Tensor:
    return Tensor.constant(x.size, attributes["out_type"].as_numpy_dtype)


@OPS.add("Rank")
def _rank(_: Builder, __: Attributes, x: Tensor) -> Tensor:
    return Tensor.constant(x.rank, np.int32)


@OPS.add("Reshape")
def _reshape(builder: Builder, _: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    return builder.reshape(x, shape.ints())


@OPS.add("Squeeze")
def _squeeze(_: Builder, attributes: Attributes, x: Tensor) -> Tensor:
    named = [axis % x.rank for axis in attributes["squeeze_dims"]]
    dropped = named or [axis for axis, size in enumerate(x.shape) if size == 1]
    return x.with_axes(axis for axis in range(x.rank) if axis not in dropped)


@OPS.add("ExpandDims")
def _expand_dims(_: Builder, __: Attributes, x: Tensor, axis: Tensor) -> Tensor:
    return x.expanded(axis.ints()[0] % (x.rank + 1))


@OPS.add("Transpose")
def _transpose(_: Builder, __: Attributes, x: Tensor, order: Tensor) -> Tensor:
    return x.with_axes(order.ints())


@OPS.add("ReverseV2")
def _reverse(_: Builder, __: Attributes, x: Tensor, axes: Tensor) -> Tensor:
    for axis in axes.ints():
        x = x.sliced(axis, slice(None, None, -1))
    return x


@OPS.add("BroadcastTo")
def _broadcast_to(_: Builder, __: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast(shape.ints())


@OPS.add("Fill")
def _fill(_: Builder, __: Attributes, shape: Tensor, value: Tensor) -> Tensor:
    return value.broadcast(shape.ints())


@OPS.add("ZerosLike")
def _zeros_like(_: Builder, __: Attributes, x: Tensor) -> Tensor:
    return Tensor.constant(0, x.dtype).broadcast(x.shape)


@OPS.add("OnesLike")
def _ones_like(_: Builder, __: Attributes, x: Tensor) -> Tensor:
    return Tensor.constant(1, x.dtype).broadcast(x.shape)


@OPS.add("Tile")
def _tile(builder: Builder, _: Attributes, x: Tensor, multiples: Tensor) -> Tensor:
    pairs = list(zip(multiples.ints(), x.shape, strict=True))
    spread = x.with_axes(each for axis in range(x.rank) for each in (None, axis))
    repeated = spread.broadcast([size for pair in pairs for size in pair])
    return builder.reshape(repeated, [*map(math.prod, pairs)])


@OPS.add("Pad")
def _pad(builder: Builder, _: Attributes, x: Tensor, widths: Tensor) -> Tensor:
    return builder.pad(x, widths.value().tolist())


@OPS.add("Pack")
def _pack(builder: Builder, attributes: Attributes, *parts: Tensor) -> Tensor:
    axis = attributes["axis"] % (parts[0].rank + 1)
    return _joined(builder, [part.expanded(axis) for part in parts], axis)


@OPS.add("ConcatV2")
def _concat(builder: Builder, _: Attributes, *inputs: Tensor) -> Tensor:
    return _joined(builder, inputs[:-1], inputs[-1].ints()[0])


def _joined(builder: Builder, parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    sizes, shape = [part.shape[axis] for part in parts], list(parts[0].shape)
    shape[axis] = sum(sizes)
    whole = Tensor.new(shape, parts[0].dtype)
    for place, part in zip(_pieces(whole, sizes, axis), parts, strict=True):
        builder.assign(place, identity, part)
    return whole


@OPS.add("Unpack")
def _unpack(_: Builder, attributes: Attributes, x: Tensor) -> Sequence[Tensor]:
    return [x.at(attributes["axis"] % x.rank, index) for index in range(attributes["num"])]


@OPS.add("Split")
def _split(_: Builder, attributes: Attributes, axis: Tensor, x: Tensor) -> Sequence[Tensor]:
    (along,), count = axis.ints(), attributes["num_split"]
    return _pieces(x, [x.shape[along] // count] * count, along)


@OPS.add("SplitV")
def _split_v(_: Builder, __: Attributes, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    (along,), given = axis.ints(), sizes.ints()
    rest = x.shape[along] - sum(size for size in given if size != -1)
    return _pieces(x, [rest if size == -1 else size for size in given], along)


def _pieces(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x.sliced(axis, slice(*pair)) for pair in ends]


@OPS.add("Slice")
def _slice(_: Builder, __: Attributes, x: Tensor, begin: Tensor, sizes: Tensor) -> Tensor:
    for axis, (start, size) in enumerate(zip(begin.ints(), sizes.ints(), strict=True)):
        x = x.sliced(axis, slice(start, None if size == -1 else start + size))
    return x


@OPS.add("StridedSlice")
def _strided_slice(_: Builder, attributes: Attributes, x: Tensor, *ranges: Tensor) -> Tensor:
    def has(mask: str, place: int) -> bool:
        return bool(attributes[f"{mask}_mask"] >> place & 1)

    entries = list(zip(*(each.ints() for each in ranges), strict=True))
    axis = 0
    for place, (begin, end, step) in enumerate(entries):
        if has("ellipsis", place):
            later = range(place + 1, len(entries))
            axis = x.rank - sum(not has("new_axis", each) for each in later)
        elif has("new_axis", place):
            x, axis = x.expanded(axis), axis + 1
        elif has("shrink_axis", place):
            x = x.at(axis, begin)
        else:
            start, stop = None if has("begin", place) else begin, None if has("end", place) else end
            x, axis = x.sliced(axis, slice(start, stop, step)), axis + 1
    return x


@OPS.add("StridedSliceGrad")
def _strided_slice_grad(builder: Builder, attributes: Attributes, *inputs: Tensor) -> Tensor:
    shape, *ranges, gradient = inputs
    whole = builder.filled(shape.ints(), 0, gradient.dtype)
    builder.assign(_strided_slice(builder, attributes, whole, *ranges), identity, gradient)
    return whole


@OPS.add("OneHot")
def _one_hot(builder: Builder, attributes: Attributes, *inputs: Tensor) -> Tensor:
    indices, depth, on, off = inputs
    axis = attributes["axis"] % (indices.rank + 1)
    wide = np.promote_types(indices.dtype, np.int32)
    places = positions(depth.ints()[0], axis, indices.rank + 1, wide)
    return builder.map(
        lambda index, place, on, off: where(index.cast(wide).equals(place), on, off),
        *(indices.expanded(axis), places, on, off),
    )


@OPS.add("GatherV2")
def _gather(builder: Builder, attributes: Attributes, *inputs: Tensor) -> Tensor:
    table, indices, along = inputs
    axis, shared = along.ints()[0] % table.rank, attributes["batch_dims"]
    shared += indices.rank * (shared < 0)
    own, after = indices.rank - shared, table.rank - axis - 1
    # Both get the axes: those before `axis`, the indices' own, `axis`, and those after it.
    lined_up = indices.expanded(indices.rank, 1 + after).expanded(shared, axis - shared)
    places = positions(table.shape[axis], 0, 1 + after, indices.dtype)
    return _matching_sum(builder, table.expanded(axis, own), lined_up, places, axis + own)


@OPS.add("UnsortedSegmentSum")
def _segment_sum(builder: Builder, _: Attributes, x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    rows = builder.reshape(x, [ids.size, *x.shape[ids.rank :]])
    lined_up = builder.reshape(ids, [ids.size, *[1] * (rows.rank - 1)])
    places = positions(count.ints()[0], 0, 1 + rows.rank, ids.dtype)
    return _matching_sum(builder, rows, lined_up, places, 1)


def _matching_sum(
    builder: Builder, values: Tensor, indices: Tensor, places: Tensor, axis: int
) -> Tensor:
    """The sum along `axis` of the values at which an index equals its place."""
    if (
        math.prod(np.broadcast_shapes(values.shape, indices.shape, places.shape))
        > _MOST_COMPARISONS
    ):
        raise UnsupportedError("a lookup in a large table")
    combine: Combine = "max" if values.dtype == np.bool_ else "add"
    total = builder.reduce(
        combine, [axis], lambda x, i, place: where(i.equals(place), x, 0), values, indices, places
    )
    return total.at(axis, 0)


@OPS.add("Cumsum")
def _cumsum(builder: Builder, attributes: Attributes, x: Tensor, along: Tensor) -> Tensor:
    axis = along.ints()[0] % x.rank
    size = x.shape[axis]
    if x.size * size > _MOST_COMPARISONS:
        raise UnsupportedError("a cumulative sum along a long axis")
    precedes = operator.lt if attributes["exclusive"] else operator.le
    order = np.arange(size)[:: -1 if attributes["reverse"] else 1]
    counts = Tensor.constant(precedes(order[:, None], order)).expanded(2, x.rank - axis - 1)
    terms = x.expanded(axis + 1)
    return builder.reduce("add", [axis], lambda x, c: where(c, x, 0), terms, counts).at(axis, 0)
