"""An actor in a process of its own, as the run sees it."""

import contextlib
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from keras_rl_parallel.actors import channel, family
from keras_rl_parallel.actors.messages import Command, Failure, Pulse, Setup
from keras_rl_parallel.common.children import THREAD_VARIABLES, python_command
from keras_rl_parallel.common.machine import CLOSE_SECONDS

_LOG_TAIL_BYTES = 3000
_PACKAGE = str(Path(__file__).parent.parent)


class Janitor:
    """A tiny process that ends a pool's actors and their children if the run is killed."""

    def __init__(self, marker: str) -> None:
        self.marker = marker
        self._process = subprocess.Popen(
            python_command("actors.family", "janitor"),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.tell(marker)

    def tell(self, line: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(f"{line}\n".encode())

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class ProcessActor:
    """Threads do the reading and writing, so that one stuck actor never holds up the run."""

    def __init__(
        self, setup: Setup, post: Callable[[object], None], log: Path | None, janitor: Janitor
    ) -> None:
        self.signs_of_life = 0
        self.is_starting = True
        self._janitor = janitor
        self._marker = f"{janitor.marker}/{setup.actor}/{setup.life}/"
        self._hung_for: float | None = None
        self._number = setup.actor
        self._post = post
        self._log: IO[bytes] = log.open("a+b") if log else tempfile.TemporaryFile()  # noqa: SIM115
        self._log_start = self._log.seek(0, os.SEEK_END)
        self._process = subprocess.Popen(
            python_command("actors.entry", "main"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment(),
            start_new_session=True,  # Ctrl-C is for the run to handle.
        )
        self.pid = self._process.pid
        janitor.tell(self.pid)
        self._outbox: queue.SimpleQueue[Setup | Command | None] = queue.SimpleQueue()
        self._outbox.put(setup)
        self._dismissed = False
        self._threads = [
            threading.Thread(target=job, name=f"krp-actor-{setup.actor}", daemon=True)
            for job in (self._write, self._read, self._watch)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, command: Command) -> None:
        self._outbox.put(command)

    def dismiss(self) -> None:
        """Ask it to close its envs and exit."""
        self._dismissed = True
        self._outbox.put(None)

    def wait(self, seconds: float) -> None:
        self._threads[-1].join(max(0.0, seconds))

    def kill_as_hung(self, seconds: float) -> None:
        self._hung_for = seconds
        if hasattr(signal, "SIGUSR2"):
            self._process.send_signal(signal.SIGUSR2)
            time.sleep(0.05)  # For it to write its stack to the log.
        self._process.kill()

    def retire(self) -> None:
        """End a failed actor and its children. It may take seconds."""
        self.dismiss()
        self.wait(CLOSE_SECONDS)
        family.kill_family(self._marker, [self.pid])
        self.release()

    def release(self) -> None:
        self._process.kill()
        self._janitor.tell(-self.pid)
        for thread in self._threads:
            thread.join(timeout=1)
        self._log.close()

    def _environment(self) -> dict[str, str]:
        return {
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "PYTHONHASHSEED": "0",  # An env that iterates over a set must repeat in sync mode.
            **os.environ,
            **dict.fromkeys([*THREAD_VARIABLES, "TF_NUM_INTEROP_THREADS"], "1"),
            "CUDA_VISIBLE_DEVICES": "-1",
            family.MARKER: self._marker,
        }

    def _write(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while (message := self._outbox.get()) is not None:
                channel.send(pipe, message)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with contextlib.suppress(EOFError, OSError), self._process.stdout as pipe:
            channel.await_greeting(pipe)
            last_pulse = None
            while True:
                message = channel.receive(pipe)
                if not isinstance(message, Pulse):
                    self.signs_of_life += 1
                    self._post(message)
                elif message != last_pulse or message.phase == "idle":
                    self.is_starting, last_pulse = message.phase == "starting", message
                    self.signs_of_life += 1

    def _watch(self) -> None:
        """Report a death. The pipe alone would not show it while a forked child holds it open."""
        code = self._process.wait()
        if self._dismissed:
            return
        self._threads[1].join(timeout=1)  # Its own account of the failure comes first.
        with contextlib.suppress(ValueError):  # The pool may have closed the log meanwhile.
            end = self._log.seek(0, os.SEEK_END)
            self._log.seek(max(self._log_start, end - _LOG_TAIL_BYTES))
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            tail = "\n".join(_without_our_threads(lines))
            output = f" Its last output:\n\n{tail}" if tail else ""
            ending = describe_exit(code, "the env")
            if self._hung_for is not None:
                ending = (
                    f"hung for {self._hung_for:.0f} s and was killed. If the env is only slow, "
                    "raise `step_timeout`"
                )
            self._post(Failure(f"Actor {self._number} {ending}.{output}"))


def _without_our_threads(lines: list[str]) -> list[str]:
    """Of a dump of all stacks, only the user's frames say anything."""
    ours = (_PACKAGE, threading.__file__, 'File "<string>"', "Thread 0x", "Extension modules:")
    return [line for line in lines if line and not any(part in line for part in ours)]


def describe_exit(code: int, task: str) -> str:
    if code >= 0:
        return f"exited with code {code} while running {task}"
    hint = ", perhaps for lack of memory" if code == -9 else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
