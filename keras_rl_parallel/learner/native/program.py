"""A compiled function with its memory, which runs many calls in a row without Python's lock."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import uncollected
from keras_rl_parallel.learner.native.codegen import jit
from keras_rl_parallel.learner.native.codegen.driver import (
    COUNTER_SPACING,
    DRIVER,
    DriverArguments,
    emit_driver,
)
from keras_rl_parallel.learner.native.codegen.loop_plan import plan_loop
from keras_rl_parallel.learner.native.codegen.products import (
    SCRATCH_FLOATS,
    ProductPlan,
    product_arguments,
)
from keras_rl_parallel.learner.native.codegen.target import Target, host
from keras_rl_parallel.learner.native.kernels import Kernel, Loop, Product
from keras_rl_parallel.learner.native.lowering import lower
from keras_rl_parallel.learner.native.memory import aligned_bytes, place_temporaries
from keras_rl_parallel.learner.native.schedule import schedule
from keras_rl_parallel.learner.native.shares import Shares
from keras_rl_parallel.learner.native.tensors import Buffer, Tensor
from keras_rl_parallel.learner.native.variables import ArrayCopies

_MOST_HELPERS = 256  # Each is started only when it is needed.


class Program:
    """A concrete TensorFlow function as machine code. Making one may raise `UnsupportedError`.

    It works on `copies` of the function's variables. Only one thread may use it at a time.

    Attributes:
        last_run: The seconds that the latest run took and its processor time, summed over threads.
    """

    def __init__(
        self, function: Any, target: Target | None = None, copies: ArrayCopies | None = None
    ) -> None:
        self._target = target or host()
        lowered = lower(function, self._target.panels)
        self.phases = schedule(lowered.kernels)
        self._kernels = [kernel for phase in self.phases for kernel in phase]
        self._inputs, self._outputs = lowered.inputs, lowered.outputs
        self._copies = copies = copies or ArrayCopies()
        self._memory = {buffer: copies.copy_of(each) for buffer, each in lowered.variables.items()}
        written = {access.tensor.buffer for kernel in self._kernels for access in kernel.writes}
        # What is written only under a guard keeps its old value otherwise.
        uses = ([*k.reads, *k.writes] if k.guard else k.reads for k in self._kernels)
        used = {access.tensor.buffer for accesses in uses for access in accesses}
        outside = [pair for pair in lowered.variables.items() if not copies.is_held(pair[1])]
        self._read = [variable for buffer, variable in outside if buffer in used]
        self._written = [variable for buffer, variable in outside if buffer in written]
        self._records: dict[Buffer, Array] = {}
        self._shares: dict[int, Shares] = {}  # By the number of threads.
        self._table: Array | None = None
        self._helpers = ThreadPoolExecutor(_MOST_HELPERS, "krp-learner-helper")
        self.last_run = 0.0, 0.0

    @property
    def multiplications(self) -> int:
        """Those of one call's matrix products, as if it took every branch."""
        return sum(each.multiplications for each in self._kernels if isinstance(each, Product))

    @property
    def elements(self) -> int:
        """Those that one call's loops visit."""
        return sum(math.prod(each.shape) for each in self._kernels if isinstance(each, Loop))

    def compile(self) -> None:
        """Make the machine code, unless that is done. The first run does so otherwise."""
        if self._table is None:
            with uncollected():
                self._compile()

    def run(self, calls: int, inputs: Sequence[Array | None], threads: int = 1) -> list[Array]:
        """Call the function on each row of the inputs, and stack its results. None is zeros."""
        self.compile()
        outputs = [np.empty((calls, *each.shape), each.dtype) for each in self._outputs]
        buffers = [*self._inputs, *(each.buffer for each in self._outputs)]
        arrays = [_rows(*pair, calls) for pair in zip([*inputs, *outputs], buffers, strict=True)]
        for array, buffer in zip(arrays, buffers, strict=True):
            self._record(buffer)[0] = array.ctypes.data
        if threads not in self._shares:
            self._shares[threads] = Shares([kernel.split for kernel in self._kernels], threads)
        shares = self._shares[threads]
        counters = aligned_bytes(8 * COUNTER_SPACING * (threads + 1)).view(np.int64)
        work = functools.partial(self._work, shares.bounds(), counters, calls, threads)
        helpers: list[Future[float]] = []
        with self._copies.in_use(self._read, self._written):
            started = time.perf_counter()
            try:
                # No thread starts once Python has begun to exit. This one then takes all parts.
                with contextlib.suppress(RuntimeError):
                    helpers += (self._helpers.submit(work, part) for part in range(1, threads))
            finally:  # Even after Ctrl-C, as a helper that has begun needs the arrays to the end.
                own = work(0)
        shares.record(counters[COUNTER_SPACING + 1 :: COUNTER_SPACING])
        # Nobody waits for a helper that has yet to return. It will have got about as much time.
        others = (helper.result() if helper.done() else own for helper in helpers)
        self.last_run = threads * (time.perf_counter() - started), own + sum(others)
        return outputs

    def _work(self, bounds: Array, counters: Array, calls: int, parts: int, own_part: int) -> float:
        """Take part in a run, and return the processor time that it took."""
        started = time.thread_time()
        arrays = self._table, self._phase_starts, bounds, counters
        scratch = aligned_bytes(4 * SCRATCH_FLOATS)
        addresses = [each.ctypes.data for each in (*arrays, scratch) if each is not None]
        sizes = len(self.phases), calls, parts, own_part
        self._driver(*DriverArguments._make([*addresses, *_ways_to_wait(), *sizes]))
        return time.thread_time() - started

    def _compile(self) -> None:
        self._memory |= place_temporaries(self.phases)
        described = [_described(kernel) for kernel in self._kernels]
        sources = [emit_driver, *(source for source, _, _ in described)]
        driver, *codes = jit.addresses_of(sources, self._target)
        self._driver = DRIVER(driver)
        self._arguments = [
            _integers([*(x for tensor in tensors for x in self._argument(tensor)), *numbers])
            for _, tensors, numbers in described
        ]
        always = Tensor.constant(True)
        guards = [self._record((kernel.guard or always).buffer)[0] for kernel in self._kernels]
        self._phase_starts = _integers([*itertools.accumulate(map(len, self.phases), initial=0)])
        arguments = [array.ctypes.data for array in self._arguments]
        self._table = _integers([*zip(codes, arguments, guards, strict=True)])

    def _argument(self, tensor: Tensor) -> tuple[int, int]:
        return self._record(tensor.buffer).ctypes.data, tensor.offset * tensor.dtype.itemsize

    def _record(self, buffer: Buffer) -> Array:
        """Where a buffer is, and how far it moves with each call."""
        if buffer not in self._records:
            if buffer.kind == "streamed":
                self._records[buffer] = _integers([0, buffer.nbytes])
            else:
                memory = self._memory[buffer] if buffer.value is None else buffer.value
                self._records[buffer] = _integers([memory.ctypes.data, 0])
        return self._records[buffer]


def _described(kernel: Kernel) -> tuple[jit.Source, list[Tensor], list[int]]:
    """The source of a kernel's code, and the tensors and integers that the code takes."""
    if isinstance(kernel, Product):
        return ProductPlan(kernel.panel), *product_arguments(kernel)
    return *plan_loop(kernel), []


def _rows(array: Array | None, buffer: Buffer, count: int) -> Array:
    if array is None:
        return np.zeros((count, buffer.size), buffer.dtype)
    return np.ascontiguousarray(array, buffer.dtype).reshape(count, buffer.size)


def _integers(values: Sequence[Any]) -> Array:
    return np.array(values, np.int64)


@functools.cache
def _ways_to_wait() -> list[int]:
    """The addresses of the system's functions to yield and to sleep."""
    if sys.platform == "win32":  # Its shortest sleep is far too long.
        functions = [ctypes.windll.kernel32.SwitchToThread] * 2
    else:
        library = ctypes.CDLL(None)
        functions = [library.sched_yield, library.usleep]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
