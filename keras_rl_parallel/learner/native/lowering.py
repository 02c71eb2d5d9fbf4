"""Turns a traced TensorFlow function into kernels: its calls, branches, variables and ops."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner.native.builder import Builder, identity
from keras_rl_parallel.learner.native.kernels import Kernel
from keras_rl_parallel.learner.native.ops import OPS, arrays
from keras_rl_parallel.learner.native.tensors import Buffer, Tensor, UnsupportedError
from keras_rl_parallel.learner.variable_copies import by_handle

_ASSIGNMENTS = {
    "AssignVariableOp": lambda _, new: new,
    "AssignAddVariableOp": operator.add,
    "AssignSubVariableOp": operator.sub,
}
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf")
_IGNORED = ("NoOp", "Assert")  # XLA drops assertions too.


class Lowered(NamedTuple):
    """A function as kernels in order. `variables` are the TensorFlow variables that they use."""

    kernels: list[Kernel]
    inputs: list[Buffer]
    outputs: list[Tensor]
    variables: dict[Buffer, Any]


def lower(function: Any, panels: Sequence[int]) -> Lowered:
    """Lower a concrete function with fixed shapes, or raise `UnsupportedError`."""
    captured_variables = by_handle(function)
    count = len(function.inputs) - len(function.captured_inputs)
    inputs = [_like(each, "streamed") for each in function.inputs[:count]]
    arguments: list[_Value] = [_Read(tensor, 0) for tensor in inputs]
    variables = {}
    for captured in function.captured_inputs:
        if captured.dtype != tf.resource:
            arguments.append(_Read(Tensor.constant(captured.numpy()), 0))
        elif (variable := captured_variables.get(id(captured))) is not None:
            arguments.append(tensor := _like(variable, "variable"))
            variables[tensor.buffer] = variable
        else:
            raise UnsupportedError("a resource other than a variable, such as a lookup table")
    lowering = _Lowering(function.graph, Builder(panels))
    results = [*map(lowering.tensor, lowering.call(function.function_def, arguments))]
    outputs = [Tensor.new(result.shape, result.dtype, "streamed") for result in results]
    for output, result in zip(outputs, results, strict=True):
        lowering.builder.assign(output, identity, result)
    return Lowered(lowering.builder.kernels, [x.buffer for x in inputs], outputs, variables)


def _like(source: Any, kind: Any) -> Tensor:
    return Tensor.new(source.shape, source.dtype.as_numpy_dtype, kind)


class _Read(NamedTuple):
    """A tensor as it was after so many assignments to its buffer."""

    tensor: Tensor
    version: int


_Value = _Read | Tensor  # A bare tensor is a variable's handle.


class _Lowering:
    def __init__(self, graph: Any, builder: Builder) -> None:
        self.builder = builder
        self._graph = graph
        self._library = {f.signature.name: f for f in graph.as_graph_def().library.function}
        # Reading a variable copies nothing. Each assignment first saves the old value instead, and
        # the schedule drops the copies that nothing reads.
        self._old_values: defaultdict[Buffer, list[Buffer]] = defaultdict(list)
        self._computed: dict[Any, list[_Value]] = {}

    def tensor(self, value: _Value) -> Tensor:
        if isinstance(value, Tensor):
            raise UnsupportedError("an op on a variable other than a read or an assignment")
        old = self._old_values[value.tensor.buffer]
        is_current = value.version == len(old)
        return (
            value.tensor
            if is_current
            else dataclasses.replace(value.tensor, buffer=old[value.version])
        )

    def call(self, definition: Any, arguments: Sequence[_Value]) -> list[_Value]:
        signature = definition.signature
        values = {arg.name: x for arg, x in zip(signature.input_arg, arguments, strict=True)}
        for node in _needed_nodes(definition):
            inputs = [values[name] for name in node.input if not name.startswith("^")]
            try:
                outputs = self._node(node, inputs)
            except UnsupportedError as error:
                error.scopes = (*node.name.split("/"), *error.scopes)
                raise
            names = [arg.name for arg in self._graph.op_def_for_type(node.op).output_arg]
            for place, output in enumerate(outputs):  # Either one list, or several single ones.
                name, index = (names[0], place) if len(names) == 1 else (names[place], 0)
                values[f"{node.name}:{name}:{index}"] = output
        return [values[definition.ret[arg.name]] for arg in signature.output_arg]

    def _node(self, node: Any, inputs: list[_Value]) -> Sequence[_Value]:
        if node.op in _IGNORED:
            return []
        if node.op in ("Identity", "IdentityN"):
            return inputs
        if node.op in _CALLS:
            return self.call(self._library[node.attr["f"].func.name], inputs)
        if node.op in _BRANCHES:
            return self._branch(node, self.tensor(inputs[0]), inputs[1:])
        if inputs and isinstance(variable := inputs[0], Tensor):
            if node.op == "ReadVariableOp":
                return [self._now(variable)]
            if node.op in _ASSIGNMENTS:
                with self.builder.guarded(None):
                    self._old_values[variable.buffer].append(self.builder.copy(variable).buffer)
                new = self.tensor(inputs[1])
                self.builder.assign(variable, _ASSIGNMENTS[node.op], variable, new)
                return []
            raise UnsupportedError(f"the op {node.op}")
        tensors = [*map(self.tensor, inputs)]
        given = sorted((k, v.SerializeToString()) for k, v in node.attr.items() if k[0] != "_")
        key = node.op, *given, *map(self._now, tensors), self.builder.guard
        if key not in self._computed:
            try:
                self._computed[key] = [*map(self._now, self._op(node, tensors))]
            except (LookupError, TypeError, ValueError, tf.errors.OpError) as error:
                # TensorFlow either runs this form of the op, or says best what is wrong with it.
                raise UnsupportedError(f"an unusual form of the op {node.op}") from error
        return self._computed[key]

    def _now(self, tensor: Tensor) -> _Read:
        return _Read(tensor, len(self._old_values[tensor.buffer]))

    def _op(self, node: Any, inputs: list[Tensor]) -> Sequence[Tensor]:
        definition = self._graph.op_def_for_type(node.op)
        attributes = {
            each.name: _decoded(node.attr.get(each.name, each.default_value))
            for each in definition.attr
        }
        if node.op == "Const":
            return [Tensor.constant(attributes["value"])]
        is_constant = all(each.is_constant for each in inputs) and not definition.is_stateful
        if is_constant and node.op not in arrays.VIEWS:
            return _folded(definition, attributes, inputs)
        if node.op not in OPS:
            raise UnsupportedError(f"the op {node.op}")
        outputs = OPS[node.op](self.builder, attributes, *inputs)
        return [outputs] if isinstance(outputs, Tensor) else outputs

    def _branch(self, node: Any, condition: Tensor, inputs: list[_Value]) -> Sequence[_Value]:
        """Both branches are lowered, each under its guard, and copy their results to one place."""
        branches = [
            self._library[node.attr[f"{side}_branch"].func.name] for side in ("then", "else")
        ]
        if condition.is_constant:
            return self.call(branches[not condition.value()], inputs)
        builder, outer = self.builder, self.builder.guard or Tensor.constant(True)
        with builder.guarded(None):
            guards = [
                builder.map(lambda x, outer: x.cast(bool) & outer, condition, outer),
                builder.map(lambda x, outer: ~x.cast(bool) & outer, condition, outer),
            ]
        outputs: list[Tensor] = []
        for branch, guard in zip(branches, guards, strict=True):
            with builder.guarded(guard):
                results = [*map(self.tensor, self.call(branch, inputs))]
                outputs = outputs or [Tensor.new(each.shape, each.dtype) for each in results]
                for output, result in zip(outputs, results, strict=True):
                    if output.shape != result.shape:
                        raise UnsupportedError("a branch whose shape depends on the data")
                    builder.assign(output, identity, result)
        return [*map(self._now, outputs)]


def _needed_nodes(definition: Any) -> list[Any]:
    """Those that the function's results and effects depend on, in the order of tracing."""
    needed = {
        _node_name(name) for name in [*definition.ret.values(), *definition.control_ret.values()]
    }
    for node in reversed(definition.node_def):
        if node.name in needed:
            needed.update(map(_node_name, node.input))
    return [node for node in definition.node_def if node.name in needed]


def _node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def _decoded(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    if kind == "list":
        return [*attribute.list.i, *attribute.list.f, *map(tf.as_dtype, attribute.list.type)]
    decode = {"s": bytes.decode, "type": tf.as_dtype, "tensor": tf.make_ndarray}.get(kind)
    value = getattr(attribute, kind)
    return decode(value) if decode else value


def _folded(definition: Any, attributes: dict[str, Any], inputs: list[Tensor]) -> list[Tensor]:
    """An op on constants, which TensorFlow computes now."""
    function = getattr(tf.raw_ops, definition.name, None)
    if function is None or any(arg.type_list_attr for arg in definition.input_arg):
        raise UnsupportedError(f"the op {definition.name}")
    names = list(inspect.signature(function).parameters)  # The inputs come first, some renamed.
    arguments = {name: value for name, value in attributes.items() if name in names}
    values = (tf.constant(each.value()) for each in inputs)
    for name, arg in zip(names, definition.input_arg, strict=False):
        count = attributes.get(arg.number_attr)
        arguments[name] = [next(values) for _ in range(count)] if count else next(values)
    return [Tensor.constant(result.numpy()) for result in tf.nest.flatten(function(**arguments))]
