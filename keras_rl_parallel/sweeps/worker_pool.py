"""A sweep's worker processes, as the calling process sees them."""

import itertools
import math
import threading
import time
from pathlib import Path

from keras_rl_parallel.actors.messages import Failure
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.registry import export_registrations
from keras_rl_parallel.runtime.local import LocalLauncher
from keras_rl_parallel.runtime.missing_dependencies import missing_dependency
from keras_rl_parallel.runtime.process import (
    THREAD_VARIABLES,
    Exit,
    Launcher,
    ProcessSpec,
    Resources,
)
from keras_rl_parallel.runtime.supervisor import Message, Supervisor
from keras_rl_parallel.sweeps.folder_sync import FilePiece, FolderSync, Manifest
from keras_rl_parallel.sweeps.gpu_use import GpuUse
from keras_rl_parallel.sweeps.messages import (
    IndexRequest,
    Job,
    Outcome,
    Ready,
    StepCount,
    WorkerSetup,
)
from keras_rl_parallel.sweeps.worker import LAST_CHECKPOINT_SECONDS

# Set for each worker, and inherited by its actors and their children.
MARKER = "KRP_SWEEP"
# TensorFlow does not give back all that an agent took.
_MOST_GROWTH_BYTES = 1 << 30
_FAILED_STARTS = 3
_LOG_TAIL_LINES = 12


class Worker:
    """One worker process, with the job that it has and the agents that it keeps."""

    def __init__(self, slot: int, supervisor: Supervisor, threads: int, log: Path) -> None:
        self.slot = slot
        self.resources = supervisor.launcher.resources
        self.ready: Ready | None = None
        self.job: Job | None = None
        self.kept: tuple[str, ...] = ()
        self.steps = 0
        self._supervisor = supervisor
        self._indices = IndexLease()
        self._syncs: dict[str, FolderSync] = {}
        spec = ProcessSpec("sweeps.worker", MARKER, dict.fromkeys(THREAD_VARIABLES, str(threads)))
        self._process = supervisor.start(slot, spec, log, self._intercept)
        self.node = self._process.node
        self._process.send(WorkerSetup(slot, export_registrations(), is_remote=bool(self.node)))

    def start(self, job: Job) -> None:
        self.job, self.steps = job, 0
        if self.node:
            self._syncs = {key: self._syncs[key] for key in self._syncs.keys() & self.kept}
            self._syncs[job.key] = self._syncs.get(job.key) or FolderSync(job.key, job.folder)
            threading.Thread(target=self._send_with_folder, args=(job,), daemon=True).start()
        else:
            self._process.send(job)

    def stop(self, seconds: float) -> None:
        """Its envs' indices are free only once its actors are gone."""
        has_actors = self.job is not None and seconds > 0
        self._supervisor.stop(self.slot, seconds, (CLOSE_SECONDS + 1) * has_actors)
        self._indices.release()
        if self.job and (sync := self._syncs.pop(self.job.key, None)):
            sync.discard_arrivals()

    def _send_with_folder(self, job: Job) -> None:
        def post(message: FilePiece | Manifest) -> None:
            self._process.send(message)
            self._process.flush()  # Or a large replay would pile up in memory on its way.

        try:
            self._syncs[job.key].send(post)
            self._process.send(job)
        except OSError as error:
            self._supervisor.post(RunError(f"Could not read {job.folder}: {error}"))

    def _intercept(self, message: object) -> object:
        """Answer what cannot wait for the sweep's loop, and pass the rest on."""
        if isinstance(message, IndexRequest):
            self._process.send(self._indices.take(message.size))
        elif isinstance(message, StepCount):
            self.steps = message.steps
        elif not isinstance(message, FilePiece | Manifest):
            return message
        elif sync := self._syncs.get(message.key):
            try:
                sync.take(message)
            except OSError as error:
                del self._syncs[message.key]  # What follows would make a checkpoint with gaps.
                self._supervisor.post(RunError(f"Could not write {sync.folder}: {error}"))
        return None


