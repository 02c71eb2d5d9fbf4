"""Copies of TensorFlow variables, in memory that compiled code may write to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.native.memory import aligned_bytes


def unmirrored(variable: Any) -> Any:
    """The variable itself, or a mirrored one's only replica."""
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable


class VariableCopies:
    """A `held` variable's copy has its true value. Any other is copied in and out for a run."""

    def __init__(self, held: Iterable[Any] = ()) -> None:
        self._pairs: dict[int, tuple[Any, Array]] = {}
        for variable in held:
            self.array(variable)
        self._held = dict(self._pairs)
        self._is_ahead = False  # Whether TensorFlow has yet to get the held variables' values.
        self._is_lent = False

    def array(self, variable: Any) -> Array:
        variable = unmirrored(variable)
        if id(variable) not in self._pairs:
            value = variable.numpy()
            array = aligned_bytes(value.nbytes).view(value.dtype).reshape(value.shape)
            array[...] = value
            self._pairs[id(variable)] = variable, array
        return self._pairs[id(variable)][1]

    def is_held(self, variable: Any) -> bool:
        return id(unmirrored(variable)) in self._held

    def value(self, variable: Any) -> Array:
        """A held variable's true value, which the next run may overwrite."""
        return variable.numpy() if self._is_lent else self.array(variable)

    def assign(self, variable: Any, value: Any) -> None:
        """Set a held variable."""
        (array := self.array(variable))[...] = value
        if self._is_lent:
            variable.assign(array.copy())
        else:
            self._is_ahead = True

    @contextlib.contextmanager
    def in_use(self, read: Iterable[Any], written: Iterable[Any]) -> Iterator[None]:
        """For a run that reads and writes these variables, apart from the held ones."""
        self._read(read)
        self._is_ahead = True
        try:
            yield
        finally:
            self._write(written)

    @contextlib.contextmanager
    def in_tensorflow(self) -> Iterator[None]:
        """Within it, the held variables themselves have their true values, and may be assigned."""
        if self._is_lent:
            yield
            return
        held = [variable for variable, _ in self._held.values()]
        if self._is_ahead:
            self._write(held)
        self._is_ahead, self._is_lent = False, True
        try:
            yield
        finally:
            self._is_lent = False
            self._read(held)

    # The plain ops take a third of the time of a variable's own methods.

    def _read(self, variables: Iterable[Any]) -> None:
        for variable in variables:
            value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
            self._pairs[id(variable)][1][...] = value

    def _write(self, variables: Iterable[Any]) -> None:
        for variable in variables:  # A copy, as TensorFlow may keep the array that it is given.
            value = np.array(self._pairs[id(variable)][1])
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
