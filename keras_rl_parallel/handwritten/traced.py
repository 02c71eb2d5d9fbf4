"""Calls a traced TensorFlow function on NumPy arrays, at the least cost for each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from keras_rl_parallel.actors.programs import nodes_of
from keras_rl_parallel.common import internals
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
        self._call = internals.direct_call(self.concrete, _executor_for(self.concrete))
        outputs = self.concrete.structured_outputs
        self._places = tf.nest.pack_sequence_as(outputs, range(len(tf.nest.flatten(outputs))))

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """Its outputs in the order of `tf.nest.flatten`."""
        return [each.numpy() for each in self._call(arrays) or ()]

    def structured(self, outputs: Sequence[Any]) -> Any:
        return _filled(self._places, outputs)


def _executor_for(concrete: Any) -> str:
    """Handing small ops to other threads takes longer than they do, above all on busy cores."""
    ops = {node.op for node in nodes_of(concrete.graph.as_graph_def())}
    has_branches = any(op.endswith(("If", "While", "Case", "PyFunc")) for op in ops)
    is_on_cpu = len({each.device_type for each in tf.config.list_logical_devices()}) == 1
    has_one_device = len({each.device for each in concrete.captured_inputs}) <= 1
    return "SINGLE_THREADED_EXECUTOR" if is_on_cpu and has_one_device and not has_branches else ""


def _filled(places: Any, values: Sequence[Any]) -> Any:
    if type(places) is int:
        return values[places]
    if isinstance(places, dict):
        return {key: _filled(place, values) for key, place in places.items()}
    parts = [_filled(place, values) for place in places]
    return getattr(places, "_make", type(places))(parts)
