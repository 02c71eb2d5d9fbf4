"""Calls a traced TensorFlow function on NumPy arrays, at the least cost for each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import suppressed_logging, tf


class TracedCall:
    """A function of some arrays, traced once for any size of batch. Its variables stay current."""

    def __init__(
        self, function: Callable[..., Any], examples: Sequence[Array], *, uses_xla: bool
    ) -> None:
        specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in examples]
        with suppressed_logging():  # It warns of retracing, as every model's has the same code.
            traced = tf.function(function, autograph=False, jit_compile=uses_xla)
            self.concrete = traced.get_concrete_function(*specs)
        self._call, self._captured = self.concrete.inference_fn, self.concrete.captured_inputs
        self._outputs = self.concrete.structured_outputs

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """Its outputs in the order of `tf.nest.flatten`."""
        outputs = self._call.call_flat(*map(tf.constant, arrays), *self._captured)
        return [each.numpy() for each in outputs]

    def structured(self, outputs: Sequence[Any]) -> Any:
        is_single = isinstance(self._outputs, tf.Tensor)
        return outputs[0] if is_single else tf.nest.pack_sequence_as(self._outputs, outputs)
