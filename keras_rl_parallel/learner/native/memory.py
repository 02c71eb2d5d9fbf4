"""Gives each temporary buffer its memory, reusing what earlier ones no longer need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.learner.native.kernels import Access, Kernel, all_reads
from keras_rl_parallel.learner.native.schedule import rows_of
from keras_rl_parallel.learner.native.tensors import Buffer

CACHE_LINE = 64


def aligned_bytes(size: int) -> Array:
    """Zeros that share no cache line with other memory."""
    memory = np.zeros(size + 2 * CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


def place_temporaries(phases: Sequence[Sequence[Kernel]]) -> dict[Buffer, Array]:
    """Memory is free after the phase that last uses it.

    Within that phase, other threads may still be at earlier kernels. So it goes only to a buffer
    that is cut among the threads at the same places.
    """
    last_use = {
        x.tensor.buffer: kernel for phase in phases for kernel in phase for x in _uses(kernel)
    }
    places: dict[Buffer, Array] = {}
    # By size, and by the number of rows that it is cut into. None is for memory free to any use.
    free: defaultdict[tuple[int, int | None], list[Array]] = defaultdict(list)
    for phase in phases:
        rows = _rows_by_buffer(phase)
        for kernel in phase:
            buffers = dict.fromkeys(access.tensor.buffer for access in _uses(kernel))
            for buffer in buffers:
                if buffer not in places:
                    spare = rows[buffer] and free[buffer.nbytes, rows[buffer]]
                    spare = spare or free[buffer.nbytes, None]
                    places[buffer] = spare.pop() if spare else aligned_bytes(buffer.nbytes)
            for buffer in buffers:
                if last_use[buffer] is kernel:
                    free[buffer.nbytes, rows[buffer]].append(places[buffer])
        for size, count in [key for key in free if key[1] is not None]:
            free[size, None] += free.pop((size, count))
    return places


def _uses(kernel: Kernel) -> list[Access]:
    return [x for x in [*all_reads(kernel), *kernel.writes] if x.tensor.buffer.kind == "temporary"]


def _rows_by_buffer(phase: Sequence[Kernel]) -> dict[Buffer, int]:
    """The number of equal rows by which all of a phase's kernels split each buffer, or else 0."""
    counts: dict[Buffer, int] = {}
    for access in (each for kernel in phase for each in _uses(kernel)):
        buffer, count = access.tensor.buffer, 0
        if access.axis is not None:
            count, stride, _, end = rows_of(access)
            count *= count * stride == buffer.size and end < stride
        counts[buffer] = count if counts.get(buffer, count) == count else 0
    return counts
