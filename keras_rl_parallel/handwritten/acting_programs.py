"""The programs by which an actor runs the agent's models, one for each way of calling one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.actors.programs import Forward, Program
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.handwritten import nesting
from keras_rl_parallel.handwritten.stand_ins import Output, Usage


@dataclasses.dataclass(frozen=True)
class UsageProgram:
    """`program` gives all outputs side by side, and this takes them apart again."""

    program: Program
    outputs: nesting.Layout
    shapes: tuple[tuple[int, ...], ...]  # With -1 for the batch, which a weight as an output lacks.
    dtypes: tuple[str, ...]

    def bind(self, weights: Array) -> Callable[[list[Array]], Any]:
        """A runtime is loaded only by an actor that calls it."""
        forward: Callable[[], Forward] = functools.cache(lambda: self.program.bind(weights))
        ends = np.cumsum([abs(math.prod(shape)) for shape in self.shapes]).tolist()

        def call(arrays: list[Array]) -> Any:
            joined = forward()(arrays)
            parts = (
                joined[: None if -1 in shape else 1, start:end].reshape(shape).astype(dtype)
                for start, end, shape, dtype in zip([0, *ends], ends, self.shapes, self.dtypes)  # noqa: B905
            )
            return nesting.joined(self.outputs, (part.view(Output) for part in parts))

        return call


@dataclasses.dataclass(frozen=True)
class Programs:
    """All of them as one program, whose weights are theirs in turn."""

    by_usage: dict[Usage, UsageProgram]
    notice: str = ""

    @property
    def weight_count(self) -> int:
        return sum(each.program.weight_count for each in self.by_usage.values())

    def bind(self, weights: Array) -> Any:
        ends = np.cumsum([each.program.weight_count for each in self.by_usage.values()], dtype=int)
        parts = zip(self.by_usage.items(), np.split(weights, ends), strict=False)
        return {usage: each.bind(part) for (usage, each), part in parts}
