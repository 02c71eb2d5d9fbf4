"""Networks' weights as one flat vector, which is cheap to fetch, send and keep."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """The weights of all of an agent's networks after so many updates; the policy's come first."""

    weights: Array
    updates: int


def flatten(tensors: Sequence[Any]) -> tf.Tensor:
    return tf.concat([tf.cast(tf.reshape(tensor, [-1]), tf.float32) for tensor in tensors], axis=0)


def unflatten(flat: tf.Tensor, like: Sequence[Any]) -> list[tf.Tensor]:
    parts = tf.split(flat, [math.prod(tensor.shape) for tensor in like])
    return [tf.reshape(part, tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def current_value(variable: keras.Variable) -> Array:
    """Works in any scope, also for a variable that another strategy mirrors."""
    return getattr(variable.value, "values", [variable.value])[0].numpy()


def read_weights(variables: Sequence[keras.Variable]) -> Array:
    return np.hstack([np.zeros(0), *(np.ravel(v.numpy()) for v in variables)], dtype=np.float32)


def write_weights(variables: Sequence[keras.Variable], flat: Array) -> None:
    """Assign from the front of `flat`, so that a snapshot can fill the policy alone."""
    offset = 0
    for variable in variables:
        size = math.prod(variable.shape)
        variable.assign(flat[offset : offset + size].reshape(variable.shape).astype(variable.dtype))
        offset += size
