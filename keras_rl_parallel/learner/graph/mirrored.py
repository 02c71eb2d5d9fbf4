"""Copies of TensorFlow variables, mirrored over a strategy's devices."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.graph.inlining import read, working_ops
from keras_rl_parallel.learner.variable_copies import VariableCopies, by_handle


class MirroredCopies(VariableCopies):
    def __init__(self, held: Iterable[Any], strategy: Any) -> None:
        self._strategy = strategy
        self.devices = strategy.extended.worker_devices
        super().__init__(held)

    def on_replica(self, variable: Any, replica: int) -> Any:
        return self.copy_of(variable).values[replica]

    def captures(self, function: Any, replica: int) -> list[Any]:
        """What a replica runs a traced function with: its own copies in place of the variables."""
        variables = by_handle(function)
        return [
            self.on_replica(variables[id(each)], replica).handle if id(each) in variables else each
            for each in function.captured_inputs
        ]

    @contextlib.contextmanager
    def exchanging(self, function: Any) -> Iterator[None]:
        """Trace the copying in and out of a function's other variables, which may be anywhere."""
        graph, variables = function.graph, by_handle(function)
        written = {t.name for op in working_ops(graph) for t in internals.written_resources(op)}
        others = [
            (variables[id(handle)], inner.name in written)
            for handle, inner in graph.captures
            if id(handle) in variables and not self.is_held(variables[id(handle)])
        ]
        for variable, _ in others:
            for replica in range(len(self.devices)):
                _copy(variable, self.on_replica(variable, replica))
        yield
        for variable, is_written in others:
            if is_written:
                _copy(self.on_replica(variable, 0), variable)

    def _new_copy(self, variable: Any) -> Any:
        with tf.init_scope(), tf.device(self.devices[0]), self._strategy.scope():
            return tf.Variable(variable.numpy(), trainable=False)

    def _value_of(self, copy: Any) -> Array:
        with tf.device(self.devices[0]):
            return np.asarray(read(copy.values[0].handle, copy.dtype))

    def _set(self, copy: Any, value: Any) -> None:
        value = np.array(value, copy.dtype.as_numpy_dtype).reshape(copy.shape)
        for device, own in zip(self.devices, copy.values, strict=True):
            with tf.device(device):
                tf.raw_ops.AssignVariableOp(resource=own.handle, value=value.copy())


def _copy(source: Any, destination: Any) -> None:
    with tf.device(source.device):
        value = read(source.handle, source.dtype)
    with tf.device(destination.device):
        tf.raw_ops.AssignVariableOp(resource=destination.handle, value=value)
