"""keras-rl's helpers, for agents of your own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.compat._common.models import clone_of
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.learner.optimizers import new_optimizer
from keras_rl_parallel.replay.statistics import Moments

__all__ = [
    "AdditionalUpdatesOptimizer",
    "WhiteningNormalizer",
    "clone_model",
    "clone_optimizer",
    "get_object_config",
    "get_soft_target_model_updates",
    "huber_loss",
]

Assignment = tuple[Any, Callable[[], Any]]  # A variable, and what computes its next value.


def clone_model(model: keras.Model, custom_objects: dict[str, Any] | None = None) -> keras.Model:
    """A model with the same layers, and with weights of its own that start out equal."""
    with keras.saving.custom_object_scope(custom_objects or {}):
        clone = clone_of(model)
    clone.set_weights(model.get_weights())
    return clone


def clone_optimizer(optimizer: Any) -> keras.Optimizer:
    """One with the same settings that has taken no step. `optimizer` may be a name."""
    return new_optimizer(keras.optimizers.get(optimizer))


def get_soft_target_model_updates(
    target: keras.Model, source: keras.Model, tau: float
) -> list[Assignment]:
    """For `AdditionalUpdatesOptimizer`: they move each of the target's weights by `tau`."""

    def moved(own: Any, other: Any) -> Any:
        return own + tau * (other - own) if "float" in own.dtype else other

    pairs = zip(target.weights, source.weights, strict=True)
    return [(own, functools.partial(moved, own, other)) for own, other in pairs]


def AdditionalUpdatesOptimizer(
    optimizer: Any, additional_updates: Sequence[Assignment]
) -> keras.Optimizer:
    """A clone of the optimizer that also makes these assignments after each of its steps."""
    clone = clone_optimizer(optimizer)
    step = clone.apply

    def apply(*arguments: Any, **keywords: Any) -> None:
        step(*arguments, **keywords)
        for variable, value in additional_updates:
            variable.assign(value())

    vars(clone)["apply"] = apply
    return clone


def get_object_config(o: Any) -> dict[str, Any] | None:
    return None if o is None else {"class_name": type(o).__name__, "config": o.get_config()}


def huber_loss(y_true: Any, y_pred: Any, clip_value: float) -> Any:
    """For each element: half the squared error up to `clip_value`, and linear beyond."""
    size = keras.ops.abs(y_true - y_pred)
    square = keras.ops.minimum(size, clip_value)
    return square * (size - 0.5 * square)


class WhiteningNormalizer:
    """The running `mean` and `std` of arrays of one shape. The latter is at least `eps`."""

    def __init__(self, shape: Sequence[int], eps: float = 1e-2, dtype: Any = np.float64) -> None:
        self.shape, self.eps, self.dtype = tuple(shape), eps, dtype
        self.mean, self.std = np.zeros(shape, dtype), np.ones(shape, dtype)
        self._moments = Moments(ArraySpec(self.shape, "float32"))

    def update(self, x: Any) -> None:
        """Take in one array, or a batch of them."""
        self._moments.add(np.asarray(x, np.float32).reshape(-1, *self.shape))
        self.mean, variance = self._moments.statistics().reshape(2, *self.shape).astype(self.dtype)
        self.std = np.maximum(np.sqrt(variance), self.eps)

    def normalize(self, x: Any) -> Array:
        return (x - self.mean) / self.std

    def denormalize(self, x: Any) -> Array:
        return self.std * x + self.mean
