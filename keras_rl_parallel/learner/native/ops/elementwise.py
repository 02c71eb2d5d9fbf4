"""Ops that compute each element from the same element of their inputs."""

from __future__ import annotations

import functools
import math
import operator

from keras_rl_parallel.learner.native.builder import Builder, Function
from keras_rl_parallel.learner.native.elementary import (
    erfc,
    exp,
    expm1,
    log,
    log1p,
    sigmoid,
    softplus,
    tanh,
)
from keras_rl_parallel.learner.native.expressions import Expr, is_nan, maximum, minimum, where
from keras_rl_parallel.learner.native.ops.table import Attributes, Op, OpTable
from keras_rl_parallel.learner.native.tensors import Tensor, UnsupportedError

_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = 1.6732632423543772 * _SELU_SCALE


def _square(x: Expr) -> Expr:
    return x * x


def _floor_mod(x: Expr, y: Expr) -> Expr:
    rest = x.apply("rem", y)
    return where(rest.differs(0) & (rest < 0).differs(y < 0), rest + y, rest)


def _floor_div(x: Expr, y: Expr) -> Expr:
    return (x / y).apply("floor") if x.dtype.kind == "f" else (x - _floor_mod(x, y)) / y


def _power(x: Expr, y: Expr) -> Expr:
    if y.op == "constant" and y.value in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(y.value))
    if x.dtype.kind != "f":
        raise UnsupportedError("a power of integers")
    return x.apply("pow", y)


# An op that ends in "Grad" takes the gradient and the forward op's input `x` or output `y`.
_FUNCTIONS: dict[str, Function] = {
    "Abs": abs,
    "Add": operator.add,
    "AddN": lambda *terms: functools.reduce(operator.add, terms),
    "AddV2": operator.add,
    "Atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "Ceil": lambda x: x.apply("ceil"),
    "Cos": lambda x: x.apply("cos"),
    "DivNoNan": lambda x, y: where(y.equals(0), 0, x / y),
    "Elu": lambda x: where(x < 0, expm1(x), x),
    "EluGrad": lambda g, y: where(y < 0, g * (y + 1), g),
    "Equal": Expr.equals,
    "Erf": lambda x: 1 - erfc(x),
    "Erfc": erfc,
    "Exp": exp,
    "Expm1": expm1,
    "Floor": lambda x: x.apply("floor"),
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "IsFinite": lambda x: abs(x) < math.inf,
    "IsInf": lambda x: abs(x).equals(math.inf),
    "IsNan": is_nan,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Log": log,
    "Log1p": log1p,
    "LogicalAnd": operator.and_,
    "LogicalNot": operator.invert,
    "LogicalOr": operator.or_,
    "Maximum": maximum,
    "Minimum": minimum,
    "Mul": operator.mul,
    "MulNoNan": lambda x, y: where(y.equals(0), 0, x * y),
    "Neg": operator.neg,
    "NotEqual": Expr.differs,
    "Pow": _power,
    "RealDiv": operator.truediv,
    "Reciprocal": lambda x: 1 / x,
    "ReciprocalGrad": lambda y, g: -g * y * y,
    "Relu": lambda x: maximum(x, 0),
    "Relu6": lambda x: minimum(maximum(x, 0), 6),
    "Relu6Grad": lambda g, x: where((x > 0) & (x < 6), g, 0),
    "ReluGrad": lambda g, x: where(x > 0, g, 0),
    "Round": lambda x: x.apply("rint") if x.dtype.kind == "f" else x,
    "Rsqrt": lambda x: 1 / x.apply("sqrt"),
    "RsqrtGrad": lambda y, g: g * -0.5 * y * y * y,
    "SelectV2": where,
    "Selu": lambda x: where(x < 0, expm1(x) * _SELU_FLOOR, x * _SELU_SCALE),
    "SeluGrad": lambda g, y: g * where(y < 0, y + _SELU_FLOOR, _SELU_SCALE),
    "Sigmoid": sigmoid,
    "SigmoidGrad": lambda y, g: g * y * (1 - y),
    "Sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "Sin": lambda x: x.apply("sin"),
    "Softplus": softplus,
    "SoftplusGrad": lambda g, x: g * sigmoid(x),
    "Softsign": lambda x: x / (abs(x) + 1),
    "SoftsignGrad": lambda g, x: g / _square(abs(x) + 1),
    "Sqrt": lambda x: x.apply("sqrt"),
    "SqrtGrad": lambda y, g: g * 0.5 / y,
    "Square": _square,
    "SquaredDifference": lambda x, y: _square(x - y),
    "Sub": operator.sub,
    "Tanh": tanh,
    "TanhGrad": lambda y, g: g * (1 - y * y),
}


def _mapped(function: Function) -> Op:
    return lambda builder, _, *inputs: builder.map(function, *inputs)


OPS = OpTable({name: _mapped(function) for name, function in _FUNCTIONS.items()})


@OPS.add("Cast")
def _cast(builder: Builder, attributes: Attributes, x: Tensor) -> Tensor:
    dtype = attributes["DstT"].as_numpy_dtype
    return x if x.dtype == dtype else builder.map(lambda x: x.cast(dtype), x)


@OPS.add("BiasAdd")
def _bias_add(builder: Builder, attributes: Attributes, x: Tensor, bias: Tensor) -> Tensor:
    is_last = attributes["data_format"] == "NHWC"
    return builder.map(operator.add, x, bias if is_last else bias.expanded(1, x.rank - 2))


@OPS.add("LeakyRelu")
def _leaky_relu(builder: Builder, attributes: Attributes, x: Tensor) -> Tensor:
    return _leaky_relu_grad(builder, attributes, x, x)


@OPS.add("LeakyReluGrad")
def _leaky_relu_grad(builder: Builder, attributes: Attributes, g: Tensor, x: Tensor) -> Tensor:
    return builder.map(lambda g, x: where(x > 0, g, g * attributes["alpha"]), g, x)


@OPS.add("Select")
def _select(builder: Builder, _: Attributes, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Unlike SelectV2, it lines a shorter condition up with the first axes."""
    return builder.map(where, condition.expanded(condition.rank, x.rank - condition.rank), x, y)
