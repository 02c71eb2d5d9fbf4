"""A Keras model's forward pass in NumPy: far quicker for a few observations, and no TensorFlow."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _elu(x: Array) -> Array:
    return np.maximum(x, 0) + np.expm1(np.minimum(x, 0))


def _softmax(x: Array) -> Array:
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def _leaky_relu(x: Array, negative_slope: float = 0.2) -> Array:
    return np.where(x > 0, x, negative_slope * x)


def _dense(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    y = x.dot(kernel)
    if bias is not None:
        y += bias
    return y


def _layer_norm(
    x: Array, axes: tuple[int, ...], epsilon: float, gamma: Any = 1.0, beta: Any = 0.0
) -> Array:
    centred = x - x.mean(axis=axes, keepdims=True)
    variance = np.square(centred).mean(axis=axes, keepdims=True)
    return centred / np.sqrt(variance + epsilon) * gamma + beta


ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softmax": _softmax,
}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **ACTIVATIONS,
    "dense": _dense,
    "layer_norm": _layer_norm,
    "reshape": lambda x, shape: x.reshape(len(x), *shape),
    "rescale": lambda x, scale, offset: x * scale + offset,
    "one_hot": lambda x, size: (x.reshape(-1, 1) == np.arange(size)).astype(np.float32),
    "concatenate": lambda *xs, axis: np.concatenate(xs, axis),
    "add": lambda *xs: functools.reduce(np.add, xs),
}


@dataclasses.dataclass(frozen=True)
class Operation:
    """One call. Value 0 is the observations, and value i + 1 is the result of operation i."""

    function: str
    inputs: tuple[int, ...]
    options: dict[str, Any]
    weights: dict[str, tuple[int, tuple[int, ...]]]  # Offset in the flat weights, and shape.


@dataclasses.dataclass(frozen=True)
class Program:
    operations: tuple[Operation, ...]
    output: int
    weight_count: int


@dataclasses.dataclass(frozen=True)
class Policy:
    """A program with its weights, as sent to actors."""

    program: Program
    weights: Array

    def compile(self) -> Callable[[Array], Array]:
        """Return the function from a batch of observations to the model's outputs."""
        calls = [(self._bind(op), op.inputs) for op in self.program.operations]
        output = self.program.output

        def forward(observations: Array) -> Array:
            values = [observations.astype(np.float32, copy=False)]
            for function, inputs in calls:
                values.append(function(*[values[i] for i in inputs]))
            return values[output]

        return forward

    def _bind(self, operation: Operation) -> Callable[..., Array]:
        weights = {
            name: self.weights[offset : offset + math.prod(shape)].reshape(shape)
            for name, (offset, shape) in operation.weights.items()
        }
        return functools.partial(_FUNCTIONS[operation.function], **operation.options, **weights)