class WorkerPool:
    """Starts workers as they are wanted, and replaces those that die or have grown too large."""

    def __init__(self, marker: str, logs: Path, threads: int) -> None:
        self.supervisor = Supervisor(LocalLauncher(marker, has_reaper=False))
        self.threads = threads
        self.workers: list[Worker] = []
        self.first_ready: Ready | None = None
        self.gpu_use: GpuUse | None = None  # Set before the first job.
        self._logs = logs
        self._failed_starts = 0

    @property
    def launcher(self) -> Launcher:
        return self.supervisor.launcher

    @property
    def idle(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.ready and not worker.job]

    @property
    def is_starting(self) -> bool:
        return self.launcher.is_placing or any(worker.ready is None for worker in self.workers)

    def grow_to(self, count: int) -> None:
        """Start workers. On a cluster, those with no room yet start in a later call."""
        taken = {worker.slot for worker in self.workers}
        free = (slot for slot in itertools.count() if slot not in taken)
        slots = list(itertools.islice(free, max(0, count - len(taken))))
        self.launcher.keep_only({*taken, *slots})
        for slot in filter(self.launcher.has_room, slots):
            log = self._logs / f"worker-{slot}.log"
            self.workers.append(Worker(slot, self.supervisor, self.threads, log))

    def resize(self, resources: Resources, count: int) -> None:
        """Between rounds: let go the workers that hold too little of a node, or others' room."""
        self.launcher.resources, self.threads = resources, max(1, math.floor(resources.cpus) - 1)
        for worker in list(self.workers):
            room = sum(node.room_for(worker.resources) for node in self.launcher.nodes)
            is_small = any(
                held < wanted for held, wanted in zip(worker.resources, resources, strict=True)
            )
            if is_small or (worker.resources[:2] != resources[:2] and room < count):
                self._retire(worker)
        self.launcher.keep_only({worker.slot for worker in self.workers})

    def receive(self, seconds: float) -> tuple[Job, Outcome | Failure] | None:
        """The end of a job, if one comes so soon."""
        self.launcher.poll()
        if isinstance(event := self.supervisor.receive(seconds), RunError):
            raise event
        if not isinstance(event, Message):
            return None
        worker = next(worker for worker in self.workers if worker.slot == event.slot)
        job, message = worker.job, event.content
        if isinstance(message, Ready):
            worker.ready, self.first_ready = message, self.first_ready or message
            self._failed_starts = 0
            return None
        assert isinstance(message, Outcome | Exit)
        ending = message if isinstance(message, Outcome) else _failure_of(worker, message)
        text = ending.error if isinstance(ending, Outcome) else ending.message
        if missing := missing_dependency(worker.node, text or "", learns=True):
            raise RunError(missing)
        if isinstance(ending, Outcome):
            assert worker.ready is not None
            worker.job, worker.kept = None, ending.kept
            if ending.bytes > worker.ready.bytes + _MOST_GROWTH_BYTES:
                self._retire(worker)
        else:
            self._retire(worker)
            self._failed_starts += worker.ready is None and not ending.is_lost
            if self._failed_starts >= _FAILED_STARTS:
                raise RunError(f"The sweep's workers do not start. {text}")
        return (job, ending) if job else None

    def close(self) -> None:
        try:
            self.dismiss()
        finally:
            self.supervisor.close(0)

    def dismiss(self) -> None:
        """Stop all workers. Running trials get some time to write their checkpoints."""
        deadline = time.monotonic() + LAST_CHECKPOINT_SECONDS
        self.supervisor.dismiss()
        while self.workers:
            self.workers.pop().stop(deadline - time.monotonic())

    def _retire(self, worker: Worker) -> None:
        worker.stop(CLOSE_SECONDS)
        self.workers.remove(worker)


def _failure_of(worker: Worker, ending: Exit) -> Failure:
    lines = ending.last_output.splitlines()[-_LOG_TAIL_LINES:]
    output = " Its last output:\n\n" + "\n".join(lines) if lines else ""
    where = f" on the node {worker.node}" if worker.node else ""
    message = f"A worker{where} {ending.describe('a trial')}.{output}"
    return Failure(message, bool(ending.lost_because))
