"""A sweep's worker processes, as the calling process sees them."""

import contextlib
import itertools
import os
import queue
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

from keras_rl_parallel.actors import channel, family
from keras_rl_parallel.actors.process import describe_exit
from keras_rl_parallel.common.children import THREAD_VARIABLES, python_command
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.registry import export_registrations
from keras_rl_parallel.sweeps.messages import Beat, Hello, IndexRequest, Job, Outcome, Ready
from keras_rl_parallel.sweeps.worker import LAST_CHECKPOINT_SECONDS

# Set for each worker, and inherited by its actors and their children.
MARKER = "KRP_SWEEP"
# TensorFlow does not give back all that an agent took.
_MOST_GROWTH_BYTES = 1 << 30
_FAILED_STARTS = 3
_LOG_TAIL_LINES = 12


class Death(NamedTuple):
    message: str


class Worker:
    def __init__(
        self, place: int, marker: str, threads: int, log: Path, events: queue.SimpleQueue["Event"]
    ) -> None:
        self.place = place
        self.ready: Ready | None = None
        self.job: Job | None = None
        self.kept: tuple[str, ...] = ()
        self.steps = 0
        self._marker = marker
        self._log = log
        self._events = events
        self._indices = IndexLease()
        self._lock = threading.Lock()
        environment = {**dict.fromkeys(THREAD_VARIABLES, str(threads)), **os.environ}
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                python_command("sweeps.worker", "main"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                env=environment | {MARKER: marker},
                start_new_session=True,  # Ctrl-C is for the sweep to handle.
            )
        self._reader = threading.Thread(target=self._read, name="krp-worker", daemon=True)
        self._reader.start()

    def start(self, job: Job) -> None:
        self.job, self.steps = job, 0
        self._send(job)

    def dismiss(self) -> None:
        assert self._process.stdin is not None
        with self._lock, contextlib.suppress(OSError):
            self._process.stdin.close()

    def close(self, seconds: float) -> None:
        """Its envs' indices are free only once its actors are gone."""
        self.dismiss()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, seconds))
        self._process.kill()
        self._process.wait()
        if self.job:
            family.await_family(MARKER, self._marker, CLOSE_SECONDS + 1 if seconds > 0 else 0)
        self._reader.join(1)
        self._indices.release()

    def _send(self, message: object) -> None:
        assert self._process.stdin is not None
        with self._lock, contextlib.suppress(OSError, ValueError):
            channel.send(self._process.stdin, message)

    def _read(self) -> None:
        assert self._process.stdout is not None
        self._send(Hello(self.place, export_registrations()))
        with contextlib.suppress(EOFError, OSError), self._process.stdout as pipe:
            channel.await_greeting(pipe)
            while True:
                message = channel.receive(pipe)
                if isinstance(message, IndexRequest):
                    self._send(self._indices.take(message.size))
                elif isinstance(message, Beat):
                    self.steps = message.steps
                else:
                    self._events.put((self, message))
        ending = describe_exit(self._process.wait(), "a trial")
        with contextlib.suppress(OSError):
            lines = self._log.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
            ending += ". Its last output:\n\n" + "\n".join(lines) if lines else "."
        self._events.put((self, Death(f"A worker {ending}")))


Event = tuple[Worker, Ready | Outcome | Death]


class Crew:
    def __init__(self, marker: str, logs: Path, threads: int) -> None:
        self.workers: list[Worker] = []
        self.first_ready: Ready | None = None
        self._marker = marker
        self._logs = logs
        self._threads = threads
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._lives = itertools.count()
        self._failed_starts = 0

    @property
    def idle(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.ready and not worker.job]

    @property
    def is_starting(self) -> bool:
        return any(worker.ready is None for worker in self.workers)

    def staff(self, count: int) -> None:
        while len(self.workers) < count:
            taken = {worker.place for worker in self.workers}
            place = next(place for place in itertools.count() if place not in taken)
            marker, log = f"{self._marker}/{next(self._lives)}/", self._logs / f"worker-{place}.log"
            self.workers.append(Worker(place, marker, self._threads, log, self._events))

    def receive(self, seconds: float) -> tuple[Job, Outcome | Death] | None:
        """The end of a job, if one comes so soon."""
        try:
            worker, message = self._events.get(timeout=seconds)
        except queue.Empty:
            return None
        if worker not in self.workers:
            return None
        job = worker.job
        if isinstance(message, Ready):
            worker.ready, self.first_ready = message, self.first_ready or message
            self._failed_starts = 0
            return None
        if isinstance(message, Outcome):
            assert worker.ready is not None
            worker.job, worker.kept = None, message.kept
            if message.bytes > worker.ready.bytes + _MOST_GROWTH_BYTES:
                self._retire(worker)
        else:
            self._retire(worker)
            self._failed_starts += worker.ready is None
            if self._failed_starts >= _FAILED_STARTS:
                raise RunError(f"The sweep's workers do not start. {message.message}")
        return (job, message) if job else None

    def close(self, seconds: float = LAST_CHECKPOINT_SECONDS) -> None:
        """Give running trials so long to write their checkpoints."""
        deadline = time.monotonic() + seconds
        try:
            for worker in self.workers:
                worker.dismiss()
            while self.workers:
                self.workers[-1].close(deadline - time.monotonic())
                self.workers.pop()
        finally:
            while self.workers:
                self.workers.pop().close(0)

    def _retire(self, worker: Worker) -> None:
        worker.close(CLOSE_SECONDS)
        self.workers.remove(worker)
