"""Lets agents whose updates have equal graphs run the same compiled function.

TensorFlow never frees what XLA has compiled, which is about 10 MB for each function. So an equal
graph is run by calling the earlier function with the new agent's variables. That also spares the
time to compile.
"""

from __future__ import annotations

import gc
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import tf

_NAME_ATTRIBUTES = ("_user_specified_name", "_class", "_gradient_op_type")

_functions: dict[bytes, Any] = {}  # By the digest of their graph.


def shared_function(concrete: Any) -> Callable[..., Any]:
    """What to call in place of a traced function. The caller must keep its variables alive."""
    library = {f.signature.name: f for f in concrete.graph.as_graph_def().library.function}
    structure = tf.nest.map_structure(lambda _: None, concrete.structured_outputs)
    digest = _digest(concrete.function_def, library) + repr(structure).encode()
    if digest in _functions:
        gc.collect()  # An earlier agent's graphs take 15 MB, and wait long for a collection.
    function = _functions.setdefault(digest, concrete.inference_fn)
    variables = internals.take_captures(concrete)  # Or the first agent's would never be freed.

    def call(*arguments: Any) -> Any:
        tensors = tf.nest.flatten(arguments, expand_composites=True)
        return function.call_preflattened([*tensors, *variables])

    return call


def _digest(definition: Any, library: Mapping[str, Any]) -> bytes:
    """Of all that a function computes, without the names of its parts, which differ by agent."""
    signature = definition.signature
    names = [part.name for part in [*signature.input_arg, *definition.node_def]]
    numbers = {name: number for number, name in enumerate(names)}

    def source(tensor: str) -> tuple[int, str]:
        name, _, output = tensor.lstrip("^").partition(":")
        return numbers[name], output

    def attributes(given: Mapping[str, Any]) -> list[Any]:
        return [(key, value_of(given[key])) for key in sorted(given) if key not in _NAME_ATTRIBUTES]

    def value_of(attribute: Any) -> Any:
        called = [attribute.func] if attribute.HasField("func") else attribute.list.func
        digests = [(_digest(library[each.name], library), attributes(each.attr)) for each in called]
        return digests or attribute.SerializeToString(deterministic=True)

    parts: list[Any] = [attributes(definition.attr), sorted(map(source, signature.control_output))]
    parts += [source(definition.ret[output.name]) for output in signature.output_arg]
    for place, given in enumerate(signature.input_arg):
        parts.append((given.type, attributes(definition.arg_attr[place].attr)))
    for node in definition.node_def:
        inputs = [source(each) for each in node.input if each[0] != "^"]
        waits_for = sorted(source(each) for each in node.input if each[0] == "^")
        operation = _digest(library[node.op], library) if node.op in library else node.op
        parts.append((operation, node.device, inputs, waits_for, attributes(node.attr)))
    return hashlib.sha256(repr(parts).encode()).digest()
