"""A sweep's worker processes, as the calling process sees them."""

import contextlib
import itertools
import math
import pickle
import queue
import threading
import time
from pathlib import Path
from typing import NamedTuple

from keras_rl_parallel.cluster.lacking import lacking_file, lacking_package
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.registry import export_registrations
from keras_rl_parallel.processes.child import Ending, Listener, Need, Site
from keras_rl_parallel.processes.launch import THREAD_VARIABLES, Launch
from keras_rl_parallel.processes.local import ThisMachine
from keras_rl_parallel.sweeps.messages import Beat, Hello, IndexRequest, Job, Outcome, Ready
from keras_rl_parallel.sweeps.mirror import Mirror, Piece, Whole
from keras_rl_parallel.sweeps.worker import LAST_CHECKPOINT_SECONDS

# Set for each worker, and inherited by its actors and their children.
MARKER = "KRP_SWEEP"
# TensorFlow does not give back all that an agent took.
_MOST_GROWTH_BYTES = 1 << 30
_FAILED_STARTS = 3
_LOG_TAIL_LINES = 12


class Death(NamedTuple):
    message: str
    is_lost: bool = False  # With its node, through no fault of its trial.


class Worker:
    def __init__(
        self, place: int, site: Site, threads: int, log: Path, events: queue.SimpleQueue["Event"]
    ) -> None:
        self.place = place
        self.need = site.need
        self.ready: Ready | None = None
        self.job: Job | None = None
        self.kept: tuple[str, ...] = ()
        self.steps = 0
        self._events = events
        self._indices = IndexLease()
        self._mirrors: dict[str, Mirror] = {}
        launch = Launch("sweeps.worker", MARKER, dict.fromkeys(THREAD_VARIABLES, str(threads)))
        self._child = site.start(place, launch, Listener(self._hear, self._report_end), log)
        self.node = self._child.node
        self._child.send(Hello(place, export_registrations(), is_remote=bool(self.node)))

    def start(self, job: Job) -> None:
        self.job, self.steps = job, 0
        if self.node:
            self._mirrors = {key: self._mirrors[key] for key in self._mirrors.keys() & self.kept}
            self._mirrors[job.key] = self._mirrors.get(job.key) or Mirror(job.key, job.folder)
            threading.Thread(target=self._send_with_folder, args=(job,), daemon=True).start()
        else:
            self._child.send(job)

    def dismiss(self) -> None:
        self._child.dismiss()

    def close(self, seconds: float) -> None:
        """Its envs' indices are free only once its actors are gone."""
        self.dismiss()
        self._child.wait(seconds)
        self._child.clear(CLOSE_SECONDS + 1 if self.job and seconds > 0 else 0)
        self._indices.release()
        if self.job and (mirror := self._mirrors.pop(self.job.key, None)):
            mirror.discard_arrivals()

    def _send_with_folder(self, job: Job) -> None:
        def post(message: Piece | Whole) -> None:
            self._child.send(message)
            self._child.flush()  # Or a large replay would pile up in memory on its way.

        try:
            self._mirrors[job.key].send(post)
            self._child.send(job)
        except OSError as error:
            self._events.put((self, RunError(f"Could not read {job.folder}: {error}")))

    def _hear(self, payload: bytes) -> None:
        message = pickle.loads(payload)
        if isinstance(message, IndexRequest):
            self._child.send(self._indices.take(message.size))
        elif isinstance(message, Beat):
            self.steps = message.steps
        elif not isinstance(message, Piece | Whole):
            self._events.put((self, message))
        elif mirror := self._mirrors.get(message.key):
            try:
                mirror.take(message)
            except OSError as error:
                del self._mirrors[message.key]  # What follows would make a checkpoint with gaps.
                self._events.put((self, RunError(f"Could not write {mirror.folder}: {error}")))

    def _report_end(self, ending: Ending) -> None:
        lines = ending.last_output.splitlines()[-_LOG_TAIL_LINES:]
        output = " Its last output:\n\n" + "\n".join(lines) if lines else ""
        where = f" on the node {self.node}" if self.node else ""
        message = f"A worker{where} {ending.describe('a trial')}.{output}"
        self._events.put((self, Death(message, bool(ending.lost_because))))


Event = tuple[Worker, Ready | Outcome | Death | RunError]


class Crew:
    def __init__(self, marker: str, logs: Path, threads: int) -> None:
        self.site: Site = ThisMachine(marker, has_janitor=False)  # May be set until `staff`.
        self.threads = threads
        self.workers: list[Worker] = []
        self.first_ready: Ready | None = None
        self._logs = logs
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._failed_starts = 0

    @property
    def idle(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.ready and not worker.job]

    @property
    def is_starting(self) -> bool:
        return self.site.is_placing or any(worker.ready is None for worker in self.workers)

    def staff(self, count: int) -> None:
        """On a cluster, those that it has no room for yet start in a later call."""
        taken = {worker.place for worker in self.workers}
        free = (place for place in itertools.count() if place not in taken)
        places = list(itertools.islice(free, max(0, count - len(taken))))
        self.site.keep_only({*taken, *places})
        for place in filter(self.site.has_room, places):
            log = self._logs / f"worker-{place}.log"
            self.workers.append(Worker(place, self.site, self.threads, log, self._events))

    def resize(self, need: Need, count: int) -> None:
        """Between rounds: let go the workers that hold too little of a node, or others' room."""
        self.site.need, self.threads = need, max(1, math.floor(need.cpus) - 1)
        for worker in list(self.workers):
            room = sum(node.room_for(worker.need) for node in self.site.nodes)
            is_small = any(held < wanted for held, wanted in zip(worker.need, need, strict=True))
            if is_small or (worker.need[:2] != need[:2] and room < count):
                self._retire(worker)
        self.site.keep_only({worker.place for worker in self.workers})

    def receive(self, seconds: float) -> tuple[Job, Outcome | Death] | None:
        """The end of a job, if one comes so soon."""
        self.site.look()
        try:
            worker, message = self._events.get(timeout=seconds)
        except queue.Empty:
            return None
        if worker not in self.workers:
            return None
        job = worker.job
        if isinstance(message, RunError):
            raise message
        if isinstance(message, Ready):
            worker.ready, self.first_ready = message, self.first_ready or message
            self._failed_starts = 0
            return None
        failure = message.error if isinstance(message, Outcome) else message.message
        lack = lacking_package(worker.node, failure or "", learns=True)
        if lack := lack or lacking_file(worker.node, failure or ""):
            raise RunError(lack)
        if isinstance(message, Outcome):
            assert worker.ready is not None
            worker.job, worker.kept = None, message.kept
            if message.bytes > worker.ready.bytes + _MOST_GROWTH_BYTES:
                self._retire(worker)
        else:
            self._retire(worker)
            self._failed_starts += worker.ready is None and not message.is_lost
            if self._failed_starts >= _FAILED_STARTS:
                raise RunError(f"The sweep's workers do not start. {message.message}")
        return (job, message) if job else None

    def close(self) -> None:
        with contextlib.closing(self.site):
            self.dismiss()

    def dismiss(self) -> None:
        """Running trials get some time to write their checkpoints."""
        deadline = time.monotonic() + LAST_CHECKPOINT_SECONDS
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
