"""Measures the env as a run starts, chooses the plan, and grows the pool to it."""

import dataclasses
import math
import statistics
from collections.abc import Callable

from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.common.settings import given_or
from keras_rl_parallel.common.text import counted
from keras_rl_parallel.replay.buffers import PrioritizedReplayBuffer
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.plan import (
    CHUNK_SECONDS,
    SLOW_STEP_SECONDS,
    Measurements,
    Plan,
    actor_resources,
    cores_of,
    make_plan,
)
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.time_split import Situation

_EPISODES_TO_LEARN_LENGTH = 3
_MOST_SECONDS_BETWEEN_WEIGHTS = 0.25
# Of the time between two steps, what updates may take with a core to spare, and with none.
_IDLE_SHARE, _SHARE_OF_BUSY_CORES = 0.7, 0.1


class Autotuner:
    """Chooses the number of actors and envs by timing the first steps, which are trained on too."""

    def __init__(
        self,
        run: Run,
        options: FitOptions,
        budget: Budget,
        pool: ActorPool,
        clock: Callable[[], float],
    ) -> None:
        self.plan: Plan | None = None
        self.extra_updates_per_step = 0.0  # For the learner's idle time.
        self._run, self._options, self._budget = run, options, budget
        self._pool, self._clock = pool, clock
        self._samples: list[float] = []
        self._measured_busy_share = 1.0
        self._steps = 0
        self._seconds = 0.0
        self._first_reading: tuple[float, float] | None = None
        self._measured_at_first: Measurements | None = None

    @property
    def request_size(self) -> int:
        if self.plan:
            return self.plan.send_every
        return max(1, min(16, int(CHUNK_SECONDS / self._step_seconds))) if self._samples else 1

    @property
    def slack(self) -> int:
        return self.plan.slack if self.plan else max(32, 2 * len(self._pool) * self.request_size)

    @property
    def has_measured(self) -> bool:
        enough = len(self._samples) >= (2 if self._seconds > 5 else 3)
        steps = min(96, given_or(self._options.eval_every, 96))
        seconds = 1.0 if self._options.cluster else 0.25  # There, short requests cost more.
        return self._options.is_sync or (
            enough and (self._steps >= steps or self._seconds > seconds)
        )

    @property
    def is_slow(self) -> bool:
        return self._step_seconds > SLOW_STEP_SECONDS

    @property
    def seconds_between_weights(self) -> float:
        """The least time between two versions of the weights, which are costly on a cluster."""
        if not (self._options.cluster and self.plan) or self._options.is_sync:
            return 0.0
        return min(self.plan.send_every * self._step_seconds / 2, _MOST_SECONDS_BETWEEN_WEIGHTS)

    def time_steps(self, steps: int, seconds: float) -> None:
        if self.plan is None:
            self._samples.append(seconds / steps)
            self._steps += steps
            self._seconds += seconds
            self._first_reading = self._first_reading or self._reading()

    def choose_plan(self) -> Plan:
        options, pool, run = self._options, self._pool, self._run
        assert run.learner and run.buffer and run.schedule
        ratio, longest = run.schedule.updates_per_step, max(self._episode_lengths, default=0)
        self._run.state.step_seconds = self._step_seconds
        self._measured_busy_share = self._busy_share()
        nodes, actor_bytes = [n for n in pool.launcher.nodes if n.cpus], pool.bytes_per_actor()
        if len(pool) == 1 and not options.is_sync:
            pool.launcher.resources = actor_resources(self._measured_busy_share, actor_bytes)
        if not options.is_sync:
            by_env = self._step_seconds / max(1, given_or(options.actors, cores_of(pool.launcher)))
            self._budget.steps_per_second = 1 / max(by_env, run.learner.update_seconds * ratio)
        measured = Measurements(
            budget=self._budget,
            episode_limit=options.max_episode_steps or run.require_env("fit").limit,
            step_seconds=None if options.is_sync else self._step_seconds,
            busy_share=self._measured_busy_share,
            learner_seconds_per_step=run.learner.update_seconds * ratio,
            steps_per_block=math.ceil(run.learner.block_capacity / ratio),
            buffer_size=run.buffer.storage.capacity,
            cores=cores_of(pool.launcher),
            actors_that_fit=1 + sum(node.memory for node in nodes) // (2 * actor_bytes or 1),
            is_remote=bool(options.cluster),
            is_local=pool.is_local,
            can_copy=pool.can_copy,
            is_bandit=0 < longest <= 2,
            round_steps=run.schedule.most_steps_ahead,
            sequence_length=run.algorithm.sequence_length,
            vector_size=run.require_env("fit").vector_size,
        )
        self.plan = make_plan(options, measured)
        if not options.is_sync:
            self._measured_at_first = measured
            self.extra_updates_per_step = self._free_updates(measured, self.plan)
        pool.resize(self.plan.actors, self.plan.envs_per_actor, self.plan.evaluation_envs)
        return self.plan

    def revise(self) -> None:
        """Episodes that turn out short leave room in the budget for more actors."""
        lengths = self._episode_lengths
        if not (self.plan and self._measured_at_first) or len(lengths) < _EPISODES_TO_LEARN_LENGTH:
            return
        measured = dataclasses.replace(self._measured_at_first, episode_limit=max(lengths[-100:]))
        self._measured_at_first = None
        actors = make_plan(self._options, measured).actors
        if actors > self.plan.actors:
            self.plan = dataclasses.replace(self.plan, actors=actors)
            self._pool.resize(actors, self.plan.envs_per_actor, self.plan.evaluation_envs)

    def situation(self) -> Situation:
        run = self._run
        may_gain_by_half = run.learner is not None and run.learner.may_gain_by_half
        return Situation(
            actors=0 if self._pool.is_local else self._pool.running,
            cores=cores_of(self._pool.launcher),
            busy_share=self._measured_busy_share,
            step_seconds=self._step_seconds,
            is_prioritized=isinstance(run.buffer, PrioritizedReplayBuffer),
            may_take_preset=bool(run.algorithm.sample_efficient) and not run.config.preset,
            work_settings=run.algorithm.work_settings,
            may_gain_by_half=may_gain_by_half and "mixed_precision" not in run.given_settings,
            remedies=run.actor_program.remedies,
            has_named_gpus=run.placement.names_gpus,
        )

    def describe(self) -> str:
        if self.plan is None:
            return ""
        is_single = self._pool.runs_single_copies or self._pool.shares_simulator
        envs = counted(1 if is_single else self.plan.envs_per_actor, "env")
        if size := self._run.require_env("fit").vector_size:
            envs = f"a vector env of {size:,}"
        actors = 1 if self._pool.shares_simulator else self.plan.actors
        processes = counted(actors, "process", "processes")
        where = f"{envs} in this process" if self._pool.is_local else f"{processes} x {envs}"
        where += " on the cluster" if self._options.cluster else ""
        steps = counted(self.plan.send_every, "step")
        return f"{where}, sending every {steps}, {self._options.mode}"

    @property
    def _episode_lengths(self) -> list[int]:
        return self._run.history.history["episode_length"]

    @property
    def _step_seconds(self) -> float:
        if not self._samples:
            return self._run.state.step_seconds or 1.0
        return max(statistics.median_low(self._samples), 1e-7)

    def _free_updates(self, measured: Measurements, plan: Plan) -> float:
        """For each step, beyond the usual ones. Runs that are to be compared get none."""
        run, ratio = self._run, self._run.algorithm.updates_per_step
        most = run.algorithm.most_extra_updates
        if not (most and self.is_slow) or run.state.has_fixed_terms:
            return 0.0
        has_core = measured.is_remote or plan.actors * measured.busy_share <= measured.cores - 1
        share = _IDLE_SHARE if has_core else _SHARE_OF_BUSY_CORES
        affordable = share * self._step_seconds / plan.actors / measured.learner_seconds_per_step
        return ratio * min(math.floor(affordable) - 1, most) if affordable >= 2 else 0.0

    def _reading(self) -> tuple[float, float]:
        return self._clock(), self._pool.cpu_seconds() if len(self._pool) == 1 else math.inf

    def _busy_share(self) -> float:
        """How much of a core the first actor took, with its children, while it was stepping."""
        if self._first_reading is None or self._pool.is_local:
            return 1.0
        now, cpu = self._reading()
        # Against the env's own time, in case the actor was kept waiting for requests.
        seconds = min(now - self._first_reading[0], self._seconds)
        share = (cpu - self._first_reading[1]) / seconds if seconds > 0.15 else 1.0
        return share if 0 <= share <= 1 else 1.0
