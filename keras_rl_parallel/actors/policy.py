"""A model's forward pass in NumPy: far quicker for a few observations, and no TensorFlow."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from keras_rl_parallel.actors.operations import FUNCTIONS
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import split_leaves
from keras_rl_parallel.processes.child import Shared
from keras_rl_parallel.replay.standardization import Standardization

# From a batch of stored observations to a row of outputs for each.
Forward = Callable[[Array], Array]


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
        forward: Callable[[Any], Array] = self.network.bind(weights)
        return lambda observations: forward(standardize(split_leaves(observations)))


@dataclasses.dataclass(frozen=True)
class BlankProgram:
    """No model, for exploration that takes no notice of one."""

    outputs: int
    weight_count: int = 0
    notice: str = ""

    def bind(self, weights: Array) -> Forward:
        return lambda observations: np.zeros((len(observations), self.outputs), np.float32)


@dataclasses.dataclass(frozen=True)
class Policy(Shared):
    """A program with its weights, as sent to actors."""

    program: Program
    weights: Array

    def compile(self) -> Forward:
        return self.program.bind(self.weights)


def float_leaves(observations: Array | list[Array]) -> list[Array]:
    leaves = observations if isinstance(observations, list) else split_leaves(observations)
    return [leaf.astype(np.float32, copy=False) for leaf in leaves]
