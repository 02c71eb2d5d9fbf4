"""Forward passes for models with no NumPy form. Their weights are an input, so they load once."""

import dataclasses
import functools
import importlib
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policy import Forward, float_leaves
from keras_rl_parallel.common.arrays import Array

LITERT_MODULE = "ai_edge_litert.interpreter"
PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


@dataclasses.dataclass(frozen=True)
class LiteRtProgram:
    """Its inputs, from `input_0` on, are a seed, each weight, and each leaf of one observation."""

    content: bytes
    shapes: tuple[tuple[int, ...], ...]
    weight_count: int
    notice: str = dataclasses.field(compare=False)

    def bind(self, weights: Array) -> Forward:
        interpreter, inputs, output = _interpreter(self.content)
        parts = _split(weights, self.shapes)

        def forward(observations: Array) -> Array:
            # Set at each call: evaluation shares the interpreter, with other weights.
            for index, value in zip(inputs, [_seed(), *parts], strict=False):
                interpreter.set_tensor(index, value)
            leaves, outputs = float_leaves(observations), []
            for row in range(len(observations)):
                for index, leaf in zip(inputs[-len(leaves) :], leaves, strict=True):
                    interpreter.set_tensor(index, leaf[row : row + 1])
                interpreter.invoke()
                outputs.append(interpreter.get_tensor(output))
            return np.concatenate(outputs)

        return forward


@dataclasses.dataclass(frozen=True)
class GraphProgram:
    """A TensorFlow graph. Its inputs are a seed, each weight, and each leaf."""

    graph: bytes
    inputs: tuple[str, ...]
    output: str
    python_functions: tuple[tuple[bytes, bytes], ...]  # Token, and the pickled function.
    shapes: tuple[tuple[int, ...], ...]
    weight_count: int
    notice: str = dataclasses.field(compare=False)

    def bind(self, weights: Array) -> Forward:
        run, parts = _session(self)[0], _split(weights, self.shapes)
        return lambda observations: run(_seed(), *parts, *float_leaves(observations))


def nodes_of(graph: Any) -> list[Any]:
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def python_function_registry() -> Any:
    """Where a graph finds the functions given to `tf.numpy_function` and `tf.py_function`."""
    return importlib.import_module("tensorflow.python.ops.script_ops")._py_funcs


def _seed() -> Array:
    """For layers that draw noise while acting too. Each actor seeds `np.random` differently."""
    return np.random.randint(2**30, size=2, dtype=np.int32)


def _split(weights: Array, shapes: tuple[tuple[int, ...], ...]) -> list[Array]:
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
    parts = zip(np.split(weights, ends), shapes, strict=False)
    return [part.reshape(shape) for part, shape in parts]


@functools.lru_cache(maxsize=4)
def _interpreter(content: bytes) -> tuple[Any, list[int], int]:
    litert = importlib.import_module(LITERT_MODULE)
    interpreter = litert.Interpreter(
        model_content=content,
        num_threads=1,
        # The default delegate would pack the weights anew at each call.
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    indices = {entry["name"]: entry["index"] for entry in interpreter.get_input_details()}
    inputs = [indices[f"input_{number}"] for number in range(len(indices))]
    return interpreter, inputs, interpreter.get_output_details()[0]["index"]


@functools.lru_cache(maxsize=4)
def _session(program: GraphProgram) -> tuple[Callable[..., Array], object]:
    """The function, and what must live as long: the registry holds only weak references."""
    v1 = importlib.import_module("tensorflow").compat.v1
    definition = v1.GraphDef.FromString(program.graph)
    functions = {token: pickle.loads(pickled) for token, pickled in program.python_functions}
    for node in nodes_of(definition):
        if node.op in PYTHON_OPS and node.attr["token"].s in functions:
            function = functions[node.attr["token"].s]
            node.attr["token"].s = python_function_registry().insert(function).encode()
    with v1.Graph().as_default() as graph, graph.device("CPU:0"):
        v1.import_graph_def(definition, name="")
    return v1.Session(graph=graph).make_callable(program.output, list(program.inputs)), functions
