"""The copies of an update's variables that a learner trains, and when the two are made equal."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.networks.weights import components


def by_handle(function: Any) -> dict[int, Any]:
    """The variables that a traced function uses, by the identity of their captured handles."""
    return {id(part.handle): part for each in function.variables for part in components(each)}


class VariableCopies(abc.ABC):
    """A `held` variable's copy has its true value. Any other is copied in and out for a run."""

    def __init__(self, held: Iterable[Any] = ()) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}
        for variable in held:
            self.copy_of(variable)
        self._held = dict(self._pairs)
        self._is_ahead = False  # Whether the held variables have yet to get their copies' values.
        self._is_lent = False

    def copy_of(self, variable: Any) -> Any:
        if id(variable) not in self._pairs:
            self._pairs[id(variable)] = variable, self._new_copy(variable)
        return self._pairs[id(variable)][1]

    def is_held(self, variable: Any) -> bool:
        return id(variable) in self._held

    def value(self, variable: Any) -> Array:
        """A held variable's true value, which the next run may overwrite."""
        return variable.numpy() if self._is_lent else self._value_of(self.copy_of(variable))

    def assign(self, variable: Any, value: Any) -> None:
        """Set a held variable."""
        self._set(self.copy_of(variable), value)
        if self._is_lent:
            self._write([variable])
        else:
            self._is_ahead = True

    @contextlib.contextmanager
    def in_use(self, read: Iterable[Any] = (), written: Iterable[Any] = ()) -> Iterator[None]:
        """For a run that reads and writes these variables, apart from the held ones."""
        self._read(read)
        self._is_ahead = True
        try:
            yield
        finally:
            self._write(written)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Within it, the held variables themselves have their true values, and may be assigned."""
        if self._is_lent:
            yield
            return
        self._catch_up()
        self._is_lent = True
        try:
            yield
        finally:
            self._is_lent = False
            self._read(variable for variable, _ in self._held.values())

    @contextlib.contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Whatever runs within it leaves every variable as it was."""
        self._catch_up()
        others = [each for key, (each, _) in self._pairs.items() if key not in self._held]
        values = [variable.numpy() for variable in others]
        try:
            yield
        finally:
            for variable, value in zip(others, values, strict=True):
                variable.assign(value)
            self._read(variable for variable, _ in self._held.values())
            self._is_ahead = False

    def _catch_up(self) -> None:
        if self._is_ahead:
            self._write(variable for variable, _ in self._held.values())
        self._is_ahead = False

    # The plain ops take a third of the time of a variable's own methods.

    def _read(self, variables: Iterable[Any]) -> None:
        for variable in variables:
            value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
            self._set(self.copy_of(variable), value)

    def _write(self, variables: Iterable[Any]) -> None:
        for variable in variables:  # A copy, as TensorFlow may keep the array that it is given.
            value = self._value_of(self.copy_of(variable)).copy()
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

    @abc.abstractmethod
    def _new_copy(self, variable: Any) -> Any: ...

    @abc.abstractmethod
    def _value_of(self, copy: Any) -> Array: ...

    @abc.abstractmethod
    def _set(self, copy: Any, value: Any) -> None: ...
