"""The native learner, which runs an update as machine code of its own on the processor's cores."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf, uncollected
from keras_rl_parallel.learner.base import BlockResult
from keras_rl_parallel.learner.keras_learner import KerasLearner, Task
from keras_rl_parallel.learner.native.codegen import jit
from keras_rl_parallel.learner.native.codegen.target import host
from keras_rl_parallel.learner.native.program import Program
from keras_rl_parallel.learner.native.tensors import UnsupportedError
from keras_rl_parallel.learner.native.variables import ArrayCopies
from keras_rl_parallel.learner.threads import ThreadCount
from keras_rl_parallel.networks.recurrent import unrolled
from keras_rl_parallel.replay.buffers import Sample

# The cost model of an update on two cores.
_SECONDS_PER_UPDATE = 5e-6
_MULTIPLICATIONS_PER_SECOND = 70e9
_LOOP_ELEMENTS_PER_SECOND = 6e9
_SECONDS_WORTH_A_THREAD = 6e-6  # Of an update.
_SECONDS_TO_WAKE_THREADS = 150e-6  # A shorter block is over before they would help.
_SECONDS_TO_PREDICT_ALONE = 5e-3  # Of as many updates. The actors are using the other cores then.


class NoFeed:
    """For a learner that reads each sample where it lies."""

    def put(self, sample: Sample) -> None: ...

    def close(self) -> None: ...


class NativeLearner(KerasLearner):
    """Compiles the graph of one update. Making it raises `UnsupportedError` if that fails."""

    _copies: ArrayCopies

    def __init__(self, task: Task) -> None:
        jit.check_allowed()
        super().__init__(task)
        self._copies = ArrayCopies(self._held)
        self._names = list(dict.fromkeys([*self.update.metrics, *self.update.outputs]))
        self._programs: dict[int, Program] = {}  # By the batch size.
        self._updates = 0
        program = self._program(self.batch_size)
        work = program.multiplications / _MULTIPLICATIONS_PER_SECOND
        work += program.elements / _LOOP_ELEMENTS_PER_SECOND
        self._size_blocks(_SECONDS_PER_UPDATE + work)
        self.threads = ThreadCount(most=max(1, int(work / _SECONDS_WORTH_A_THREAD)))
        self.summary = f"native on the CPU ({host().vector_name}, {self.threads.summary})"

    def start_at(self, updates: int) -> None:
        self._updates = updates
        super().start_at(updates)

    def measure(self, seconds: float) -> float:
        """On one thread and on all, as a run starts on one and may find the other cores busy."""
        following, updates, times = self.threads, self._updates, []
        try:
            for count in (counts := {1, following.most}):
                self.threads = ThreadCount(count, fixed=count)
                times.append(super().measure(seconds / len(counts)))
        finally:
            self.threads, self._updates = following, updates
        return min(times)

    def compiled(self, function: Callable[..., None], *examples: Array) -> Callable[..., object]:
        traced = tf.function(function, autograph=False).get_concrete_function(*examples)
        with tf.device(self._task.device):
            program = Program(traced, copies=self._copies)

        def call(*arguments: Array) -> None:
            with self._lock, tf.device(self._task.device):
                program.run(1, [np.asarray(each)[None] for each in arguments])

        return call

    def new_feed(self) -> NoFeed:
        return NoFeed()

    def compile(self) -> None:
        with self._lock:
            self._program(self.batch_size).compile()

    def run_block(self, feed: Any, sample: Sample) -> Callable[[], BlockResult]:
        (count, batch_size), units = sample.weights.shape, sample.units
        fields = self._layout.fields(sample)
        with self._lock, tf.device(self._task.device):
            program = self._program(batch_size)
            self._move_to(units)
            self._take_statistics(sample)
            numbers = np.arange(self._updates + 1, self._updates + 1 + count)
            is_brief = count * self.update_seconds < _SECONDS_TO_WAKE_THREADS
            threads = 1 if is_brief else self.threads.choose()
            outputs = program.run(count, [numbers, *fields], threads)
            self.threads.record(*program.last_run)
            self._updates += count
            weights, rescaling = self._read(self._variables) if feed else None, self._rescaling

        def read() -> BlockResult:
            values = dict(zip(self._names, outputs, strict=True))
            with np.errstate(invalid="ignore"):  # Divergence is the caller's to report.
                sums = [values[name].sum(dtype=float) / batch_size for name in self.update.metrics]
            arrays = {"q": values["q"][-1]} if "q" in values else {}
            arrays |= {name: values[name] for name in self.update.outputs}
            converted = self._in_env_units(sums, units, count)
            in_env_units = np.zeros(0) if weights is None else rescaling.to_env_units(weights)
            return BlockResult(in_env_units, converted, arrays)

        return read

    def _predict(self, sample: Sample) -> dict[str, Array]:
        (names, program), count = self._prediction, len(sample.weights)
        is_brief = count * self.update_seconds < _SECONDS_TO_PREDICT_ALONE
        threads = 1 if is_brief else self.threads.choose()
        with tf.device(self._task.device):
            outputs = program.run(count, self._layout.fields(sample), threads)
        return dict(zip(names, outputs, strict=True))

    @functools.cached_property
    def _prediction(self) -> tuple[list[str], Program]:
        with uncollected(), unrolled():
            traced = self._trace_prediction()
            return sorted(traced.structured_outputs), Program(traced, copies=self._copies)

    def _program(self, batch_size: int) -> Program:
        def update(number: Any, *fields: Any) -> list[Any]:
            batch = tf.nest.pack_sequence_as(template, fields)
            values = self._trace_update(batch, number)
            return [values[name] for name in self._names]

        if batch_size not in self._programs:
            template = self._layout.zeros(batch_size)
            specs = [tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(template)]
            with uncollected(), unrolled(), self.tracing(), tf.device(self._task.device):
                function = tf.function(update, autograph=False)
                traced = function.get_concrete_function(tf.TensorSpec((), tf.int64), *specs)
                try:
                    self._programs[batch_size] = Program(traced, copies=self._copies)
                except UnsupportedError as error:
                    layers = [layer for each in self._networks for layer in each.bound.layers]
                    raise UnsupportedError(_with_layer(error, layers)) from error
        return self._programs[batch_size]


def _with_layer(error: UnsupportedError, layers: list[keras.Layer]) -> str:
    """The error's text, with the kind of layer that made the op, if its name tells that."""

    def stem(name: str) -> str:
        return re.sub(r"(_\d+)+$", "", name)  # TensorFlow numbers each use of a name.

    for scope in reversed(error.scopes):
        kinds = {type(layer).__name__ for layer in layers if stem(layer.name) == stem(scope)}
        if len(kinds) == 1:
            return f"{error}, in its {kinds.pop()} layer"
    return str(error)
