"""Runs one round: hands its jobs to the workers, and records what comes back.

With `seconds`, the first jobs on an env get a slice of the time, and how far they come sets the
steps for all the others. So rivals train equally long, however busy the machine is.
"""

import collections
import json
import math
import time
from collections.abc import Callable

from keras_rl_parallel.actors.messages import Failure
from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.text import gist
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.messages import Job, Outcome, TrialSpec
from keras_rl_parallel.sweeps.planning import Planner
from keras_rl_parallel.sweeps.proposals import Proposer
from keras_rl_parallel.sweeps.records import Candidate, Round, SweepRecord, Trial
from keras_rl_parallel.sweeps.selection import lags, most_steps
from keras_rl_parallel.sweeps.worker_pool import Worker, WorkerPool

_TRIES = 3
_LOSSES_PER_TRY = 4
_MOST_WARNINGS = 5
_SECONDS_TO_WAIT_FOR_ROOM = 3.0  # After a job has failed on a full disk.

Entry = tuple[Candidate, Trial]


class RoundScheduler:
    def __init__(
        self,
        definition: Definition,
        record: SweepRecord,
        folder: SweepFolder,
        planner: Planner,
        pool: WorkerPool,
        round: Round,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._definition = definition
        self._record = record
        self._folder = folder
        self._planner = planner
        self._pool = pool
        self._round = round
        self._clock = clock
        self._proposer = Proposer(definition, record, folder, round)
        entries = [
            (candidate, trial)
            for candidate in record.candidates
            if candidate.status == "training"
            for trial in candidate.healthy
            if trial.round < round.number or lags(trial, round, most_steps(record, candidate.env))
        ]
        # The slowest first, so that the round does not end on one of them.
        self._waiting = sorted(entries, key=lambda e: -record.profiles[e[0].env].step_seconds)
        self.running: dict[str, Entry] = {}
        self._ends_at = self._slice_seconds = math.inf
        self._waits_until = 0.0
        self._deaths: collections.Counter[str] = collections.Counter()

    @property
    def is_over(self) -> bool:
        return not (self._waiting or self.running)

    @property
    def workers_wanted(self) -> int:
        return min(self._planner.workers, self.jobs_left)

    @property
    def jobs_left(self) -> int:
        return len(self._waiting) + len(self.running)

    def set_deadlines(self, seconds_left: float) -> None:
        if envs := [candidate.env for candidate, _ in self._waiting]:
            self._slice_seconds = self._planner.slice_of(self._round, envs, seconds_left)
        self._ends_at = self._clock() + seconds_left

    def dispatch(self, save_record: Callable[[], bool]) -> None:
        """Give jobs to the idle workers."""
        while self._pool.idle and self._clock() >= self._waits_until:
            busy = [candidate.env for candidate, _ in self.running.values()]
            envs = {env for env in self._round.steps if self._planner.has_room(busy, env)}
            lag = self._planner.workers
            fitting = [entry for entry in self._waiting if entry[0].env in envs]
            if not (fitting := [e for e in fitting if self._proposer.is_ready(e[0], lag)]):
                return
            worker, entry = self._match(fitting)
            # A trial's folder must never be of other settings than the stored record's.
            if self._proposer.propose(entry[0], lag) and not save_record():
                return
            self._waiting = [other for other in self._waiting if other is not entry]
            self.running[self._key(entry)] = entry
            worker.start(self._job(entry))

    def complete(self, job: Job, outcome: Outcome | Failure) -> Entry | None:
        """Return the trial, unless it is to be tried again."""
        candidate, trial = entry = self.running.pop(job.key)
        if isinstance(outcome, Failure):
            # A node is seldom lost through a trial, but one that fills its memory may be.
            self._deaths[job.key] += 1 if outcome.is_lost else _LOSSES_PER_TRY
            if self._deaths[job.key] < _TRIES * _LOSSES_PER_TRY:
                self._waiting.insert(0, entry)
                return None
            outcome = Outcome(error=outcome.message)
        if outcome.lacked_room:
            self._waiting.insert(0, entry)
            self._waits_until = self._clock() + _SECONDS_TO_WAIT_FOR_ROOM
            return None
        trial.round, trial.error = self._round.number, outcome.error
        seen = dict.fromkeys([*trial.warnings, *map(gist, outcome.warnings)])
        trial.warnings = list(seen)[:_MOST_WARNINGS]
        if outcome.is_mismatch:
            candidate.status, candidate.reason = "skipped", outcome.error
            self._waiting = [other for other in self._waiting if other[0] is not candidate]
        if outcome.error is None:
            trial.steps, trial.restarts = outcome.steps, outcome.restarts
            trial.score = outcome.score
            trial.could_go_on = outcome.was_cut or outcome.steps >= job.steps
            if outcome.steps_per_second:
                trial.pace = outcome.steps_per_second / self._planner.rate(
                    candidate.env, job.actors
                )
            self._equalize_steps(candidate.env, was_cut=outcome.was_cut)
        return None if any(other[1] is trial for other in self._waiting) else entry

    def _equalize_steps(self, env: str, *, was_cut: bool) -> None:
        """Fix the round's steps, and give another job to each trial that is short of them."""
        round = self._round
        if round.refinement or self._clock() >= self._ends_at - self._planner.overhead(round, env):
            return
        entries = [(c, t) for c in self._record.of_env(env, "training") for t in c.healthy]
        most = most_steps(self._record, env)
        if was_cut:
            round.steps[env] = min(round.steps[env], max(most, self._planner.fewest_steps(env)))
        round.steps[env] = max(round.steps[env], most)
        busy = [trial for _, trial in [*self._waiting, *self.running.values()]]
        self._waiting += [
            (candidate, trial)
            for candidate, trial in entries
            if all(trial is not other for other in busy) and lags(trial, round, round.steps[env])
        ]

    def _match(self, entries: list[Entry]) -> tuple[Worker, Entry]:
        """A worker keeps its latest agents, and a trial starts soonest where its agent is."""
        keys = {self._key(entry): entry for entry in entries}
        for worker in self._pool.idle:
            if own := [entry for key, entry in keys.items() if key in worker.kept]:
                return worker, own[0]
        kept = {key for worker in self._pool.workers for key in worker.kept}
        return self._pool.idle[0], next((keys[key] for key in keys if key not in kept), entries[0])

    def _key(self, entry: Entry) -> str:
        return json.dumps([entry[0].number, entry[1].seed, entry[0].latest_settings])

    def _job(self, entry: Entry) -> Job:
        (candidate, trial), definition, round = entry, self._definition, self._round
        env = candidate.env
        spec = TrialSpec(
            definition.agent_specs[candidate.agent],
            definition.envs[env],
            definition.eval_env,
            definition.settings_of(candidate),
            definition.scorer,
            definition.fit_options,
            self._record.began_in_format_1,
        )
        rivals = (trial for each in self._record.of_env(env, "training") for trial in each.healthy)
        sets_pace = all(rival.round < round.number for rival in rivals)
        seconds = min(self._ends_at - self._clock(), self._slice_seconds if sets_pace else math.inf)
        # A score on the ranking seeds is for a model that the run's own ranking protects.
        score = trial.score
        is_protected = score and (
            score.is_final or (round.refinement and score.basis == "training")
        )
        gpu_use = self._pool.gpu_use
        return Job(
            key=self._key(entry),
            pickled_spec=pickling.dumps(spec),
            folder=self._folder.trial(candidate, trial.seed).path,
            seed=trial.seed,
            steps=round.steps[env] + (trial.steps if round.refinement else 0),
            seconds=seconds if math.isfinite(seconds) else None,
            actors=round.actors[env],
            profile=self._record.profiles[env],
            is_final=round.is_final,
            earlier=trial.score if is_protected else None,
            gpus=gpu_use.numbers if gpu_use else (),
            uses_gpu=gpu_use is not None and gpu_use.is_for(candidate),
        )
