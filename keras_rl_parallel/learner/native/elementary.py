"""Elementary functions of float32, from arithmetic alone, so that they run on whole vectors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from keras_rl_parallel.learner.native.expressions import (
    Expr,
    maximum,
    minimum,
    multiply_add,
    where,
)

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_ROUNDER = 1.5 * 2**_MANTISSA_BITS  # Adding it leaves the nearest integer in the lowest bits.
_SHORT_LN2 = round(math.log(2) * 2**12) / 2**12  # Its multiples are exact.
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_ERFC_VANISHES = 10.0


def exp(x: Expr) -> Expr:
    return _exponentials(x)[0]


def expm1(x: Expr) -> Expr:
    return _exponentials(x)[1]


def _exponentials(x: Expr) -> tuple[Expr, Expr]:
    """exp(x) and exp(x) - 1, from x = n ln 2 + r and the series of exp(r)."""
    x = minimum(maximum(x, -104), 89)
    rounded = multiply_add(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = multiply_add(n, _SHORT_LN2 - math.log(2), multiply_add(n, -_SHORT_LN2, x))
    series = r * _polynomial(r, [1 / math.factorial(power) for power in range(1, 8)])
    power = rounded.bitcast(np.int32) - _bits(_ROUNDER)
    half = power >> 1  # 2**n alone may be out of range where the result is not.
    whole = (series + 1) * _two_to(half) * _two_to(power - half)
    return whole, where(n.equals(0), series, whole - 1)


def log(x: Expr) -> Expr:
    """From x = m 2**n with m near 1, and the series of 2 atanh((m - 1) / (m + 1))."""
    bits = x.bitcast(np.int32)
    n = (bits - _bits(math.sqrt(0.5))) >> _MANTISSA_BITS
    m = (bits - (n << _MANTISSA_BITS)).bitcast(np.float32)
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / odd for odd in range(1, 11, 2)])
    usual = multiply_add(n.cast(np.float32), math.log(2), series)
    near_zero = where(x < 0, x.like(math.nan), -math.inf)
    return where(x < _SMALLEST_NORMAL, near_zero, where(x < math.inf, usual, x))


def log1p(x: Expr) -> Expr:
    total = x + 1
    is_itself = total.equals(1) | total.equals(math.inf)
    return where(is_itself, x, log(total) * (x / (total - 1)))  # The ratio undoes the rounding.


def tanh(x: Expr) -> Expr:
    grown = expm1(minimum(x, 10) * 2)
    return grown / (grown + 2)


def sigmoid(x: Expr) -> Expr:
    return 1 / (exp(-x) + 1)


def softplus(x: Expr) -> Expr:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def erfc(x: Expr) -> Expr:
    size = minimum(abs(x), _ERFC_VANISHES)
    t = 2 / (size + 2)
    tail = t * exp(_polynomial(t - 0.5, _erfc_coefficients()) - size * size)
    return where(x < 0, 2 - tail, tail)


@functools.cache
def _erfc_coefficients() -> list[float]:
    """A fit of log(erfc(x) / t) + x**2, which is smooth in t = 2 / (x + 2)."""
    t = np.linspace(2 / (_ERFC_VANISHES + 2), 1, 200)
    x = 2 / t - 2
    smooth = np.log([*map(math.erfc, x)] / t) + x**2
    return [*map(float, np.polynomial.polynomial.polyfit(t - 0.5, smooth, 10))]


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _two_to(power: Expr) -> Expr:
    return ((power + _EXPONENT_BIAS) << _MANTISSA_BITS).bitcast(np.float32)


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))
