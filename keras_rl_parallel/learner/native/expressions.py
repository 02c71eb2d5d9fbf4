"""Expressions: what a loop computes for one element.

None of them computes an address, so no value in the data can make a kernel leave its buffers.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from keras_rl_parallel.learner.native.tensors import DType, Tensor, UnsupportedError


@dataclasses.dataclass(frozen=True, eq=False)
class Expr:
    """An operation on others. `value` is the tensor of a "load", or the number of a "constant"."""

    op: str
    dtype: DType
    args: tuple[Expr, ...] = ()
    value: Any = None

    def __post_init__(self) -> None:
        if self.dtype.kind not in "biu" and self.dtype != np.float32:
            raise UnsupportedError(f"numbers in {self.dtype}")

    def apply(self, op: str, *others: Operand, dtype: Any = None) -> Expr:
        """An operation of `codegen.instructions`, on operands of one type."""
        args = (self, *map(self.like, others))
        return Expr(op, self.dtype if dtype is None else np.dtype(dtype), args)

    def like(self, other: Operand) -> Expr:
        """A number as a constant of this expression's type."""
        return other if isinstance(other, Expr) else constant(other, self.dtype)

    def cast(self, dtype: Any) -> Expr:
        if dtype == self.dtype:
            return self
        return self.differs(0) if dtype == np.bool_ else self.apply("cast", dtype=dtype)

    def bitcast(self, dtype: Any) -> Expr:
        return self.apply("bitcast", dtype=dtype)

    def equals(self, other: Operand) -> Expr:
        return self.apply("==", other, dtype=bool)

    def differs(self, other: Operand) -> Expr:
        return self.apply("!=", other, dtype=bool)

    def __lt__(self, other: Operand) -> Expr:
        return self.apply("<", other, dtype=bool)

    def __le__(self, other: Operand) -> Expr:
        return self.apply("<=", other, dtype=bool)

    def __gt__(self, other: Operand) -> Expr:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Expr:
        return self.like(other) <= self

    def __add__(self, other: Operand) -> Expr:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self.apply("sub", other)

    def __rsub__(self, other: Operand) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Expr:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        return self.apply("div", other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return self * -1

    def __abs__(self) -> Expr:
        return self.apply("fabs") if self.dtype.kind == "f" else where(self < 0, 0 - self, self)

    def __and__(self, other: Operand) -> Expr:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Expr:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Expr:
        return self.apply("xor", other)

    def __invert__(self) -> Expr:
        return self.equals(False)

    def __lshift__(self, bits: int) -> Expr:
        return self.apply("shl", bits)

    def __rshift__(self, bits: int) -> Expr:
        return self.apply("shr", bits)


Operand = Expr | float


def constant(number: Any, dtype: Any) -> Expr:
    return Expr("constant", np.dtype(dtype), value=np.asarray(number).astype(dtype).item())


def load(tensor: Tensor) -> Expr:
    if tensor.buffer.value is not None and not any(tensor.strides) and tensor.size:
        return constant(tensor.buffer.value[tensor.offset], tensor.dtype)
    return Expr("load", tensor.dtype, value=tensor)


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    typed = if_true if isinstance(if_true, Expr) else if_false
    assert isinstance(typed, Expr)
    return Expr("select", typed.dtype, (condition, typed.like(if_true), typed.like(if_false)))


def is_nan(x: Expr) -> Expr:
    return x.differs(x)


def maximum(x: Expr, y: Operand) -> Expr:
    """The larger one, or NaN if either is, so that divergence shows."""
    return where((x < y) | is_nan(y), y, x) if isinstance(y, Expr) else where(x < y, y, x)


def minimum(x: Expr, y: Operand) -> Expr:
    return where((x > y) | is_nan(y), y, x) if isinstance(y, Expr) else where(x > y, y, x)


def multiply_add(x: Expr, y: Operand, z: Operand) -> Expr:
    """`x * y + z` of floats, in one instruction where the processor has it."""
    return x.apply("fmuladd", y, z)
