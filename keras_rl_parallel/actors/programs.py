"""Programs: a model's forward pass, in a form that actors can run with any weights.

Most run in NumPy, which is far quicker for a few observations and needs no TensorFlow. A model
with no NumPy form runs in LiteRT or as a graph, whose weights are an input so that it loads once.
"""

import dataclasses
import functools
import importlib
import math
import pickle
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from keras_rl_parallel.actors.operations import FUNCTIONS
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.internals import python_function_registry
from keras_rl_parallel.envs.observations import split_leaves
from keras_rl_parallel.replay.standardization import Standardization
from keras_rl_parallel.runtime.process import Shared

# From a batch of stored observations, or a list of their leaves and a state, to a row for each.
Forward = Callable[[Any], Array]
LITERT_MODULE = "ai_edge_litert.interpreter"
PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


class Program(Protocol):
    """A forward pass that can be sent to an actor."""

    @property
    def weight_count(self) -> int: ...

    @property
    def notice(self) -> str:
        """What the user should know of how it runs, if anything."""

    def bind(self, weights: Array) -> Forward: ...


@dataclasses.dataclass(frozen=True)
class Operation:
    """One call. The first values are the observation's leaves, and each call adds the next."""

    function: str
    inputs: tuple[int, ...]
    options: dict[str, Any]
    weights: dict[str, tuple[int, tuple[int, ...]]]  # Offset in the flat weights, and shape.

    def bind(self, flat: Array) -> Callable[..., Array]:
        weights = {
            name: flat[offset : offset + math.prod(shape)].reshape(shape)
            for name, (offset, shape) in self.weights.items()
        }
        return functools.partial(FUNCTIONS[self.function], **self.options, **weights)


@dataclasses.dataclass(frozen=True)
class NumpyProgram:
    """A model as a list of NumPy operations."""

    operations: tuple[Operation, ...]
    output: int
    weight_count: int
    notice: str = ""

    def bind(self, weights: Array) -> Forward:
        calls = [(operation.bind(weights), operation.inputs) for operation in self.operations]
        output = self.output

        def forward(observations: Array) -> Array:
            values = float_leaves(observations)
            for function, inputs in calls:
                values.append(function(*[values[i] for i in inputs]))
            return values[output]

        return forward


@dataclasses.dataclass(frozen=True)
class StandardizingProgram:
    """Standardizes observations for `network`. The statistics come first in its weights."""

    standardization: Standardization
    network: Program

    @property
    def weight_count(self) -> int:
        return self.standardization.size + self.network.weight_count

    @property
    def notice(self) -> str:
        return self.network.notice

    def bind(self, weights: Array) -> Forward:
        statistics, weights = np.split(weights, [self.standardization.size])
        standardize = self.standardization.bind(statistics)
        forward = self.network.bind(weights)
        return lambda observations: forward(standardize(split_leaves(observations)))


@dataclasses.dataclass(frozen=True)
class BlankProgram:
    """No model, for a policy that takes no notice of one."""

    outputs: int
    weight_count: int = 0
    notice: str = ""

    def bind(self, weights: Array) -> Forward:
        return lambda observations: np.zeros((len(observations), self.outputs), np.float32)


@dataclasses.dataclass(frozen=True)
class ActorModel(Shared):
    """A program with its weights, as sent to actors."""

    program: Program
    weights: Array

    def compile(self) -> Forward:
        return self.program.bind(self.weights)


def blank_model(outputs: int) -> ActorModel:
    return ActorModel(BlankProgram(outputs), np.zeros(0))


def float_leaves(observations: Array | list[Array]) -> list[Array]:
    return [leaf.astype(np.float32, copy=False) for leaf in split_leaves(observations)]


@dataclasses.dataclass(frozen=True)
class LiteRtProgram:
    """A LiteRT model. Its inputs are a seed, each weight, and each leaf of one observation."""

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
            for row in range(len(leaves[0])):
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
