"""Room on a node for one child at a time, and that child, as the calling process sees them."""

import itertools
import threading
import time
from pathlib import Path
from typing import Any

from keras_rl_parallel.runtime.cluster.connection import Connection
from keras_rl_parallel.runtime.cluster.messages import Call, Deliver, Instruct, ProcessUpdate, Start
from keras_rl_parallel.runtime.process import (
    LOG_TAIL_BYTES,
    Listener,
    ProcessHandle,
    ProcessSpec,
    Resources,
    append_to_log,
)


class Placement:
    """Resources that are reserved on a node, on which one process runs at a time."""

    def __init__(self, number: int, resources: Resources, connection: Connection) -> None:
        self.number = number
        self.resources = resources
        self.connection = connection
        self.asked_at = time.monotonic()
        self.node: str | None = None  # Until Ray has placed it.
        self.lost_because: str | None = None
        self.child: RemoteProcess | None = None
        self._generations = itertools.count()
        self._lock = threading.Lock()

    def start(self, spec: ProcessSpec, listener: Listener, log: Path | None) -> "RemoteProcess":
        with self._lock:
            self.child = child = RemoteProcess(self, next(self._generations), listener, log)
            self.instruct(Start(child.generation, spec))
            if self.lost_because:
                child.lose(self.lost_because)
        return child

    def instruct(self, step: Start | Deliver | Call) -> None:
        self.connection.send(Instruct(self.number, step))

    def lose(self, reason: str) -> None:
        with self._lock:
            self.lost_because = self.lost_because or reason
            if self.child:
                self.child.lose(reason)


class RemoteProcess(ProcessHandle):
    """The handle of a process on a node."""

    def __init__(
        self, placement: Placement, generation: int, listener: Listener, log: Path | None
    ) -> None:
        super().__init__(listener)
        self.node = placement.node
        self.generation = generation
        self.flushed = threading.Semaphore(0)
        self._placement = placement
        self._usage = 0.0, 0
        self._log = log  # Not kept open, as a run may have more actors than file descriptors.
        self._last_output = b""

    def send(self, message: object) -> None:
        self._instruct(self._placement.connection.wrap(message))

    def flush(self) -> None:
        self._call("flush")
        while not (self.flushed.acquire(timeout=0.1) or self._has_ended.is_set()):
            pass

    def dismiss(self) -> None:
        self._call("dismiss")

    def kill(self, *, show_stack: bool = False) -> None:
        self._call("kill", show_stack=show_stack)

    def clear(self, seconds: float = 0.0) -> None:
        """The relay does it before it starts the next child, so there is no need to wait."""
        self._call("clear", seconds=seconds)
        self._has_ended.set()

    def cpu_seconds(self) -> float:
        return self._usage[0]

    def memory(self) -> int:
        return self._usage[1]

    def take(self, update: ProcessUpdate) -> None:
        if update.generation != self.generation or self._has_ended.is_set():
            return
        self._usage = update.usage or self._usage
        self._last_output = (self._last_output + update.output)[-LOG_TAIL_BYTES:]
        if update.output and self._log:
            append_to_log(self._log, update.output)
        for payload in update.payloads:
            self._listener.on_payload(payload)
        if update.exit_code is not None:
            self._end(update.exit_code, self._last_output)

    def lose(self, reason: str) -> None:
        if not self._has_ended.is_set():
            self._end(None, b"", reason)

    def _call(self, name: str, **options: Any) -> None:
        self._instruct(Call(name, options))

    def _instruct(self, step: Deliver | Call) -> None:
        if self._placement.child is self:
            self._placement.instruct(step)
