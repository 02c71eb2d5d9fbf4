"""A loop without its buffers, which is all that its code depends on. Equal ones share code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_rl_parallel.learner.native.expressions import Expr
from keras_rl_parallel.learner.native.kernels import Combine, Loop
from keras_rl_parallel.learner.native.tensors import DType, Shape, Tensor


class Step(NamedTuple):
    """An operation on earlier steps. `value` is a load's tensor, or a constant, a float in hex."""

    op: str
    dtype: DType
    args: tuple[int, ...]
    value: Any


class Output(NamedTuple):
    tensor: int
    step: int
    combine: Combine | None


class Axis(NamedTuple):
    size: int
    strides: Shape  # Of each tensor.
    is_reduced: bool
    granule: int  # Of the parts, if the loop is split along it, and otherwise 0.


class LoopPlan(NamedTuple):
    """For each index along the `axes`, all `steps` are computed and then all `outputs` stored."""

    axes: tuple[Axis, ...]
    dtypes: tuple[DType, ...]  # Of each tensor.
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]

    def vector_axis(self, lanes: int) -> Axis:
        """The axis along which vectors take the fewest instructions for each element."""
        totals = {output.tensor for output in self.outputs if output.combine}
        terms = math.prod(axis.size for axis in self.axes if axis.is_reduced)

        def cost(axis: Axis) -> float:
            width = min(axis.size, lanes)
            accesses = sum(
                (1 if stride in (0, 1) else 2 * width) / (terms if tensor in totals else 1)
                for tensor, stride in enumerate(axis.strides)
            )
            across_lanes = 6 / axis.size * axis.is_reduced
            return (accesses + len(self.steps)) / width + across_lanes

        return min(reversed(self.axes), key=cost)


def plan_loop(loop: Loop) -> tuple[LoopPlan, list[Tensor]]:
    """The plan, and the tensors that are its arguments."""
    tensors: dict[Tensor, int] = {}
    steps: dict[Step, int] = {}
    stored: dict[Tensor, int] = {}  # The step whose value each target has by now.

    def step_of(expression: Expr, known: dict[Expr, int]) -> int:
        op, value = expression.op, expression.value
        if op == "load" and value in stored:
            return stored[value]
        if expression not in known:
            if op == "load":
                value = tensors.setdefault(value, len(tensors))
            elif op == "constant" and expression.dtype.kind == "f":
                value = value.hex()
            args = tuple(step_of(each, known) for each in expression.args)
            step = Step(op, expression.dtype, args, value)
            known[expression] = steps.setdefault(step, len(steps))
        return known[expression]

    for store in loop.stores:
        stored[store.target] = step_of(store.value, {})
    kept = {store.target: store.combine for store in loop.stores if store.is_kept}
    outputs = tuple(
        Output(tensors.setdefault(target, len(tensors)), stored[target], combine)
        for target, combine in kept.items()
    )
    dtypes = tuple(tensor.dtype for tensor in tensors)
    return LoopPlan(_axes(loop, [*tensors]), dtypes, tuple(steps), outputs), [*tensors]


def _axes(loop: Loop, tensors: Sequence[Tensor]) -> tuple[Axis, ...]:
    """At least one. Neighbours that all tensors cross evenly become one."""
    axes: list[Axis] = []
    for place, size in enumerate(loop.shape):
        strides = tuple(tensor.strides[place] for tensor in tensors)
        granule = loop.split.granule if place == loop.split_axis else 0
        axis = Axis(size, strides, place in loop.reduced, granule)
        joins = tuple(size * stride for stride in strides), axis.is_reduced, 0
        if axes and not granule and axes[-1][1:] == joins:
            axis = axis._replace(size=size * axes.pop().size)
        axes.append(axis)
    return tuple(axes) or (Axis(1, (0,) * len(tensors), False, 0),)
