"""The instructions for each operation of an expression, on vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from keras_rl_parallel.learner.native.codegen.emitter import FLOAT, Emitter, Value
from keras_rl_parallel.learner.native.tensors import DType

_COMPARISONS = ("<", "<=", "==", "!=")
_INTRINSICS = ("fmuladd", "sqrt", "fabs", "floor", "ceil", "rint", "sin", "cos", "pow")
# The builder's method for floats, for signed integers, and for unsigned ones and booleans.
_METHODS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
}


def stored_type(dtype: DType) -> Any:
    return FLOAT if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def vector_type(dtype: DType, width: int) -> Any:
    return ir.VectorType(ir.IntType(1) if dtype.kind == "b" else stored_type(dtype), width)


def splat(number: float, dtype: DType, width: int) -> Value:
    return vector_type(dtype, width)([number if dtype.kind == "f" else int(number)] * width)


def instruction(
    emitter: Emitter, op: str, source: DType, result: DType, operands: Sequence[Value]
) -> Value:
    """`source` is the type of the last operand."""
    builder, width = emitter.ir, operands[0].type.count
    if op == "select":
        return builder.select(*operands)
    if op == "bitcast":
        return builder.bitcast(operands[0], vector_type(result, width))
    if op == "cast":
        return getattr(builder, _conversion(source, result))(
            operands[0], vector_type(result, width)
        )
    if op in _INTRINSICS:
        return emitter.float_intrinsic(op, *operands)
    x, y = operands
    if op in _COMPARISONS:
        of_floats = builder.fcmp_unordered if op == "!=" else builder.fcmp_ordered
        by_kind = {"f": of_floats, "i": builder.icmp_signed}
        return by_kind.get(source.kind, builder.icmp_unsigned)(op, x, y)
    if op in ("max", "min"):
        pair = (x, y) if op == "max" else (y, x)
        loses = instruction(emitter, "<", source, result, pair)
        is_nan = instruction(emitter, "!=", source, result, (y, y))
        return builder.select(builder.or_(loses, is_nan), y, x)
    if op in ("div", "rem") and source.kind != "f":  # Dividing by 0 would end the process.
        is_zero = builder.icmp_unsigned("==", y, splat(0, source, width))
        y = builder.select(is_zero, splat(1, source, width), y)
    return getattr(builder, _METHODS[op][{"f": 0, "i": 1}.get(source.kind, 2)])(x, y)


def _conversion(source: DType, result: DType) -> str:
    if source.kind == "f":
        return "fptosi" if result.kind == "i" else "fptoui"
    if result.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if source.kind == "b" or source.itemsize < result.itemsize:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if source.itemsize > result.itemsize else "bitcast"
