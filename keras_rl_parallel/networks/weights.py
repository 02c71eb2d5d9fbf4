"""Networks' weights as one flat vector, which is cheap to fetch, send and keep."""

from __future__ import annotations

import contextlib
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


def components(variable: Any) -> list[Any]:
    """A TensorFlow variable itself, or a mirrored one's replicas."""
    is_mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return list(variable.values) if is_mirrored else [variable]


def beside(variables: Sequence[keras.Variable]) -> contextlib.AbstractContextManager[None]:
    """The variables' device. TensorFlow would otherwise work on the first GPU."""
    return tf.device(components(variables[0].value)[0].device if variables else None)


def current_value(variable: keras.Variable) -> Array:
    """Works in any scope, also for a variable that another strategy mirrors."""
    with beside([variable]):
        return components(variable.value)[0].numpy()


def read_weights(variables: Sequence[keras.Variable]) -> Array:
    with beside(variables):
        parts = [np.ravel(variable.numpy()) for variable in variables]
    return np.hstack([np.zeros(0), *parts], dtype=np.float32)


def write_weights(variables: Sequence[keras.Variable], flat: Array) -> None:
    """Assign from the front of `flat`, so that a snapshot can fill the policy alone."""
    offset = 0
    with beside(variables):
        for variable in variables:
            part = flat[offset : (offset := offset + math.prod(variable.shape))]
            variable.assign(part.reshape(variable.shape).astype(variable.dtype))
