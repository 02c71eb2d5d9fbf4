"""Copies a traced graph's ops into the graph that is being built, to run on other inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import tf

BRANCH_OPS = ("If", "StatelessIf")
_NOT_COPIED = ("Placeholder", "Const", "NoOp")
_PRODUCTS = ("MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D", "While", "StatelessWhile")

Values = dict[str, Any]  # From the name of a traced graph's tensor to what stands for it.


def working_ops(graph: Any) -> list[Any]:
    """In the order in which they were traced, but each after its inputs.

    The two differ for a loop, whose gradient later gives it further inputs.
    """
    ordered: dict[Any, None] = {}

    def add(op: Any) -> None:
        if op not in ordered:
            for tensor in op.inputs:
                add(tensor.op)
            ordered[op] = None

    for op in graph.get_operations():
        add(op)
    return [op for op in ordered if op.type not in _NOT_COPIED]


def nested_ops(op: Any) -> Iterator[Any]:
    """The op, and for a branch all ops within it."""
    yield op
    for branch in internals.branches_of(op) if op.type in BRANCH_OPS else ():
        for inner in working_ops(branch):
            yield from nested_ops(inner)


def bound_to(graph: Any, inputs: Sequence[Any]) -> Values:
    return {own.name: given for own, given in zip(graph.inputs, inputs, strict=True)}


def value_of(tensor: Any, values: Values) -> Any:
    """A constant is made anew for each use, as XLA must see it where it is a shape or an axis."""
    return _copy(tensor.op, [])[0] if tensor.op.type == "Const" else values[tensor.name]


@dataclasses.dataclass(frozen=True)
class Inliner:
    """Copies ops, without their devices.

    XLA takes a branch on a GPU by sending the condition to the host and waiting for it. So a branch
    can be predicated instead: both sides run, and the condition selects what is kept.
    """

    predicates_branches: bool = False
    keeps_costly_branches: bool = False  # Those with matrix products.

    def call(self, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        """`inputs` are the graph's arguments and then its captures."""
        values = bound_to(graph, inputs)
        self.copy(working_ops(graph), values)
        return [value_of(output, values) for output in graph.outputs]

    def call_if(self, condition: Any, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        """Call it in any case, and undo its changes to variables unless the condition holds."""
        written = {t.name for op in working_ops(graph) for t in internals.written_resources(op)}
        variables = [
            (given, dtype)
            for own, given in zip(graph.inputs, inputs, strict=True)
            if own.name in written and (dtype := internals.variable_dtype(own))
        ]
        before = [read(*variable) for variable in variables]
        outputs = self.call(graph, inputs)
        for (handle, dtype), old in zip(variables, before, strict=True):
            kept = tf.where(condition, read(handle, dtype), old)
            tf.raw_ops.AssignVariableOp(resource=handle, value=kept)
        return outputs

    def copy(self, ops: Iterable[Any], values: Values) -> None:
        """Adds the ops' outputs to `values`."""
        for op in ops:
            inputs = [value_of(tensor, values) for tensor in op.inputs]
            copy: Callable[..., list[Any]] = self._predicate if self._predicates(op) else _copy
            values.update(zip((t.name for t in op.outputs), copy(op, inputs), strict=True))

    def _predicates(self, op: Any) -> bool:
        if not self.predicates_branches or op.type not in BRANCH_OPS:
            return False
        is_costly = self.keeps_costly_branches and any(o.type in _PRODUCTS for o in nested_ops(op))
        shapes = (output.shape for output in op.outputs if output.dtype != tf.variant)
        is_plain = sum(shape.is_fully_defined() for shape in shapes) == len(op.outputs)
        return is_plain and not is_costly

    def _predicate(self, op: Any, inputs: list[Any]) -> list[Any]:
        condition, (then, otherwise) = tf.cast(inputs[0], tf.bool), internals.branches_of(op)
        taken = self.call_if(condition, then, inputs[1:])
        other = self.call_if(~condition, otherwise, inputs[1:])
        return [tf.where(condition, *pair) for pair in zip(taken, other, strict=True)]


def read(handle: Any, dtype: Any) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def _copy(op: Any, inputs: list[Any]) -> list[Any]:
    graph = internals.current_graph()
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    if any(value.HasField("func") or value.list.func for value in attributes.values()):
        internals.share_functions(op.graph, graph)
    dtypes = [output.dtype for output in op.outputs]
    outputs = graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attributes).outputs
    for output, original in zip(outputs, op.outputs, strict=True):
        output.set_shape(original.shape)
    return list(outputs)
