"""The code of a loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from keras_rl_parallel.learner.native.codegen.emitter import Emitter, Value
from keras_rl_parallel.learner.native.codegen.instructions import (
    instruction,
    splat,
    stored_type,
    vector_type,
)
from keras_rl_parallel.learner.native.codegen.loop_plan import Axis, LoopPlan, Output
from keras_rl_parallel.learner.native.codegen.target import Target
from keras_rl_parallel.learner.native.tensors import DType

_TOTALS_IN_FLIGHT = 4  # Each addition waits for the last, so a reduction keeps several vectors.
Values = Sequence[Value]


def emit_loop(plan: LoopPlan, module: Any, name: str, target: Target) -> None:
    _LoopCode(plan, Emitter(module, name), target.lanes).emit()


class _LoopCode:
    """Kept axes are the outer loops, and reduced ones the inner. `at` points into each tensor."""

    def __init__(self, plan: LoopPlan, emitter: Emitter, lanes: int) -> None:
        self._plan, self._emitter, self._lanes = plan, emitter, lanes
        self._vector = plan.vector_axis(lanes)
        others = [axis for axis in plan.axes if axis is not self._vector]
        self._kept = [axis for axis in others if not axis.is_reduced]
        self._reduced = [axis for axis in others if axis.is_reduced]
        self._totals = [output for output in plan.outputs if output.combine]

    def emit(self) -> None:
        types = map(stored_type, self._plan.dtypes)
        at = [self._emitter.tensor_argument(*each) for each in enumerate(types)]
        inner = self._reduce_across_lanes if self._vector.is_reduced else self._keep_lanes
        self._nest(self._kept, inner, at, [])
        self._emitter.ir.ret_void()

    def _keep_lanes(self, at: Values, _: Values) -> Values:
        def vector(width: int, at: Values, _: Values) -> Values:
            element = functools.partial(self._elements, width)
            self._store_totals(at, self._nest(self._reduced, element, at, self._starts(width)))
            return []

        start: Value = None
        for width in self._widths():
            start, _ = self._along(
                self._vector, functools.partial(vector, width), at, [], start, width
            )
        return []

    def _reduce_across_lanes(self, at: Values, _: Values) -> Values:
        def row(at: Values, totals: Values) -> Values:
            start: Value = None
            for width in self._widths():
                element = functools.partial(self._elements, width)
                start, found = self._along(
                    self._vector, element, at, self._starts(width), start, width
                )
                totals = [
                    self._combined(output, total, self._across(output, vector))
                    for output, total, vector in zip(self._totals, totals, found, strict=True)
                ]
            return totals

        self._store_totals(at, self._nest(self._reduced, row, at, self._starts(1)))
        return []

    def _widths(self) -> list[int]:
        """Vectors of these widths cover the vector axis, or any part of it, one after another."""
        axis = self._vector
        usual = min(self._lanes, axis.granule or self._lanes)
        wide = self._lanes * _TOTALS_IN_FLIGHT
        widths, left = [], axis.size
        for width in [wide, usual] if self._totals else [usual]:
            if left >= width:
                widths.append(width)
                left = left if axis.granule else left % width
        return [*widths, tail] if (tail := axis.size % usual) else widths

    def _nest(
        self, axes: Sequence[Axis], inner: Callable[..., Values], at: Values, carried: Values
    ) -> Values:
        if not axes:
            return inner(at, carried)
        return self._along(axes[0], functools.partial(self._nest, axes[1:], inner), at, carried)[1]

    def _along(
        self,
        axis: Axis,
        inner: Callable[..., Values],
        at: Values,
        carried: Values,
        start: Value = None,
        step: int = 1,
    ) -> tuple[Value, Values]:
        emitter = self._emitter

        def body(index: Value, *carried: Value) -> Values:
            pairs = zip(at, axis.strides, strict=True)
            return inner([emitter.moved(p, index, n) if n else p for p, n in pairs], carried)

        first, stop = emitter.parameters[1:3] if axis.granule else (0, axis.size)
        start = first if start is None else start
        if not axis.granule and axis.size - start < 2 * step:
            return start + step, body(start, *carried)
        end, *results = emitter.loop(start, stop, body, *carried, step=step)
        return end if axis.granule else axis.size - (axis.size - start) % step, results

    def _elements(self, width: int, at: Values, totals: Values) -> Values:
        """Compute one vector of elements, store it, and add it to the totals."""
        emitter, steps = self._emitter, self._plan.steps
        values: list[Value] = []
        for op, dtype, args, value in steps:
            if op == "constant":
                number = float.fromhex(value) if dtype.kind == "f" else value
                values.append(splat(number, dtype, width))
            elif op == "load":
                loaded = emitter.load(at[value], width, self._vector.strides[value])
                is_bool = dtype.kind == "b"
                values.append(
                    emitter.ir.trunc(loaded, vector_type(dtype, width)) if is_bool else loaded
                )
            else:
                operands = [values[each] for each in args]
                values.append(instruction(emitter, op, steps[args[-1]].dtype, dtype, operands))
        for output in self._plan.outputs:
            if not output.combine:
                self._store(output, at, values[output.step])
        results = []
        for output, total in zip(self._totals, totals, strict=True):
            step = steps[output.step]
            if (output.combine, step.op, step.dtype.kind) == ("add", "mul", "f"):
                factors = [values[each] for each in step.args]
                results.append(emitter.float_intrinsic("fmuladd", *factors, total))
            else:
                results.append(self._combined(output, total, values[output.step]))
        return results

    def _starts(self, width: int) -> Values:
        dtypes = [self._plan.dtypes[output.tensor] for output in self._totals]
        pairs = zip(self._totals, dtypes, strict=True)
        return [splat(_neutral(output, dtype), dtype, width) for output, dtype in pairs]

    def _combined(self, output: Output, x: Value, y: Value) -> Value:
        dtype = self._plan.dtypes[output.tensor]
        return instruction(self._emitter, str(output.combine), dtype, dtype, (x, y))

    def _across(self, output: Output, vector: Value) -> Value:
        """A vector's lanes combined into one."""
        if (width := vector.type.count) == 1:
            return vector
        piece = 1 if width % 2 else width // 2
        lanes = [range(start, start + piece) for start in range(0, width, piece)]
        pieces = [self._emitter.shuffle(vector, vector, each) for each in lanes]
        return self._across(
            output, functools.reduce(functools.partial(self._combined, output), pieces)
        )

    def _store_totals(self, at: Values, totals: Values) -> None:
        for output, total in zip(self._totals, totals, strict=True):
            self._store(output, at, total)

    def _store(self, output: Output, at: Values, vector: Value) -> None:
        if (dtype := self._plan.dtypes[output.tensor]).kind == "b":
            vector = self._emitter.ir.zext(
                vector, ir.VectorType(stored_type(dtype), vector.type.count)
            )
        self._emitter.store(vector, at[output.tensor], self._vector.strides[output.tensor])


def _neutral(output: Output, dtype: DType) -> float:
    """The value that changes no total."""
    lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"add": 0, "mul": 1, "max": lowest, "min": highest}[str(output.combine)]
