"""Runs a sweep or a refinement from wherever it stands, and leaves it resumable in any case."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

from keras_rl_parallel.common import machine
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.sweeps import selection
from keras_rl_parallel.sweeps.cluster_plan import ClusterPlan
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.env_profiler import check_same_envs, profile_envs
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.gpu_use import GpuUse
from keras_rl_parallel.sweeps.planning import Capacity, Planner
from keras_rl_parallel.sweeps.records import Round, SweepRecord
from keras_rl_parallel.sweeps.reporters import Reporters
from keras_rl_parallel.sweeps.rounds import RoundScheduler
from keras_rl_parallel.sweeps.worker import LAST_CHECKPOINT_SECONDS
from keras_rl_parallel.sweeps.worker_pool import MARKER, WorkerPool
from keras_rl_parallel.training.session import Session, Stopped

_POLL_SECONDS = 0.1
_SAVE_SECONDS = 5.0
_REPORT_SECONDS = 2.0  # Kept back from the budget, for the closing report.
_OVERRUN = 0.05
_PROFILING_SHARE = 0.15


class Controller:
    """Carries out one call of `sweep` or `refine`, round by round."""

    def __init__(
        self, definition: Definition, folder: SweepFolder, reporters: Reporters, started: float
    ) -> None:
        self.record = definition.new_record()
        self.session = Session()
        self._definition = definition
        self._folder = folder
        self._reporters = reporters
        self._started = self._saved_at = started
        self._earlier_seconds = 0.0
        self._budget = math.inf
        self._unsaved = 0  # Writes of the record that have failed in a row.
        self._scheduler: RoundScheduler | None = None
        self._cluster_plan: ClusterPlan | None = None
        options, cores = definition.options, machine.usable_cores()
        at_once = cores if isinstance(options.parallel, str) else options.parallel
        self._first_workers = min(at_once, definition.trial_count)
        threads = max(1, cores // self._first_workers - 1)
        self._pool = WorkerPool(self.session.marker, folder.root.logs, threads)

    def sweep(self) -> None:
        self._control(self._sweep)

    def refine(self, choose: Callable[[SweepRecord], None], request: dict[str, Any]) -> None:
        """`choose` puts the winners back in training, unless the request is already under way."""
        self._control(lambda: self._refine(choose, request))

    def _control(self, work: Callable[[], None]) -> None:
        session = self.session
        # A dead sweep's workers may still be writing their checkpoints.
        lock = session.locked(self._folder.root, self._status, MARKER, LAST_CHECKPOINT_SECONDS)
        with session.interrupts.installed(), lock, contextlib.ExitStack() as steps:
            # Each runs even if an earlier one raises.
            steps.callback(lambda: self._reporters.end(session.stop_reason, session.error))
            steps.callback(self._save)
            steps.callback(self._pool.close)
            steps.callback(setattr, self, "_scheduler", None)
            with session.recording_end():
                self._read_record()
                work()
                session.stop_reason = "finished"

    def _read_record(self) -> None:
        if stored := self._folder.read():
            self._definition.check_resumes(stored, self._folder.path)
            with self.session.interrupts:
                check_same_envs(self._definition, stored, self._folder.path)
            self.record, self._earlier_seconds = stored, stored.seconds

    def _sweep(self) -> None:
        record, seconds = self.record, self._definition.options.seconds
        if seconds != record.terms["seconds"]:
            record.terms["seconds"] = seconds
            if not any(round.refinement for round in record.rounds):
                selection.reopen(record)
        self._reporters.begin(record)
        if record.is_finished:
            return
        self._budget = seconds or math.inf
        selection.retry_failures(record)
        planner = self._prepare()
        while round := record.open_round or planner.next_round(self._seconds_left):
            self._run_round(planner, round)
        selection.finish(record)

    def _refine(self, choose: Callable[[SweepRecord], None], request: dict[str, Any]) -> None:
        record, pending = self.record, self.record.open_round
        if not record.is_finished:
            raise RunError("This sweep is not finished. Run it with `resume=True`, then refine.")
        if pending and pending.refinement != request:
            selection.close_round(self._definition, record, pending)
            selection.finish(record)
        if not record.open_round:
            choose(record)
        selection.retry_failures(record)
        self._reporters.begin(record)
        planner = self._prepare()
        round = record.open_round or planner.refinement(request["steps"])
        round.refinement = request
        self._run_round(planner, round)
        selection.finish(record)

    def _prepare(self) -> Planner:
        record, pool, cluster = self.record, self._pool, self._definition.options.cluster
        if cluster:
            with self.session.interrupts:
                log = self._folder.root.logs / "ray.log"
                self._cluster_plan = ClusterPlan(cluster, self._definition, record, pool, log)
            self._first_workers = min(
                self._cluster_plan.first_workers, self._definition.trial_count
            )
        nodes = pool.launcher.nodes  # Before the workers take their share of this machine's memory.
        workers = max(1, min(self._first_workers, sum(node.memory for node in nodes) >> 31))
        pool.grow_to(workers)

        def poll() -> None:
            self._poll()
            pool.grow_to(workers)

        if not record.rounds:
            deadline = self._started + _PROFILING_SHARE * self._budget
            profile_envs(self._definition, record, deadline, poll)
        self._await(lambda: pool.first_ready is not None, workers)
        assert pool.first_ready is not None
        cluster_plan = self._cluster_plan
        if cluster_plan:
            pool.gpu_use, whole = cluster_plan.gpu_use, cluster_plan.capacity()
        else:
            ready, cores = pool.first_ready, int(nodes[0].cpus)
            pool.gpu_use = GpuUse(self._definition, record, ready.gpus, cores)
            whole = Capacity.of_one(nodes[0], ready, len(pool.gpu_use.numbers))
        planner = Planner(self._definition, record, whole)
        if cluster_plan:
            cluster_plan.begin(planner)
        if math.isfinite(self._budget):  # The time that they take to start cannot be planned with.
            if not record.rounds:
                planner.choose_terms(self._seconds_left)
            self._await(lambda: not pool.is_starting, planner.workers)
        if not record.rounds:
            planner.choose_terms(self._seconds_left)
        self._reporters.announce(planner.workers, whole.gpus, len(whole.nodes))
        return planner

    def _run_round(self, planner: Planner, round: Round) -> None:
        record, pool = self.record, self._pool
        record.rounds += [] if record.open_round else [round]
        self._update_folders()
        self._scheduler = scheduler = RoundScheduler(
            self._definition, record, self._folder, planner, pool, round
        )
        if self._cluster_plan and not scheduler.is_over:
            self._cluster_plan.begin_round(planner, round, scheduler.workers_wanted)
        if math.isfinite(self._budget):
            scheduler.set_deadlines(self._seconds_left)
        while not scheduler.is_over:
            if self._seconds > (1 + _OVERRUN) * self._budget:
                record.note("The time ran out in mid-round, so some scores are from earlier.")
                pool.dismiss()
                break
            has_changed = self._cluster_plan and self._cluster_plan.follow(
                planner, round, scheduler.jobs_left
            )
            if has_changed and math.isfinite(self._budget):
                scheduler.set_deadlines(self._seconds_left)
            pool.grow_to(scheduler.workers_wanted)
            if not self._unsaved:  # On a full disk, a new trial could not even start.
                scheduler.dispatch(self._save)
            self._poll()
            if (ended := pool.receive(_POLL_SECONDS)) and (entry := scheduler.complete(*ended)):
                self._save()
                with self.session.interrupts:
                    self._reporters.trial_ended(*entry)
        error = selection.total_failure(record)
        if error and not round.refinement:  # The round stays open.
            raise RunError(
                "Every trial failed. Mend the cause, and go on with `resume=True` (`--resume`). "
                f"The first failed with:\n\n{error}"
            )
        selection.close_round(self._definition, record, round)
        if error:
            selection.finish(record)
            raise RunError(f"The refinement failed, so the ranking is as it was.\n\n{error}")
        self._update_folders()

    def _await(self, condition: Callable[[], bool], workers: int) -> None:
        self._pool.grow_to(workers)
        while not condition():
            self._poll()
            self._pool.receive(_POLL_SECONDS)
            self._pool.grow_to(workers)

    def _poll(self) -> None:
        """Report and save. Only here is the sweep interrupted, as its record is whole."""
        self.record.seconds = self._seconds
        with self.session.interrupts:
            reason = self._reporters.tick(self._live_steps())
        if reason:
            raise Stopped(reason)
        self.session.check_for_stop()
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self._save()

    def _save(self) -> bool:
        """Write the record, and say whether that worked."""
        self._saved_at, self.record.seconds = time.monotonic(), self._seconds
        if self.record.rounds:
            try:
                self._folder.write(self.record)
            except RunError as error:
                self._unsaved += 1
                if self._unsaved == 1:
                    warnings.warn(
                        f"{error} The sweep goes on, and catches up once it can.", stacklevel=1
                    )
                return False
            self._unsaved = 0
        return True

    def _update_folders(self) -> None:
        """The folders follow the record, so on a full disk they wait until that is written."""
        self._save()
        while self._unsaved:
            time.sleep(_POLL_SECONDS)
            self._poll()
        selection.update_folders(self.record, self._folder)

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def _seconds_left(self) -> float:
        return self._budget - _REPORT_SECONDS - self._seconds

    def _live_steps(self) -> list[list[int]]:
        """For each running trial: its candidate, its seed and its steps."""
        running = dict(self._scheduler.running) if self._scheduler else {}
        jobs = [(worker.job, worker.steps) for worker in list(self._pool.workers)]
        return [
            [entry[0].number, entry[1].seed, max(steps, entry[1].steps)]
            for job, steps in jobs
            if job and (entry := running.get(job.key))
        ]

    def _status(self) -> dict[str, Any]:
        """What `krp status` shows. Another thread calls this, so it only reads."""
        reason = self.session.stop_reason
        reason = None if reason in ("finished", "stopped") else reason
        return {"running": self._live_steps(), "stop_reason": reason}
