"""Fits a sweep to the machine and to its time: workers, actors, rounds and their steps.

A round's jobs run in waves, of as many as the machine takes at once. With `seconds`, every wave of
a round gets the same slice of time, and an env's steps are what its slowest candidate fits in one.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence

from keras_rl_parallel.common.settings import given_or
from keras_rl_parallel.common.text import counted
from keras_rl_parallel.learner.cost_model import FORWARD_SECONDS
from keras_rl_parallel.runtime.process import Node, Resources, room_among
from keras_rl_parallel.sweeps import selection
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.messages import Ready
from keras_rl_parallel.sweeps.records import Candidate, EnvProfile, Round, SweepRecord
from keras_rl_parallel.training.plan import MOST_WAITING_ACTORS, SLOW_STEP_SECONDS, WAITING_SHARE

_PARTS_OF_A_CPU = (0.25, 0.5)
_SPARE = 0.15
_WORKERS_PER_CORE = 4
_TRIALS_PER_SHARED_GPU = 4
_START_SHARE = 0.1  # Of the sweep's time, for starting the workers that waiting envs allow.
# Against the processor time that a worker took to start, which tells how fast the machine is.
_SETUP_COST, _ACTOR_COST = 0.6, 0.1
_SAVE_SECONDS = 0.5
_LEAST_STEPS = 50
# Exploration decays over a fifth of the schedule, so it is over halfway through the first round.
_FIRST_ROUNDS_IN_SCHEDULE = 2.5
_SHARE_OF_LAST_SLICE = 0.85  # All its jobs must end in time, or the ranking is undecided.
_WORTH_ANOTHER_ROUND = 0.06
_NOT_THE_BOTTLENECK = 0.5


@dataclasses.dataclass(frozen=True)
class Capacity:
    """What a sweep has to run on: one machine, or the sums over a cluster's `nodes`."""

    cores: int
    memory: int
    gpus: int  # That trials use.
    worker_bytes: int
    worker_start_seconds: float
    nodes: tuple[Node, ...] = ()
    cpus_of_others: float = 0.0

    @classmethod
    def of_one(cls, node: Node, ready: Ready, gpus: int) -> "Capacity":
        return cls(int(node.cpus), node.memory, gpus, ready.bytes, ready.start_cpu_seconds)

    @classmethod
    def of_cluster(
        cls, nodes: list[Node], others: float, resources: Resources, ready: Ready
    ) -> "Capacity":
        """Only the nodes count that can give a trial something of all that it needs."""
        usable = tuple(node for node in nodes if node.cpus and (node.gpus or not resources.gpus))
        cores, memory = sum(node.cpus for node in usable), sum(node.memory for node in usable)
        gpus = int(sum(node.gpus for node in usable)) if resources.gpus else 0
        others *= cores / (
            sum(node.cpus for node in nodes) or 1
        )  # Ray does not say where they are.
        worker = ready.bytes, ready.start_cpu_seconds
        return cls(max(1, int(cores - others)), memory, gpus, *worker, usable, others)

    def room_for(self, resources: Resources) -> float:
        return room_among(self.nodes, resources, self.cpus_of_others) if self.nodes else math.inf

    def cores_for_each(self, trials: int) -> float:
        if not self.nodes:
            return self.cores / trials
        least = Resources(gpus=self._gpus_for_each(trials))
        fitting = (c for c in self._sizes if self.room_for(least._replace(cpus=c)) >= trials)
        return max(fitting, default=self._sizes[0])

    def resources(self, cores: float, memory: float, trials: int) -> Resources:
        """Of each of so many trials at once. It is never more than some node has."""
        if not self.nodes:
            return Resources()
        least = cores - _SPARE * min(cores, 1)  # A measured 1.05 is 1.
        cpus = next((size for size in self._sizes if size >= least), self._sizes[-1])
        most = max((node.memory for node in self.nodes if node.cpus >= cpus), default=0)
        return Resources(cpus, self._gpus_for_each(trials), min(int(memory), most))

    @property
    def _sizes(self) -> list[float]:
        """Few, as a worker starts again when its size changes."""
        largest = max(node.cpus for node in self.nodes)
        return [*_PARTS_OF_A_CPU, *range(1, int(largest) + 1)]

    def _gpus_for_each(self, trials: int) -> float:
        return self.gpus and math.floor(100 / math.ceil(trials / self.gpus)) / 100


def closing_seconds(
    profile: EnvProfile, actors: int, episode_length: float, *, is_final: bool
) -> float:
    """From a job's last training step to its end."""
    turns = math.ceil(profile.ranking_episodes / actors)
    turns += math.ceil(profile.fresh_episodes / actors) * is_final
    playing = turns * episode_length * (profile.step_seconds + FORWARD_SECONDS)
    return _SAVE_SECONDS + playing + profile.start_seconds * is_final


