"""How many threads the native learner uses: as many as there are cores that others leave free."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from keras_rl_parallel.common import machine

VARIABLE = "KRP_LEARNER_THREADS"
_SECONDS_BETWEEN_LOOKS = 0.25
# A thread that shares its core holds up the others while it waits. It is still worth adding on a
# core that is free for the first share of the time, and worth keeping down to the second.
_FREE_SHARE_TO_ADD = 0.3
_FREE_SHARE_TO_KEEP = 0.1


class Load(NamedTuple):
    """Processor time so far, in seconds."""

    clock: float
    machine: float  # Of everyone, on the cores that this process may run on.
    own_processes: float  # Counted only under a container's quota, and otherwise 0.


def current_load() -> Load:
    has_quota = machine.usable_cores() < len(machine.allowed_cores())
    own = machine.tree_cpu_seconds(os.getpid()) if has_quota else 0.0
    return Load(time.monotonic(), machine.busy_seconds(), own)


class ThreadCount:
    """Follows the machine's load, from one thread up to the `most` that the work can use.

    Results do not depend on it. The environment variable `KRP_LEARNER_THREADS` fixes it.
    """

    def __init__(
        self,
        most: int,
        clock: Callable[[], float] = time.monotonic,
        read_load: Callable[[], Load] = current_load,
        fixed: int = 0,
    ) -> None:
        self._clock, self._read_load = clock, read_load
        self._cores, self._quota = len(machine.allowed_cores()), machine.usable_cores()
        self._fixed = _fixed_count() or fixed
        self.most = self._fixed or min(most, self._quota, machine.physical_cores())
        self.current = self._fixed or 1
        self._load, self._own_seconds, self._wanted_seconds = read_load(), 0.0, 0.0

    @property
    def summary(self) -> str:
        return (
            "1 thread"
            if self.most == 1
            else f"{'' if self._fixed else 'up to '}{self.most} threads"
        )

    def record(self, seconds: float, cpu_seconds: float) -> None:
        """Take in the time that a block's threads wanted, and the processor time that they got."""
        self._wanted_seconds += seconds
        self._own_seconds += cpu_seconds

    def choose(self) -> int:
        """The count for the next block."""
        is_due = self._clock() - self._load.clock >= _SECONDS_BETWEEN_LOOKS
        if is_due and self.most > 1 and not self._fixed:
            free = self._free_cores()
            least, most = (
                int(free + 1 - each) for each in (_FREE_SHARE_TO_ADD, _FREE_SHARE_TO_KEEP)
            )
            self.current = max(1, min(max(self.current, least), most, self.most))
        return self.current

    def _free_cores(self) -> float:
        """Since the last look. Where we got less than we wanted, so did the others."""
        load, own, wanted = self._read_load(), self._own_seconds, self._wanted_seconds
        seconds, everyone, ours = (new - old for new, old in zip(load, self._load, strict=True))
        self._load, self._own_seconds, self._wanted_seconds = load, 0.0, 0.0
        demand = (wanted / own if own else 1) / seconds
        return min(self._cores - (everyone - own) * demand, self._quota - (ours - own) * demand)


def _fixed_count() -> int:
    text = os.environ.get(VARIABLE, "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= 256):
        raise ValueError(
            f"Expected the environment variable {VARIABLE} to be a number of threads from 1 to "
            f"256. Received: {text!r}. Leave it unset to use the cores that are free."
        )
    return int(text or 0)
