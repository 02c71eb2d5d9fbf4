"""Runs a sweep or a refinement from wherever it stands, and leaves it resumable in any case."""

import contextlib
import math
import time
import uuid
import warnings
from collections.abc import Callable
from typing import Any

from keras_rl_parallel.common import machine
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.processes import family
from keras_rl_parallel.storage.ownership import Ownership
from keras_rl_parallel.sweeps import selection
from keras_rl_parallel.sweeps.audience import Audience
from keras_rl_parallel.sweeps.crew import MARKER, Crew
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.machine import Machine
from keras_rl_parallel.sweeps.planning import Planner
from keras_rl_parallel.sweeps.posting import Posting
from keras_rl_parallel.sweeps.records import Round, SweepRecord
from keras_rl_parallel.sweeps.rounds import RoundPlay
from keras_rl_parallel.sweeps.same_envs import check_same_envs
from keras_rl_parallel.sweeps.survey import survey_envs
from keras_rl_parallel.sweeps.worker import LAST_CHECKPOINT_SECONDS
from keras_rl_parallel.training.interrupts import Interrupts, Terminated

_LOOK_SECONDS = 0.1
_SAVE_SECONDS = 5.0
_REPORT_SECONDS = 2.0  # Kept back from the budget, for the closing report.
_OVERRUN = 0.05
_SURVEY_SHARE = 0.15
_STOP_REASONS = {KeyboardInterrupt: "interrupted", Terminated: "terminated"}


class _Stop(Exception):
    """`krp stop` or a callback ends the sweep."""