class Planner:
    """Chooses a sweep's number of workers, and each round's steps and actors."""

    def __init__(self, definition: Definition, record: SweepRecord, capacity: Capacity) -> None:
        self._definition = definition
        self._options = definition.options
        self._record = record
        self._capacity = capacity
        self._learner_seconds: dict[str, float] = {}
        self._least_steps: dict[str, float] = {}
        self._trial_bytes = 0
        self._is_sync = definition.fit_options.get("mode") == "sync"
        for candidate in record.candidates:
            if candidate.trials and candidate.env in record.profiles:
                self._estimate_costs(candidate)
        self.workers = self._count_workers()

    def refit(self, capacity: Capacity) -> None:
        """To a cluster that has changed."""
        self._capacity = capacity
        self.workers = self._count_workers()

    def choose_terms(self, seconds_left: float) -> None:
        """Choose the rounds and the evaluations. Raises ValueError if the time is too short."""
        record, options, method = self._record, self._options, self._options.method
        given = self._definition.fit_options.get("eval_episodes", "auto")
        for profile in record.profiles.values():
            is_slow = profile.step_seconds > SLOW_STEP_SECONDS and not self._is_sync
            episodes = ((3, 4) if is_slow else (10, 20)) if given == "auto" else (given, given)
            profile.ranking_episodes, profile.fresh_episodes = episodes
        most = max(len(record.of_env(env, "training")) for env in self._envs)
        usual = selection.usual_rounds(method, most, options.steps, is_timed=bool(options.seconds))
        for rounds in range(usual, 0, -1):
            record.shares = selection.shares_of(method, rounds)
            first = self._plan(0, seconds_left).steps
            if all(first[env] >= self._least_steps[env] for env in self._envs):
                break
        else:
            self._refuse_if_too_short(first, seconds_left)
        if rounds < usual and method != "full":
            record.note(
                f"The budget has room for {counted(rounds, 'round')} in place of {usual}: the "
                "first must cover a whole episode, and twice the longest warm-up."
            )
        for env, steps in first.items():
            whole = steps / record.shares[0]
            early = whole if method == "full" else _FIRST_ROUNDS_IN_SCHEDULE * steps
            record.profiles[env].schedule_steps = max(1, round(min(whole, early)))

    def next_round(self, seconds_left: float) -> Round | None:
        number, options = len(self._record.rounds), self._options
        if not self._envs or seconds_left <= 0:
            return None
        if number >= len(self._record.shares):
            spare = options.seconds and seconds_left > _WORTH_ANOTHER_ROUND * options.seconds
            if not spare or all(self._steps_done(env) >= self._cap(number) for env in self._envs):
                return None
            expected = self._plan(number, seconds_left).steps
            if all(steps <= self._steps_done(env) + 1 for env, steps in expected.items()):
                return None
        return self._plan(number, seconds_left)

    def refinement(self, steps: int) -> Round:
        actors = {env: self._actors_for_steps(env, steps, self._job_envs()) for env in self._envs}
        return Round(len(self._record.rounds), dict.fromkeys(actors, steps), actors, is_final=True)

    def slice_of(self, round: Round, envs: Sequence[str], seconds_left: float) -> float:
        """The seconds for each of the jobs on these envs."""
        return self._slice(round.number, seconds_left, round.actors, envs)

    def overhead(self, round: Round, env: str) -> float:
        return self._overhead(env, round.actors[env], self._job_envs(), is_final=round.is_final)

    def fewest_steps(self, env: str) -> int:
        """On which candidates may be compared."""
        return math.ceil(self._least_steps[env])

    def has_room(self, running: Sequence[str], env: str) -> bool:
        shared = {name for name, each in self._record.profiles.items() if each.shares_simulator}
        if env in shared and shared.intersection(running):  # Two envs may use the same one.
            return False
        if self._options.parallel != "auto" or not running:
            return len(running) < self.workers
        load = sum(map(self._load, [*running, env]))
        return len(running) < self.workers and load <= self._capacity.cores + 0.5

    def resources(self, actors: Mapping[str, int], trials: int) -> Resources:
        """Of each of so many workers at once, whose trials have so many actors on each env."""
        cores = max((count * self._load(env) for env, count in actors.items()), default=1.0)
        return self._capacity.resources(cores, self._worker_bytes, trials)

    def first_need(self, trials: int) -> Resources:
        given = self._definition.fit_options.get("actors", "auto")
        return self.resources(dict.fromkeys(self._envs, max(1, given_or(given, 1))), trials)

    def rate(self, env: str, actors: int) -> float:
        """Steps a second of one trial, by the env's profile and the settings alone."""
        stepping = (self._record.profiles[env].step_seconds + FORWARD_SECONDS) / actors
        return 1 / (stepping + self._learner_seconds[env])

    @property
    def _envs(self) -> list[str]:
        """Those with candidates in training, the slowest first."""
        envs = [env for env in self._record.profiles if self._record.of_env(env, "training")]
        return sorted(envs, key=lambda env: -self._record.profiles[env].step_seconds)

    @property
    def _worker_bytes(self) -> float:
        return 1.5 * self._capacity.worker_bytes + self._trial_bytes

    def _estimate_costs(self, candidate: Candidate) -> None:
        definition, env = self._definition, candidate.env
        agent_spec, profile = definition.agent_specs[candidate.agent], self._record.profiles[env]
        settings = definition.settings_of(candidate)
        seconds, replay_bytes = agent_spec.costs(settings, definition.envs[env].spaces)
        episode = 0 if self._is_sync else profile.episode_length
        least = max(_LEAST_STEPS, episode, 2 * agent_spec.warmup_steps(settings))
        self._learner_seconds[env] = max(seconds, self._learner_seconds.get(env, 0))
        self._least_steps[env] = max(least, self._least_steps.get(env, 0))
        self._trial_bytes = max(self._trial_bytes, replay_bytes + 2 * profile.actor_bytes)

    def _load(self, env: str) -> float:
        """The cores that a trial with one actor takes."""
        profile = self._record.profiles[env]
        learning = self._learner_seconds[env] / profile.step_seconds
        return max(profile.busy_share, min(1.0, profile.busy_share + learning))

    def _count_workers(self) -> int:
        workers = self._useful_workers()
        return max(1, int(min(workers, self._capacity.room_for(self.first_need(workers)))))

    def _useful_workers(self) -> int:
        capacity, options, job_envs = self._capacity, self._options, self._job_envs()
        if isinstance(options.parallel, int):
            return max(1, min(options.parallel, len(job_envs)))
        workers = capacity.cores
        if waiting := [env for env in job_envs if self._load(env) < WAITING_SHARE]:
            stepping = sum((options.steps or math.inf) / self.rate(env, 1) for env in waiting)
            seconds = min(options.seconds or math.inf, stepping / capacity.cores)
            affordable = _START_SHARE * seconds * capacity.cores / capacity.worker_start_seconds
            workers = int(min(workers + affordable, _WORKERS_PER_CORE * workers))
        if capacity.gpus:
            is_shared = waiting or capacity.gpus == 1
            workers = min(workers, capacity.gpus * (_TRIALS_PER_SHARED_GPU if is_shared else 1))
        return max(1, min(workers, int(0.7 * capacity.memory // self._worker_bytes), len(job_envs)))

    def _job_envs(self, number: int | None = None) -> list[str]:
        """The env of each job, now or in a later round."""
        record, job_envs = self._record, []
        for env in self._envs:
            seeds = [len(candidate.healthy) for candidate in record.of_env(env, "training")]
            entered = sum(bool(candidate.trials) for candidate in record.of_env(env))
            size = selection.candidates_in_round(
                self._options.method, entered, number or 0, len(record.shares)
            )
            job_envs += [env] * sum(seeds[:size])
        return job_envs

    def _waves(self, envs: Sequence[str]) -> list[int]:
        waves: list[list[str]] = []
        for env in envs:
            open_waves = (wave for wave in waves[-2:] if self.has_room(wave, env))
            if (wave := next(open_waves, None)) is None:
                waves.append(wave := [])
            wave.append(env)
        return [number for number, wave in enumerate(waves) for _ in wave]

    def _plan(self, number: int, seconds_left: float) -> Round:
        is_final, job_envs = number >= len(self._record.shares) - 1, self._job_envs()
        cap, done = self._cap(number), {env: self._steps_done(env) for env in self._envs}
        if self._options.seconds is None:
            actors = {env: self._actors_for_steps(env, cap - done[env], job_envs) for env in done}
            return Round(number, dict.fromkeys(done, int(cap)), actors, is_final)

        def steps_in(seconds: float, env: str, actors: int) -> float:
            training = seconds - self._overhead(env, actors, job_envs, is_final=is_final)
            return min(training * self._measured_rate(env, actors), cap - done[env])

        actors = dict.fromkeys(done, 1)
        for _ in range(2):  # More actors start more slowly, but evaluate more quickly.
            seconds = self._slice(number, seconds_left, actors, job_envs)
            for env in actors:
                counts = self._actor_counts(env, steps_in(seconds, env, 1), job_envs, grows=True)
                actors[env] = max(counts, key=lambda count: steps_in(seconds, env, count))
        seconds = self._slice(number, seconds_left, actors, job_envs)
        seconds *= _SHARE_OF_LAST_SLICE if is_final else 1
        gains = {env: max(1, steps_in(seconds, env, actors[env])) for env in done}
        steps = {env: int(min(cap, done[env] + gains[env])) for env in done}
        return Round(number, steps, actors, is_final)

    def _slice(self, number: int, left: float, actors: dict[str, int], now: Sequence[str]) -> float:
        """Seconds for each wave of this round, which leave the later rounds their share."""
        shares = [0.0, *self._record.shares]
        gains = [b - a for a, b in zip(shares[number:], shares[number + 1 :], strict=False)] or [1]
        by_round = [now, *(self._job_envs(number + ahead) for ahead in range(1, len(gains)))]
        waves = [max(self._waves(job_envs), default=0) + 1 for job_envs in by_round]
        overheads = [
            max(
                self._overhead(env, actors[env], job_envs, is_final=job_envs is by_round[-1])
                for env in now
            )
            for job_envs in by_round
        ]
        spare = max(0.0, left - math.fsum(map(math.prod, zip(waves, overheads, strict=True))))
        unit = spare / math.fsum(map(math.prod, zip(waves, gains, strict=True)))
        return min(overheads[0] + unit * gains[0], left / waves[0])

    def _overhead(self, env: str, actors: int, job_envs: Sequence[str], *, is_final: bool) -> float:
        """A job's time outside training."""
        profile, capacity = self._record.profiles[env], self._capacity
        crowding = max(1.0, min(len(job_envs), self.workers) / capacity.cores)
        setup = capacity.worker_start_seconds * (
            _SETUP_COST + _ACTOR_COST * actors * (1 + is_final)
        )
        closing = closing_seconds(profile, actors, profile.episode_length, is_final=is_final)
        return crowding * setup + profile.start_seconds + closing

    def _measured_rate(self, env: str, actors: int) -> float:
        by_candidate = [
            statistics.median(paces)
            for candidate in self._record.of_env(env, "training")
            if (paces := [trial.pace for trial in candidate.healthy if trial.pace])
        ]
        return self.rate(env, actors) * min(by_candidate, default=1.0)

    def _actors_for_steps(self, env: str, steps: float, job_envs: Sequence[str]) -> int:
        def seconds(actors: int) -> float:
            return self._overhead(env, actors, job_envs, is_final=False) + steps / self.rate(
                env, actors
            )

        return min(self._actor_counts(env, steps, job_envs, grows=False), key=seconds)

    def _actor_counts(
        self, env: str, steps: float, job_envs: Sequence[str], *, grows: bool
    ) -> range:
        """What a trial may have. `grows` says that each further actor adds as many `steps`."""
        given = self._definition.fit_options.get("actors", "auto")
        given = 1 if self._record.profiles[env].shares_simulator else given
        if given != "auto" or self._is_sync:
            count = 1 if given == "auto" else max(1, given)
            return range(count, count + 1)
        profile, capacity = self._record.profiles[env], self._capacity
        at_once, load = max(1, min(len(job_envs), self.workers)), max(self._load(env), 0.01)
        episodes = steps / profile.episode_length
        most = min(
            0.8 * capacity.cores_for_each(at_once) / load,
            max(MOST_WAITING_ACTORS, capacity.cores) / at_once,
            0.2 * capacity.memory / at_once / (profile.actor_bytes or 1),
            profile.step_seconds / self._learner_seconds[env] / _NOT_THE_BOTTLENECK,
            math.inf if grows and episodes >= 1 else episodes / 2,
        )
        return range(1, max(1, int(most)) + 1)

    def _cap(self, number: int) -> float:
        share = self._record.shares[min(number, len(self._record.shares) - 1)]
        return math.ceil(share * self._options.steps) if self._options.steps else math.inf

    def _steps_done(self, env: str) -> int:
        candidates = self._record.of_env(env, "training")
        return max((trial.steps for each in candidates for trial in each.healthy), default=0)

    def _refuse_if_too_short(self, steps: dict[str, int], seconds_left: float) -> None:
        options, job_envs = self._options, self._job_envs()
        wanted = {env: min(self._least_steps[env] / 2, self._cap(0)) for env in steps}
        if options.seconds is None or all(steps[env] >= wanted[env] for env in steps):
            return

        def job_seconds(env: str) -> float:
            actors = self._actors_for_steps(env, wanted[env], job_envs)
            training = 2 * wanted[env] / self.rate(env, actors)
            return self._overhead(env, actors, job_envs, is_final=True) + training

        slowest = max(steps, key=job_seconds)
        needed = (self._waves(job_envs)[-1] + 1) * job_seconds(slowest)
        raise ValueError(
            f"{counted(len(job_envs), 'trial')} need about "
            f"{math.ceil(needed + options.seconds - seconds_left):,} s even to train a little and "
            f"be scored, but `seconds` is {options.seconds:g}. {self.workers} run at once, and a "
            f"step of {slowest} takes {self._record.profiles[slowest].step_seconds:.2g} s. Raise "
            "`seconds`, or use fewer `seeds`, `trials`, agents or envs."
        )
