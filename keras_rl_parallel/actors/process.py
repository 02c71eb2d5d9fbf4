"""An actor in a process of its own, as the run sees it."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO

from keras_rl_parallel.actors import channel, family
from keras_rl_parallel.actors.messages import Command, Failure, Setup

# A fresh interpreter: fork hangs once TensorFlow has started, and multiprocessing's spawn would
# run the user's script again.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from keras_rl_parallel.actors.entry import main; main()"
)
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
_LOG_TAIL_BYTES = 3000


class ProcessActor:
    """Threads do the reading and writing, so that one stuck actor never holds up the run."""

    def __init__(self, setup: Setup, post: Callable[[object], None], log: Path | None) -> None:
        self.marker = uuid.uuid4().hex
        self._number = setup.actor
        self._post = post
        self._log: IO[bytes] = log.open("a+b") if log else tempfile.TemporaryFile()  # noqa: SIM115
        self._log_start = self._log.seek(0, os.SEEK_END)
        paths = [str(Path(path).absolute()) for path in sys.path]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, json.dumps(paths)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self._environment(),
            start_new_session=True,  # Ctrl-C is for the run to handle.
        )
        self.pid = self._process.pid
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

    def release(self) -> None:
        self._process.kill()
        for thread in self._threads:
            thread.join(timeout=1)
        self._log.close()

    def _environment(self) -> dict[str, str]:
        return {
            "PYTHONHASHSEED": "0",  # An env that iterates over a set must repeat in sync mode.
            **os.environ,
            **dict.fromkeys(_THREAD_VARIABLES, "1"),
            "CUDA_VISIBLE_DEVICES": "-1",
            family.MARKER: self.marker,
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
            while True:
                self._post(channel.receive(pipe))

    def _watch(self) -> None:
        """Report a death. The pipe alone would not show it while a forked child holds it open."""
        code = self._process.wait()
        if self._dismissed:
            return
        self._threads[1].join(timeout=1)  # Its own account of the failure comes first.
        with contextlib.suppress(ValueError):  # The pool may have closed the log meanwhile.
            end = self._log.seek(0, os.SEEK_END)
            self._log.seek(max(self._log_start, end - _LOG_TAIL_BYTES))
            tail = self._log.read().decode(errors="replace").strip()
            output = f" Its last output:\n\n{tail}" if tail else ""
            self._post(Failure(self._number, f"Actor {self._number} {_ending(code)}.{output}"))


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} while running the env"
    hint = ", perhaps for lack of memory" if code == -9 else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
