"""The main function of a worker process, which loads TensorFlow once and runs many jobs."""

import contextlib
import errno
import faulthandler
import functools
import gc
import os
import pickle
import queue
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO

import psutil

from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.errors import DivergenceError, EnvError, RunError, users_traceback
from keras_rl_parallel.common.user_code import SCRATCH_VARIABLE
from keras_rl_parallel.envs import indices
from keras_rl_parallel.envs.registry import import_registrations
from keras_rl_parallel.learner import devices
from keras_rl_parallel.networks.validation import SpaceMismatch
from keras_rl_parallel.runtime import channel
from keras_rl_parallel.sweeps.folder_sync import FilePiece, Manifest, RemoteFolders
from keras_rl_parallel.sweeps.messages import (
    IndexRequest,
    Job,
    Outcome,
    Ready,
    StepCount,
    TrialSpec,
    WorkerSetup,
)
from keras_rl_parallel.sweeps.trial import JobTimer, Runner, new_runner

LAST_CHECKPOINT_SECONDS = 60.0
_MOST_KEPT_AGENTS = 12
_MOST_KEPT_BYTES = 128 << 20
_SECONDS_BETWEEN_COUNTS = 0.5
# The sweep reports restarts itself, and has the model that the loop did not get to save.
_UNWANTED_WARNINGS = ("(?s).*The actor is restarted", "The run ended .* before `run` returned")


class JobRunner:
    """Runs jobs, and keeps the latest agents, which spares their next round the start-up."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Runner, int]] = {}

    def run(self, job: Job, report_steps: Callable[[int], None]) -> Outcome:
        outcome, is_ours = Outcome(), False
        with warnings.catch_warnings(record=True) as caught:
            for message in _UNWANTED_WARNINGS:
                warnings.filterwarnings("ignore", message)
            try:
                self._run(job, JobTimer(job, report_steps), outcome)
            except Exception as error:
                traceback.print_exc()
                is_explained = isinstance(
                    error, EnvError | DivergenceError | RunError | SpaceMismatch
                )
                outcome.error = str(error) if is_explained else users_traceback(error)
                outcome.is_mismatch, is_ours = (
                    isinstance(error, SpaceMismatch),
                    isinstance(error, RunError),
                )
        gc.collect()
        outcome.warnings = [str(each.message) for each in caught if each.category is UserWarning]
        # Its model or checkpoint may be missing, so the job is run again once there is room.
        told = [outcome.error if is_ours else "", *outcome.warnings]
        outcome.lacked_room = any(_is_about_full_disk(text or "", job) for text in told)
        outcome.kept, outcome.bytes = tuple(self._kept), psutil.Process().memory_info().rss
        return outcome

    def _run(self, job: Job, timer: JobTimer, outcome: Outcome) -> None:
        spec: TrialSpec = pickle.loads(job.pickled_spec)
        runner = self._kept.pop(job.key)[0] if job.key in self._kept else new_runner(spec, job)
        history, outcome.score = runner.run(spec, job, timer)
        outcome.steps, outcome.restarts = history.steps, history.restarts
        outcome.was_cut = timer.has_expired and history.steps < job.steps
        outcome.steps_per_second = timer.steps_per_second
        if runner.is_reusable:
            self._kept[job.key] = runner, spec.agent_spec.costs(spec.settings, spec.env.spaces)[1]
        while (
            len(self._kept) > _MOST_KEPT_AGENTS
            or sum(size for _, size in self._kept.values()) > _MOST_KEPT_BYTES
        ):
            del self._kept[next(iter(self._kept))]


def _is_about_full_disk(text: str, job: Job) -> bool:
    is_full = any(os.strerror(number) in text for number in (errno.ENOSPC, errno.EDQUOT))
    return is_full and str(job.folder) in text


def main() -> None:
    incoming, outgoing = channel.take_pipes()
    faulthandler.enable()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    setup: WorkerSetup = channel.receive(incoming)
    jobs, grants = queue.SimpleQueue[Job | None](), queue.SimpleQueue[tuple[int, ...]]()
    lock, reported_at = threading.Lock(), 0.0

    def send(message: object) -> None:
        with lock, contextlib.suppress(OSError):  # `_listen` ends a worker that nobody hears.
            channel.send(outgoing, message)

    def ask(count: int) -> tuple[int, ...]:
        send(IndexRequest(count))
        if not (granted := grants.get()):
            grants.put(())
            raise SystemExit
        return granted

    def report_steps(steps: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at >= _SECONDS_BETWEEN_COUNTS:
            reported_at = time.monotonic()
            send(StepCount(steps))

    remote_folders = None
    if setup.is_remote:
        remote_folders = RemoteFolders(Path(os.environ[SCRATCH_VARIABLE], "trials"), send)
    threading.Thread(
        target=_listen, args=(incoming, jobs, grants, remote_folders), daemon=True
    ).start()
    indices.draw_from(ask)
    import_registrations(setup.registrations)
    send(load_runtime())
    gc.freeze()  # Collecting after each job need not look through TensorFlow's modules.
    job_runner = JobRunner()
    with contextlib.suppress(SystemExit):
        while job := jobs.get():
            take_gpu(job.gpus, setup.slot)
            hosting = remote_folders.hosting(job) if remote_folders else contextlib.nullcontext(job)
            has_gpu = job.uses_gpu and devices.gpu_names()
            with hosting as job_here, devices.by_default([0] if has_gpu else "cpu"):
                outcome = job_runner.run(job_here, report_steps)
            if remote_folders:
                remote_folders.keep_only(outcome.kept)
            send(outcome)
    os._exit(1)


def load_runtime() -> Ready:
    gpus = tf.config.list_physical_devices("GPU")
    return Ready(len(gpus), time.process_time(), psutil.Process().memory_info().rss)


@functools.cache
def take_gpu(numbers: tuple[int, ...], slot: int) -> None:
    """Hide the other GPUs, on each of which TensorFlow would take memory as it starts."""
    gpus = tf.config.list_physical_devices("GPU")
    # On a cluster, Ray has hidden the others already.
    own = [gpus[numbers[slot % len(numbers)] % len(gpus)]] if numbers and gpus else []
    with contextlib.suppress(RuntimeError):  # The user's module has started TensorFlow.
        tf.config.set_visible_devices(own, "GPU")


def _listen(
    incoming: IO[bytes],
    jobs: queue.SimpleQueue[Job | None],
    grants: queue.SimpleQueue[tuple[int, ...]],
    remote_folders: RemoteFolders | None,
) -> None:
    """When the sweep ends or dies, a trial in training gets to write its checkpoint."""
    try:
        while True:
            message = channel.receive(incoming)
            if isinstance(message, Job):
                jobs.put(message)
            elif remote_folders and isinstance(message, FilePiece | Manifest):
                remote_folders.take(message)
            else:
                grants.put(message)
    except EOFError:
        pass
    except OSError:
        traceback.print_exc()  # Such as a node's full disk.
    signal.raise_signal(signal.SIGTERM)
    jobs.put(None)
    grants.put(())
    time.sleep(LAST_CHECKPOINT_SECONDS)
    os._exit(1)
