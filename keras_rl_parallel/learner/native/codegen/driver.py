"""The code that each thread runs: it takes parts of phases until the run is done.

A thread takes its own part of each phase, whose data is in its cache. If another part is still
unclaimed soon after, it takes that too. So a run needs only one thread, and the rest may come late.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from keras_rl_parallel.learner.native.codegen.emitter import INT, KERNEL, LANE, Emitter, Value
from keras_rl_parallel.learner.native.codegen.target import Target

COUNTER_SPACING = 16  # Integers between counters, which keeps each in its own cache lines.
_SPINS_BEFORE_TAKING_OTHERS = 32
# A long wait means that another thread lost its core in mid-part. Yielding lets it run if it waits
# for this core, and sleeping lets the system move it here from another.
_SPINS_BEFORE_YIELDING = 100
_SPINS_BEFORE_SLEEPING = 600
_SLEEP_MICROSECONDS = 20
_FLUSH_DENORMALS = 0x8040  # As TensorFlow does. They are very slow on x86, and Adam makes many.


class DriverArguments(NamedTuple):
    """Integers, of which the first seven are addresses."""

    kernels: Any  # For each: the addresses of its code, its arguments and its guard.
    phase_starts: Any  # The first kernel of each phase, and then the number of kernels.
    bounds: Any  # For each kernel: where each part starts, and where the last one stops.
    counters: Any  # The parts done in this run, and for each part its phases claimed and its time.
    scratch: Any
    yield_thread: Any  # A function that lets another thread have this core.
    sleep: Any  # One that sleeps for so many microseconds.
    phases: Any
    calls: Any
    parts: Any
    own_part: Any


DRIVER = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(DriverArguments._fields))


def emit_driver(module: Any, name: str, target: Target) -> None:
    signature = ir.FunctionType(ir.VoidType(), [INT] * len(DriverArguments._fields))
    emitter = Emitter(module, name, signature)
    builder, given = emitter.ir, DriverArguments(*emitter.parameters)
    counters = emitter.pointer(given.counters, INT)

    def current_step() -> Value:
        return builder.udiv(builder.load_atomic(counters, "acquire", 8), given.parts)

    def try_a_part(step: Value, spins: Value) -> list[Value]:
        is_patient = builder.icmp_signed("<", spins, INT(_SPINS_BEFORE_TAKING_OTHERS))
        any_part = builder.urem(builder.add(given.own_part, spins), given.parts)
        part = builder.select(is_patient, given.own_part, any_part)
        claimed = emitter.moved(counters, builder.add(part, INT(1)), COUNTER_SPACING)
        is_free = builder.icmp_signed("==", builder.load_atomic(claimed, "monotonic", 8), step)
        with builder.if_else(is_free) as (free, taken):
            with free:
                claim = builder.cmpxchg(claimed, step, builder.add(step, INT(1)), "monotonic")
                with builder.if_then(builder.extract_value(claim, 1)):
                    with _timed(emitter, emitter.moved(claimed, 1), target):
                        _run_part(emitter, given, step, part)
                    builder.atomic_rmw("add", counters, INT(1), "release")
            with taken:
                _wait(emitter, given, spins, target)
        following = current_step()
        is_same = builder.icmp_signed("==", following, step)
        return [following, builder.select(is_same, builder.add(spins, INT(1)), INT(0))]

    steps = builder.mul(given.phases, given.calls)
    with _denormals_flushed(emitter) if target.is_x86 else contextlib.nullcontext():
        emitter.repeat(
            lambda step, _: builder.icmp_signed("<", step, steps),
            try_a_part,
            current_step(),
            INT(0),
        )
    builder.ret_void()


def _run_part(emitter: Emitter, given: DriverArguments, step: Value, part: Value) -> None:
    builder = emitter.ir
    call, phase = builder.udiv(step, given.phases), builder.urem(step, given.phases)

    def pair(address: Value, index: Value) -> list[Value]:
        return [emitter.entry(address, builder.add(index, INT(i))) for i in (0, 1)]

    def run_kernel(number: Value) -> None:
        row = builder.mul(number, INT(3))
        code, arguments = pair(given.kernels, row)
        guard = emitter.entry(given.kernels, builder.add(row, INT(2)))
        place = builder.add(builder.mul(number, builder.add(given.parts, INT(1))), part)
        start, stop = pair(given.bounds, place)
        flag = builder.load(emitter.pointer(guard, ir.IntType(8)))
        is_due = builder.and_(
            builder.trunc(flag, ir.IntType(1)), builder.icmp_signed("<", start, stop)
        )
        with builder.if_then(is_due):
            builder.call(
                emitter.pointer(code, KERNEL), [arguments, start, stop, call, given.scratch]
            )

    first, end = pair(given.phase_starts, phase)
    emitter.loop(first, end, run_kernel)


def _wait(emitter: Emitter, given: DriverArguments, spins: Value, target: Target) -> None:
    builder = emitter.ir
    if target.is_x86:
        emitter.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    with builder.if_then(builder.icmp_signed(">", spins, INT(_SPINS_BEFORE_YIELDING))):
        is_long = builder.icmp_signed(">", spins, INT(_SPINS_BEFORE_SLEEPING))
        function = builder.select(is_long, given.sleep, given.yield_thread)
        signature = ir.FunctionType(LANE, [LANE])
        builder.call(emitter.pointer(function, signature), [LANE(_SLEEP_MICROSECONDS)])


@contextlib.contextmanager
def _timed(emitter: Emitter, total: Value, target: Target) -> Iterator[None]:
    """Add the cycles that the code inside takes to `total`. On ARM, a program may not read them."""

    def now() -> Value:
        return emitter.intrinsic("llvm.readcyclecounter", INT) if target.is_x86 else INT(0)

    builder, started = emitter.ir, now()
    yield
    builder.store(builder.add(builder.load(total), builder.sub(now(), started)), total)


@contextlib.contextmanager
def _denormals_flushed(emitter: Emitter) -> Iterator[None]:
    builder = emitter.ir
    slot = builder.alloca(LANE)
    as_bytes = builder.bitcast(slot, ir.IntType(8).as_pointer())

    def set_mode(mode: Value) -> None:
        builder.store(mode, slot)
        emitter.intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), as_bytes)

    emitter.intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), as_bytes)
    before = builder.load(slot)
    set_mode(builder.or_(before, LANE(_FLUSH_DENORMALS)))
    yield
    set_mode(before)
