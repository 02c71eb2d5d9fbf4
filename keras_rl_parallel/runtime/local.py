"""Processes on this machine."""

import contextlib
import itertools
import math
import os
import platform
import queue
import signal
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Collection
from pathlib import Path

from keras_rl_parallel.common import machine
from keras_rl_parallel.runtime import channel, process_tree
from keras_rl_parallel.runtime.process import (
    LOG_TAIL_BYTES,
    Launcher,
    Listener,
    Node,
    ProcessHandle,
    ProcessSpec,
    append_to_log,
    python_command,
)

_PIPE_BYTES = 1 << 16
_GATHER_SECONDS = 0.01


class Reaper:
    """A tiny process that ends children and their descendants if this process is killed."""

    def __init__(self, marker: str, *, is_orphan: bool = False) -> None:
        self._process = subprocess.Popen(
            python_command("runtime.process_tree", "orphan_reaper" if is_orphan else "reaper"),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            **machine.OWN_PROCESS_GROUP,
        )
        self.tell(marker)

    def tell(self, line: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(f"{line}\n".encode())

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class LocalProcess(ProcessHandle):
    """A child process, with threads that read and write its pipes. `bytes` count as pickled."""

    def __init__(
        self,
        spec: ProcessSpec,
        listener: Listener,
        log: Path | Callable[[bytes], None] | None,
        marker: str,
        reaper: Reaper | None = None,
    ) -> None:
        super().__init__(listener)
        self._log, self._last_output = log, b""
        if isinstance(log, Path):
            append_to_log(log, b"")
        self.is_cleared = False
        self._awaited_since = 0.0
        self._variable, self._marker, self._reaper = spec.marker_variable, marker, reaper
        self._process = subprocess.Popen(
            python_command(spec.module, "main", spec.import_path),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=spec.folder,
            env={**spec.defaults, **os.environ, **spec.overrides, self._variable: marker},
            **machine.OWN_PROCESS_GROUP,  # Ctrl-C is for the parent to handle.
        )
        self.pid = self._process.pid
        if reaper:
            reaper.tell(self.pid)
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=job, name=f"krp-child-{self.pid}", daemon=True)
            for job in (self._write, self._read, self._read_output, self._watch)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: object) -> None:
        self._outbox.put(message)

    def flush(self) -> None:
        self._outbox.put(reached := threading.Event())
        while not reached.wait(0.1) and self._threads[0].is_alive():
            pass

    def dismiss(self) -> None:
        self._outbox.put(None)

    def kill(self, *, show_stack: bool = False) -> None:
        if show_stack and hasattr(signal, "SIGUSR2"):
            self._process.send_signal(signal.SIGUSR2)
            time.sleep(0.05)  # For it to write its stack to the log.
        self._process.kill()

    def clear(self, seconds: float = 0.0) -> None:
        self._process.kill()
        process_tree.await_process_tree(self._variable, self._marker, seconds, [self.pid])
        self.release()

    def release(self) -> None:
        """The end of `clear`, for a caller that has killed the descendants of many at once."""
        self.is_cleared = True
        self.dismiss()
        self._process.kill()
        if self._reaper:
            self._reaper.tell(-self.pid)
        for thread in self._threads:
            thread.join(timeout=1)

    def cpu_seconds(self) -> float:
        return machine.tree_cpu_seconds(self.pid)

    def memory(self) -> int:
        return machine.tree_memory(self.pid)

    def _write(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while (message := self._outbox.get()) is not None:
                if isinstance(message, threading.Event):
                    message.set()
                elif isinstance(message, bytes):
                    channel.send_payload(pipe, message)
                else:
                    channel.send(pipe, message)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with contextlib.suppress(EOFError, OSError), self._process.stdout as pipe:
            channel.await_greeting(pipe)
            while True:
                payload = channel.receive_payload(pipe)
                self._awaited_since = math.inf
                try:
                    self._listener.on_payload(payload)
                finally:
                    self._awaited_since = time.monotonic()

    def _read_output(self) -> None:
        """Through a pipe, so that a full disk cannot make the child's `print` fail."""
        assert self._process.stderr is not None
        with contextlib.suppress(OSError), self._process.stderr as pipe:
            while output := os.read(pipe.fileno(), _PIPE_BYTES):
                self._last_output = (self._last_output + output)[-LOG_TAIL_BYTES:]
                if isinstance(self._log, Path):
                    append_to_log(self._log, output)
                elif self._log:
                    self._log(output)
                if len(output) < _PIPE_BYTES // 4:
                    time.sleep(_GATHER_SECONDS)  # Each wake-up takes Python's lock from the run.

    def _watch(self) -> None:
        """The pipe alone would not show its end while a forked descendant holds that open."""
        code, reader = self._process.wait(), self._threads[1]
        reader.join(timeout=1)
        while reader.is_alive() and time.monotonic() - self._awaited_since < 1:
            reader.join(timeout=0.1)  # A slow listener must still get the last messages.
        self._threads[2].join(timeout=0 if reader.is_alive() else 0.2)  # For its last output.
        self._end(code, self._last_output)


class LocalLauncher(Launcher):
    """Starts processes on this machine. It always has room, as the system shares out the cores."""

    def __init__(self, marker: str, *, has_reaper: bool) -> None:
        """With `has_reaper`, a further process kills the children soon after this one dies."""
        self._marker = marker
        self._has_reaper = has_reaper
        self._reaper: Reaper | None = None
        self._generations = itertools.count()
        self._variable = process_tree.MARKER
        self._children: weakref.WeakSet[LocalProcess] = weakref.WeakSet()

    @property
    def nodes(self) -> list[Node]:
        return [Node(platform.node(), machine.usable_cores(), 0, machine.free_memory())]

    def has_room(self, slot: int) -> bool:
        return True

    def start(
        self, slot: int, spec: ProcessSpec, listener: Listener, log: Path | None
    ) -> LocalProcess:
        if self._has_reaper and not self._reaper:
            self._reaper = Reaper(self._marker)
        marker, self._variable = f"{self._marker}/{next(self._generations)}/", spec.marker_variable
        self._children.add(child := LocalProcess(spec, listener, log, marker, self._reaper))
        return child

    def keep_only(self, slots: Collection[int]) -> None:
        """Nothing is set aside here."""

    def poll(self) -> None:
        """A child's own end tells all that can go wrong here."""

    def close(self) -> None:
        if children := [child for child in self._children if not child.is_cleared]:
            process_tree.kill_process_tree(
                self._marker, [child.pid for child in children], self._variable
            )
        for child in children:
            child.release()
        if self._reaper:
            self._reaper.close()
            self._reaper = None
