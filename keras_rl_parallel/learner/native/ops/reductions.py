"""Ops that combine the elements along some axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.learner.native.builder import Builder, Function, identity, positions
from keras_rl_parallel.learner.native.elementary import exp, log
from keras_rl_parallel.learner.native.expressions import is_nan, where
from keras_rl_parallel.learner.native.kernels import LEAST_TO_SPLIT, Combine
from keras_rl_parallel.learner.native.ops.table import Attributes, OpTable
from keras_rl_parallel.learner.native.tensors import Tensor

OPS = OpTable()
_LEAST_FOR_TWO_STAGES = 4096


def _reduce(
    builder: Builder, combine: Combine, axes: Sequence[int], function: Function, x: Tensor
) -> Tensor:
    """A large reduction over rows first reduces each row, on the thread that computed it."""
    axes = [axis % x.rank for axis in axes]
    within_rows = [axis for axis in axes if axis]
    is_large = x.size >= _LEAST_FOR_TWO_STAGES and x.shape[0] >= LEAST_TO_SPLIT
    if is_large and 0 in axes and math.prod(x.shape[axis] for axis in within_rows) > 1:
        rows = builder.reduce(combine, within_rows, function, x)
        return builder.reduce(combine, [0], identity, rows)
    return builder.reduce(combine, axes, function, x)


def _reduction(
    combine: Combine, builder: Builder, attributes: Attributes, x: Tensor, axes: Tensor
) -> Tensor:
    reduced = [axis % x.rank for axis in axes.ints()]
    is_idle = all(x.shape[axis] == 1 for axis in reduced)
    result = x if is_idle else _reduce(builder, combine, reduced, identity, x)
    return result.with_axes(i for i in range(x.rank) if attributes["keep_dims"] or i not in reduced)


_COMBINES: dict[str, Combine] = {
    "Sum": "add",
    "Prod": "mul",
    "Max": "max",
    "Min": "min",
    "Any": "max",
    "All": "min",
}
OPS.update({name: functools.partial(_reduction, combine) for name, combine in _COMBINES.items()})


@OPS.add("Mean")
def _mean(builder: Builder, attributes: Attributes, x: Tensor, axes: Tensor) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes.ints())
    return builder.map(lambda total: total / count, _reduction("add", builder, attributes, x, axes))


@OPS.add("BiasAddGrad")
def _bias_add_grad(builder: Builder, attributes: Attributes, gradient: Tensor) -> Tensor:
    channels = gradient.rank - 1 if attributes["data_format"] == "NHWC" else 1
    others = [axis for axis in range(gradient.rank) if axis != channels]
    return _reduce(builder, "add", others, identity, gradient).with_axes([channels])


@OPS.add("L2Loss")
def _l2_loss(builder: Builder, _: Attributes, x: Tensor) -> Tensor:
    squares = _reduce(builder, "add", range(x.rank), lambda x: x * x, x)
    return builder.map(lambda total: total * 0.5, squares.with_axes([]))


def first_match(builder: Builder, x: Tensor, best: Tensor, places: Tensor, axes: Any) -> Tensor:
    """The lowest of `places` at which `x` is `best`, or is NaN."""
    return builder.reduce(
        "min",
        axes,
        lambda x, best, place: where(x.equals(best) | is_nan(x), place, places.size - 1),
        *(x, best, places),
    )


def _arg_best(
    combine: Combine, builder: Builder, attributes: Attributes, x: Tensor, along: Tensor
) -> Tensor:
    axis = along.ints()[0] % x.rank
    best = builder.reduce(combine, [axis], identity, x)
    first = first_match(builder, x, best, positions(x.shape[axis], axis, x.rank, np.int32), [axis])
    dtype = attributes["output_type"].as_numpy_dtype
    return builder.map(lambda place: place.cast(dtype), first.at(axis, 0))


OPS["ArgMax"] = functools.partial(_arg_best, "max")
OPS["ArgMin"] = functools.partial(_arg_best, "min")


@OPS.add("Softmax")
def _softmax(builder: Builder, _: Attributes, x: Tensor) -> Tensor:
    grown = builder.map(exp, _below_largest(builder, x))
    return builder.map(operator.truediv, grown, builder.reduce("add", [-1], identity, grown))


@OPS.add("LogSoftmax")
def _log_softmax(builder: Builder, _: Attributes, x: Tensor) -> Tensor:
    shifted = _below_largest(builder, x)
    total = builder.map(log, builder.reduce("add", [-1], exp, shifted))
    return builder.map(operator.sub, shifted, total)


def _below_largest(builder: Builder, x: Tensor) -> Tensor:
    return builder.map(operator.sub, x, builder.reduce("max", [-1], identity, x))
