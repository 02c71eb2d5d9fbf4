"""Copies of TensorFlow variables, in memory that compiled code may write to."""

from __future__ import annotations

from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.learner.native.memory import aligned_bytes
from keras_rl_parallel.learner.variable_copies import VariableCopies


class ArrayCopies(VariableCopies):
    def _new_copy(self, variable: Any) -> Array:
        value = variable.numpy()
        array = aligned_bytes(value.nbytes).view(value.dtype).reshape(value.shape)
        array[...] = value
        return array

    def _value_of(self, copy: Array) -> Array:
        return copy

    def _set(self, copy: Array, value: Any) -> None:
        copy[...] = value
