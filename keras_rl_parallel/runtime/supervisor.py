"""The supervisor of a run's actors and of a sweep's workers."""

import pickle
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.runtime.process import Launcher, Listener, ProcessHandle, ProcessSpec


class Message(NamedTuple):
    """What the process in a slot has sent. Its last is the `Exit` that says how it ended."""

    slot: int
    process: ProcessHandle
    content: object


class Supervisor:
    """Runs a process in each numbered slot, and delivers all their messages on one queue.

    Whatever a process has sent is dropped once it is stopped, so its successor starts clean.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher  # It may be replaced until the first start.
        self.processes: dict[int, ProcessHandle] = {}
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._stopping: dict[int, threading.Thread] = {}

    @property
    def has_events(self) -> bool:
        return not self._events.empty()

    def start(
        self, slot: int, spec: ProcessSpec, log: Path | None, intercept: Callable[[Any], object]
    ) -> ProcessHandle:
        """`intercept` gets each message at once, in another thread, and returns what to deliver."""

        def deliver(content: object) -> None:
            if content is not None:
                self._events.put(lambda: self._if_current(Message(slot, process, content)))

        listener = Listener(lambda payload: deliver(intercept(pickle.loads(payload))), deliver)
        self.processes[slot] = process = self.launcher.start(slot, spec, listener, log)
        return process

    def post(self, event: object) -> None:
        """Add an event from any thread, so that the caller has one queue to wait on."""
        self._events.put(lambda: event)

    def receive(self, seconds: float) -> object | None:
        """The next `Message` or posted event, or None if there is none so soon."""
        try:
            return self._events.get(timeout=seconds)()
        except queue.Empty:
            return None

    def stop(self, slot: int, seconds: float = CLOSE_SECONDS, children_seconds: float = 0) -> None:
        """Ask a process to exit, and kill it and then its children if they take longer."""
        _stop(self.processes.pop(slot), seconds, children_seconds)

    def stop_in_background(self, slot: int) -> None:
        arguments = self.processes.pop(slot), CLOSE_SECONDS, 0
        self._stopping[slot] = threading.Thread(target=_stop, args=arguments, daemon=True)
        self._stopping[slot].start()

    def is_empty(self, slot: int) -> bool:
        """Whether the slot's last process and its children are gone, with their ports."""
        is_stopping = slot in self._stopping and self._stopping[slot].is_alive()
        return not (is_stopping or slot in self.processes)

    def dismiss(self) -> None:
        """Ask every process to exit."""
        for process in self.processes.values():
            process.dismiss()

    def close(self, seconds: float) -> None:
        """Give the processes so long to exit, then kill whatever is left."""
        deadline = time.monotonic() + seconds
        try:
            self.dismiss()
            for process in self.processes.values():
                process.wait(deadline - time.monotonic())
        finally:
            self.launcher.close()
            for thread in self._stopping.values():
                thread.join()

    def _if_current(self, message: Message) -> Message | None:
        return message if self.processes.get(message.slot) is message.process else None


def _stop(process: ProcessHandle, seconds: float, children_seconds: float) -> None:
    process.dismiss()
    process.wait(seconds)
    process.clear(children_seconds)
