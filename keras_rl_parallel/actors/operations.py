"""The NumPy forms of Keras's layers, for inference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array

_SELU_ALPHA, _SELU_SCALE = 1.67326324, 1.05070098


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _elu(x: Array, alpha: float = 1.0) -> Array:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def _gelu(x: Array) -> Array:
    """NumPy has no erf. This is Abramowitz and Stegun's 7.1.26, good to 1.5e-7."""
    z = np.abs(x) / math.sqrt(2)
    t = 1 / (1 + 0.3275911 * z)
    series = 1.421413741 + t * (-1.453152027 + t * 1.061405429)
    tail = t * (0.254829592 + t * (-0.284496736 + t * series)) * np.exp(-z * z)
    return 0.5 * (x + np.abs(x) * (1 - tail))


def _softmax(x: Array, axis: int = -1) -> Array:
    exponentials = np.exp(x - x.max(axis=axis, keepdims=True))
    return exponentials / exponentials.sum(axis=axis, keepdims=True)


def _leaky_relu(x: Array, negative_slope: Any = 0.2) -> Array:
    return np.where(x > 0, x, negative_slope * x)


def _dense(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    y = x.dot(kernel) if x.ndim == 2 else x @ kernel
    if bias is not None:
        y += bias
    return y


def _layer_norm(
    x: Array, axes: tuple[int, ...], epsilon: float, gamma: Any = 1.0, beta: Any = 0.0
) -> Array:
    centred = x - x.mean(axis=axes, keepdims=True)
    variance = np.square(centred).mean(axis=axes, keepdims=True)
    return centred / np.sqrt(variance + epsilon) * gamma + beta


def _batch_norm(
    x: Array,
    epsilon: float,
    moving_mean: Array,
    moving_variance: Array,
    gamma: Any = 1.0,
    beta: Any = 0.0,
) -> Array:
    return (x - moving_mean) * (gamma / np.sqrt(moving_variance + epsilon)) + beta


def _windows(
    x: Array, sizes: tuple[int, ...], strides: tuple[int, ...], padding: str, fill: float
) -> Array:
    """From [batch, *places, channels] to [batch, *new places, *sizes, channels]."""
    axes = range(1, 1 + len(sizes))
    if padding == "same":
        spans = zip(x.shape[1:-1], sizes, strides, strict=True)
        extras = [
            max(0, (length - 1) // stride * stride + size - length)
            for length, size, stride in spans
        ]
        widths = [(0, 0), *((extra // 2, extra - extra // 2) for extra in extras), (0, 0)]
        x = np.pad(x, widths, constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(x, sizes, tuple(axes))
    return np.moveaxis(windows[:, *(slice(None, None, s) for s in strides)], 1 + len(sizes), -1)


def _convolve(
    x: Array, strides: tuple[int, ...], padding: str, kernel: Array, bias: Array | None = None
) -> Array:
    windows = _windows(np.ascontiguousarray(x), kernel.shape[:-2], strides, padding, 0)
    matrix = kernel.reshape(-1, kernel.shape[-1])
    y = _dense(windows.reshape(-1, len(matrix)), matrix, bias)
    return y.reshape(*windows.shape[: x.ndim - 1], -1)


def _pool(
    x: Array, is_max: bool, sizes: tuple[int, ...], strides: tuple[int, ...], padding: str
) -> Array:
    axes = tuple(range(-1 - len(sizes), -1))
    if is_max:
        return _windows(x, sizes, strides, padding, -np.inf).max(axis=axes)
    total, count = (_windows(v, sizes, strides, padding, 0).sum(axes) for v in (x, np.ones_like(x)))
    return total / count


def _multi_hot(x: Array, size: int) -> Array:
    hot = np.zeros((len(x), size), np.float32)
    hot[np.arange(len(x))[:, None], x.reshape(len(x), -1).astype(int)] = 1
    return hot


def _one_hot(x: Array, size: int) -> Array:
    return (x[..., None] == np.arange(size)).astype(np.float32)


def _lstm_step(
    x: Array, output: Array, carry: Array, kernel: Array, recurrent_kernel: Array, bias: Array
) -> Array:
    """The next output and the next carry, side by side."""
    units, summed = output.shape[1], _dense(x, kernel, bias) + output.dot(recurrent_kernel)
    gates, new = _sigmoid(summed), np.tanh(summed[:, 2 * units : 3 * units])
    carry = gates[:, units : 2 * units] * carry + gates[:, :units] * new
    return np.concatenate([gates[:, 3 * units :] * np.tanh(carry), carry], axis=1)


def _gru_step(x: Array, state: Array, kernel: Array, recurrent_kernel: Array, bias: Array) -> Array:
    units = state.shape[1]
    now, past = _dense(x, kernel, bias[0]), _dense(state, recurrent_kernel, bias[1])
    gates = _sigmoid(now[:, : 2 * units] + past[:, : 2 * units])
    new = np.tanh(now[:, 2 * units :] + gates[:, units:] * past[:, 2 * units :])
    return new + gates[:, :units] * (state - new)


def _merging(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda *xs: functools.reduce(function, xs)


ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "selu": lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    "gelu": _gelu,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "softmax": _softmax,
}
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **ACTIVATIONS,
    "constant": lambda value: value,
    "dense": _dense,
    "lstm_step": _lstm_step,
    "gru_step": _gru_step,
    "convolve": _convolve,
    "pool": _pool,
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
    "clip": lambda x, top: np.minimum(np.maximum(x, 0), top),
    "reshape": lambda x, shape: x.reshape(len(x), *shape),
    "crop": lambda x, start, end: x[:, start : x.shape[1] - end],
    "permute": lambda x, axes: x.transpose(axes),
    "rescale": lambda x, scale, offset: x * scale + offset,
    "embed": lambda x, embeddings: embeddings[x.astype(int)],
    "multi_hot": _multi_hot,
    "one_hot": _one_hot,
    "concatenate": lambda *xs, axis: np.concatenate(xs, axis),
    "add": _merging(np.add),
    "subtract": _merging(np.subtract),
    "multiply": _merging(np.multiply),
    "divide": _merging(np.divide),
    "maximum": _merging(np.maximum),
    "minimum": _merging(np.minimum),
    "average": lambda *xs: functools.reduce(np.add, xs) / len(xs),
    "mean": np.mean,
    "max": np.max,
    "sum": np.sum,
}