class Conductor:
    """For one call of `sweep` or `refine`."""

    def __init__(
        self, definition: Definition, folder: SweepFolder, audience: Audience, started: float
    ) -> None:
        self.record = definition.new_record()
        self.stop_reason: str | None = None
        self._definition = definition
        self._folder = folder
        self._audience = audience
        self._started = self._saved_at = started
        self._earlier_seconds = 0.0
        self._budget = math.inf
        self._unsaved = 0  # Writes of the record that have failed in a row.
        self._interrupts = Interrupts()
        self._play: RoundPlay | None = None
        self._posting: Posting | None = None
        options, cores = definition.options, machine.usable_cores()
        at_once = cores if isinstance(options.parallel, str) else options.parallel
        self._first_workers = min(at_once, definition.trial_count)
        self._marker = uuid.uuid4().hex
        threads = max(1, cores // self._first_workers - 1)
        self._crew = Crew(self._marker, folder.root.logs, threads)

    def sweep(self) -> None:
        self._conduct(self._sweep)

    def refine(self, choose: Callable[[SweepRecord], None], request: dict[str, Any]) -> None:
        """`choose` puts the winners back in training, unless the request is already under way."""
        self._conduct(lambda: self._refine(choose, request))

    def _conduct(self, work: Callable[[], None]) -> None:
        with self._interrupts.installed():
            self._ownership = ownership = Ownership(self._folder.root, self._marker, self._status)
            error: BaseException | None = None
            try:
                self._take_over()
                work()
                self.stop_reason = "finished"
            except _Stop as stop:
                self.stop_reason = str(stop)
            except BaseException as raised:
                self.stop_reason = _STOP_REASONS.get(type(raised), "error")
                error = raised if self.stop_reason == "error" else None
                raise
            finally:
                state = {"finished": "finished", "error": "failed"}.get(str(self.stop_reason))
                text = f"{type(error).__name__}: {error}" if error else None
                with contextlib.ExitStack() as steps:  # Each runs even if an earlier one raises.
                    steps.callback(ownership.release, state or "stopped", text)
                    steps.callback(self._audience.end, self.stop_reason, error)
                    steps.callback(self._save)
                    self._play = None
                    self._crew.close()

    def _take_over(self) -> None:
        predecessor = self._ownership.predecessor
        if predecessor.get("state") == "dead" and len(marker := str(predecessor.get("marker"))) > 8:
            with self._interrupts:  # Its workers are writing their checkpoints.
                family.await_family(MARKER, marker, LAST_CHECKPOINT_SECONDS)
        if stored := self._folder.read():
            self._definition.check_resumes(stored, self._folder.path)
            with self._interrupts:
                check_same_envs(self._definition, stored, self._folder.path)
            self.record, self._earlier_seconds = stored, stored.seconds

    def _sweep(self) -> None:
        record, seconds = self.record, self._definition.options.seconds
        if seconds != record.terms["seconds"]:
            record.terms["seconds"] = seconds
            if not any(round.refinement for round in record.rounds):
                selection.reopen(record)
        self._audience.begin(record)
        if record.is_finished:
            return
        self._budget = seconds or math.inf
        selection.retry_failures(record)
        planner = self._prepare()
        while round := record.open_round or planner.next_round(self._seconds_left):
            self._play_round(planner, round)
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
        self._audience.begin(record)
        planner = self._prepare()
        round = record.open_round or planner.refinement(request["steps"])
        round.refinement = request
        self._play_round(planner, round)
        selection.finish(record)

    def _prepare(self) -> Planner:
        record, crew, cluster = self.record, self._crew, self._definition.options.cluster
        if cluster:
            with self._interrupts:
                log = self._folder.root.logs / "ray.log"
                self._posting = Posting(cluster, self._definition, record, crew, log)
            self._first_workers = min(self._posting.first_workers, self._definition.trial_count)
        nodes = crew.site.nodes  # Before the workers take their share of this machine's memory.
        workers = max(1, min(self._first_workers, sum(node.memory for node in nodes) >> 31))
        crew.staff(workers)

        def look_around() -> None:
            self._look_around()
            crew.staff(workers)

        if not record.rounds:
            deadline = self._started + _SURVEY_SHARE * self._budget
            survey_envs(self._definition, record, deadline, look_around)
        self._await(lambda: crew.first_ready is not None, workers)
        assert crew.first_ready is not None
        posting = self._posting
        whole = posting.machine() if posting else Machine.of_one(nodes[0], crew.first_ready)
        planner = Planner(self._definition, record, whole)
        if posting:
            posting.begin(planner)
        if math.isfinite(self._budget):  # The time that they take to start cannot be planned with.
            if not record.rounds:
                planner.settle_terms(self._seconds_left)
            self._await(lambda: not crew.is_starting, planner.workers)
        if not record.rounds:
            planner.settle_terms(self._seconds_left)
        self._audience.announce(planner.workers, whole.gpus, len(whole.nodes))
        return planner

    def _play_round(self, planner: Planner, round: Round) -> None:
        record, crew = self.record, self._crew
        record.rounds += [] if record.open_round else [round]
        self._tidy()
        self._play = play = RoundPlay(self._definition, record, self._folder, planner, crew, round)
        if self._posting and not play.is_over:
            self._posting.begin_round(planner, round, play.workers_wanted)
        if math.isfinite(self._budget):
            play.set_deadlines(self._seconds_left)
        while not play.is_over:
            if self._seconds > (1 + _OVERRUN) * self._budget:
                record.note("The time ran out in mid-round, so some scores are from earlier.")
                crew.dismiss()
                break
            has_changed = self._posting and self._posting.follow(planner, round, play.jobs_left)
            if has_changed and math.isfinite(self._budget):
                play.set_deadlines(self._seconds_left)
            crew.staff(play.workers_wanted)
            if not self._unsaved:  # On a full disk, a new trial could not even start.
                play.dispatch()
            self._look_around()
            if (ended := crew.receive(_LOOK_SECONDS)) and (entry := play.book(*ended)):
                self._save()
                with self._interrupts:
                    self._audience.trial_ended(*entry)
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
        self._tidy()

    def _await(self, condition: Callable[[], bool], workers: int) -> None:
        self._crew.staff(workers)
        while not condition():
            self._look_around()
            self._crew.receive(_LOOK_SECONDS)
            self._crew.staff(workers)

    def _look_around(self) -> None:
        """The one place where the sweep is interrupted, as its record is whole here."""
        self.record.seconds = self._seconds
        with self._interrupts:
            reason = self._audience.tick(self._live_steps())
        if reason or self._ownership.stop_requested:
            raise _Stop(reason or "stopped")
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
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
                return
            self._unsaved = 0

    def _tidy(self) -> None:
        """The folders follow the record, so on a full disk they wait until that is written."""
        self._save()
        while self._unsaved:
            time.sleep(_LOOK_SECONDS)
            self._look_around()
        selection.tidy(self.record, self._folder)

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    @property
    def _seconds_left(self) -> float:
        return self._budget - _REPORT_SECONDS - self._seconds

    def _live_steps(self) -> list[list[int]]:
        """For each running trial: its candidate, its seed and its steps."""
        running = dict(self._play.running) if self._play else {}
        jobs = [(worker.job, worker.steps) for worker in list(self._crew.workers)]
        return [
            [entry[0].number, entry[1].seed, max(steps, entry[1].steps)]
            for job, steps in jobs
            if job and (entry := running.get(job.key))
        ]

    def _status(self) -> dict[str, Any]:
        """What `krp status` shows. Another thread calls this, so it only reads."""
        reason = None if self.stop_reason in ("finished", "stopped") else self.stop_reason
        return {"running": self._live_steps(), "stop_reason": reason}
