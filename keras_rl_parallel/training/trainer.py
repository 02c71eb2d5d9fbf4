"""The trainer: requests go to actors, blocks go to the learner, and their replies come back.

One thread, the caller's, owns the replay and takes every decision, so nothing here needs a lock.
"""

from __future__ import annotations

import collections
import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from keras_rl_parallel.actors.controller import Advised
from keras_rl_parallel.actors.dispatcher import Dispatcher
from keras_rl_parallel.actors.messages import (
    Episode,
    EvaluatedEpisode,
    Fault,
    Request,
    Result,
    unpack_info,
)
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.actors.programs import ActorModel, Program
from keras_rl_parallel.algorithms.base import AUTO_WARMUP_SHARE
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import DivergenceError, EnvError
from keras_rl_parallel.common.text import number
from keras_rl_parallel.learner.base import BlockDone, LearnerThread
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.training.autotuner import Autotuner
from keras_rl_parallel.training.callback_list import CallbackList
from keras_rl_parallel.training.evaluations import Evaluations
from keras_rl_parallel.training.faults import FaultLog
from keras_rl_parallel.training.info_numbers import add_numbers
from keras_rl_parallel.training.metrics import Metrics
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.session import Session
from keras_rl_parallel.training.teacher import Teacher

_BLOCKS_IN_FLIGHT = 2  # One to work on and one in hand, so that the learner never waits.


class Collecting(NamedTuple):
    """The context of a request for steps."""

    weights: Snapshot | None  # None for the random steps that are taken while TensorFlow loads.
    is_random: bool
    is_teachers: bool = False


class Trainer:
    """Advances a run until a budget is spent. It alone counts the steps, episodes and updates."""

    def __init__(
        self,
        run: Run,
        options: FitOptions,
        budget: Budget,
        pool: ActorPool,
        learner: LearnerThread,
        program: Program,
        evaluations: Evaluations,
        callbacks: CallbackList,
        session: Session,
        save_checkpoint: Callable[[int], None],
        clock: Callable[[], float] = time.monotonic,
        teacher: Teacher | None = None,
    ) -> None:
        """`program` is the policy's forward pass. `save_checkpoint` takes the uncounted updates."""
        assert run.learner and run.buffer and run.schedule
        self.budget = budget
        self._run, self._state, self._history = run, run.state, run.history
        self._learner, self._buffer, self._schedule = run.learner, run.buffer, run.schedule
        self._options, self._pool, self._thread, self._program = options, pool, learner, program
        self._evaluations, self._callbacks, self._session = evaluations, callbacks, session
        self._save_checkpoint, self._clock = save_checkpoint, clock
        self._teacher, self._demonstrations = teacher, run.demonstrations
        self._extra_updates = 0.0  # That the learner may run when it is idle.
        self._dispatcher = Dispatcher(pool)
        self._autotuner = Autotuner(run, options, budget, pool, clock)
        self.metrics = Metrics(run, budget, self._autotuner, callbacks, clock)
        self._faults = FaultLog(callbacks.run_info.folder)
        self._blocks: dict[int, int] = {}  # From a request in flight to its number of updates.
        # Each with the schedule's count of updates that it follows.
        self._jobs: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()
        self._models: collections.deque[tuple[Snapshot, ActorModel]] = collections.deque(maxlen=2)
        self._first_weights = self._published = self._weights
        self._published_at, self._checkpointed_at = -math.inf, clock()
        self._is_collecting = True
        # A budget of episodes that was cut short left only a guess, which resuming revises.
        state = run.state
        is_guess = state.schedule_is_open and options.resume
        self._earlier_schedule_steps = None if is_guess else state.schedule_steps
        state.schedule_is_open = self._earlier_schedule_steps is None and not budget.has_known_steps

    def train(self) -> None:
        try:
            if self._teacher and self._teacher.wants_steps:
                self._record(self._teacher)
            if self._demonstrations:
                self._imitate()
            self._collect()
            self._finish_updates()
            self._finish_evaluations()
        finally:
            self._close()
        steps, warmup_steps = self._schedule.steps, self._schedule.warmup_steps
        if self.budget.exhausted and steps <= warmup_steps:
            warnings.warn(
                f"Nothing was learned yet: {steps:,} steps do not get past the warm-up of "
                f"{warmup_steps:,}. Train on, or lower `warmup_steps`.",
                stacklevel=1,
            )

    def after_due_updates(self, job: Callable[[], None]) -> None:
        """Run `job` in the learner's thread, once the updates that are due by now have run."""
        self._jobs.append((self._schedule.updates + self._schedule.updates_due, job))

    def say(self, text: str, *, is_users: bool = True) -> None:
        """Print a line above the progress bar. Only the user's own are printed with no display."""
        if is_users or self._options.verbose:
            self._callbacks.run_info.say(text)

    # The stages

    def _record(self, teacher: Teacher) -> None:
        """A fast env keeps to one copy meanwhile, as many would leave most episodes unfinished."""
        autotuner, context = self._autotuner, Collecting(self._weights, False, is_teachers=True)
        try:
            while not self._should_stop and (
                teacher.wants_steps or self._pool.requests.steps_in_flight
            ):
                is_due = self._options.is_sync or (autotuner.has_measured and autotuner.is_slow)
                if autotuner.plan is None and is_due:
                    self._choose_plan()
                while teacher.wants_steps and self._dispatcher.has_free_actor():
                    self._dispatcher.collect(teacher.request(autotuner.request_size), context)
                self._take_replies()
        finally:
            teacher.hand_over(self._demonstrations)
        self.say(f"  demonstrations: {teacher.summary}", is_users=False)

    def _imitate(self) -> None:
        """Learn from new demonstrations alone, and have the result evaluated."""
        held, learner, run = self._demonstrations, self._learner, self._run
        algorithm, step = run.algorithm, self._history.steps
        for episode in held.new_episodes():
            self._state.variation.add(*episode, step)
        self._buffer.storage.gamma = algorithm.discount(run.progress(step)) or run.config.gamma
        held.open(
            self._buffer, learner.batch_size, step, algorithm.sequence_length, algorithm.state_size
        )
        if not held.progress.updates_left:
            return
        if not algorithm.replays_demonstrations:
            held.add_returns()
        while self._blocks or (held.progress.updates_left and not self._should_stop):
            while (
                len(self._blocks) < _BLOCKS_IN_FLIGHT
                and held.progress.updates_left
                and not self._should_stop
            ):
                count = min(learner.block_capacity, held.progress.updates_left)
                self._schedule.grant(count)
                self._submit(held.sample_alone(count, learner.batch_size, learner.noise_size))
            self._take_replies()
        self._evaluations.start_soon(self._weights)

    def _collect(self) -> None:
        while not self._should_stop:
            if self._autotuner.plan is None and self._autotuner.has_measured:
                self._choose_plan()
            self._autotuner.revise()
            self._evaluations.start_those_due(self._weights)
            self._submit_updates()
            with self.metrics.timing("transport"):
                self._request_steps()
            self._take_replies()
        self._is_collecting = False
        self._pool.halt()
        self._follow_budget()
        self._state.schedule_is_open = False

    def _finish_updates(self) -> None:
        self._submit_updates()
        while self._schedule.updates_due > 0 or self._jobs:
            self._take_replies()
            self._submit_updates()

    def _finish_evaluations(self) -> None:
        if self._autotuner.plan is None and (self.budget.steps_spent or self._demonstrations):
            self._choose_plan()
        self._evaluations.start_last(self._weights)
        if self._evaluations.episodes_left:
            self._dispatcher.finish_evaluations()
        while self._evaluations.episodes_left:
            self._take_replies()

    def _close(self) -> None:
        """Stop the learner. Blocks that ran but were not taken in still count."""
        self._thread.close()
        if self._blocks and np.isfinite(weights := self._learner.weights()).all():
            self._count_updates(sum(self._blocks.values()), weights)
        elif self._blocks:
            self._schedule.note_divergence()
        if self._state.schedule_steps == math.inf or not self.budget.steps_spent:
            self._state.schedule_steps = self._earlier_schedule_steps

    @property
    def _should_stop(self) -> bool:
        is_over = self._run.actor_program.is_over(self.budget) or self._dispatcher.have_all_returned
        return is_over or self._callbacks.should_stop

    @property
    def _weights(self) -> Snapshot:
        assert self._state.latest is not None
        return self._state.latest

    # Requests

    def _choose_plan(self) -> None:
        plan = self._autotuner.choose_plan()
        self._evaluations.begin(plan, self._dispatcher, self._actor_model)
        if extra := self._autotuner.extra_updates_per_step:
            most = number(self._schedule.updates_per_step + extra)
            self.say(
                f"  note: the env is slow, so the learner uses its idle time for up to {most} "
                "updates a step. `extra_updates=False` turns that off.",
                is_users=False,
            )

    def _request_steps(self) -> None:
        self._follow_budget()
        autotuner, requests = self._autotuner, self._pool.requests
        while self._dispatcher.has_free_actor() and self._schedule.allows_steps(
            in_flight := requests.steps_in_flight, autotuner.slack
        ):
            if not (steps := int(min(autotuner.request_size, self.budget.steps_left - in_flight))):
                return
            if self._clock() - self._published_at >= autotuner.seconds_between_weights:
                self._published_at, self._published = self._clock(), self._weights
            first = self._history.steps + in_flight
            policy = self._run.training_policy(first + steps // 2)
            acting = (
                Advised(policy, teacher.program) if (teacher := self._adviser(first)) else policy
            )
            request = Request(steps, self._actor_model(self._published), acting, first_step=first)
            request = self._run.actor_program.completed(request)
            self._dispatcher.collect(request, Collecting(self._published, policy.is_uniform))

    def _adviser(self, step: int) -> Teacher | None:
        """The controller, for as long as the policy imitates enough to gain by its advice."""
        algorithm = self._run.algorithm
        takes_advice = algorithm.replays_demonstrations and not algorithm.state_size
        return self._teacher if takes_advice and self._demonstrations.wants_advice(step) else None

    def _actor_model(self, weights: Snapshot) -> ActorModel:
        """The same object for the same weights, by which it is sent to each actor only once."""
        for snapshot, model in self._models:  # Those that act, and those being evaluated.
            if snapshot is weights:
                return model
        model = ActorModel(self._program, weights.weights[: self._program.weight_count])
        self._models.append((weights, model))
        return model

    def _follow_budget(self) -> None:
        if self.budget.fraction >= AUTO_WARMUP_SHARE:
            self._schedule.end_warmup_if_allowed()
        # A longer budget stretches the schedules, so a short trial does not spend them.
        steps = self.budget.first_step + self.budget.projected_steps
        if self._earlier_schedule_steps is None:
            self._state.schedule_steps = steps
        elif math.isfinite(steps) and not self._state.has_fixed_terms:
            self._state.schedule_steps = max(self._earlier_schedule_steps, steps)

    def _submit_updates(self) -> None:
        """An idle learner gets whatever is due; a busy one, a next block once that is full."""
        schedule, learner = self._schedule, self._learner
        with self.metrics.timing("sampling"):
            progress = self._run.progress(self._history.steps)
            self._run.algorithm.prepare_updates(
                self._buffer, schedule, learner, progress, is_ending=not self._is_collecting
            )
        if self._is_collecting and not (self._blocks or schedule.updates_due):
            schedule.grant(extra := int(min(self._extra_updates, learner.block_capacity)))
            self._extra_updates -= extra
        earned = int(self._autotuner.request_size * schedule.updates_per_step)
        full = max(1, min(learner.block_capacity, earned))
        while len(self._blocks) < _BLOCKS_IN_FLIGHT:
            in_flight = sum(self._blocks.values())
            while self._jobs and self._jobs[0][0] <= schedule.updates + in_flight:
                self._thread.then(self._jobs.popleft()[1])
            count = min(learner.block_capacity, schedule.updates_due - in_flight)
            if self._jobs:
                count = min(count, self._jobs[0][0] - schedule.updates - in_flight)
            elif count < (full if self._blocks else 1):
                return
            if count > learner.updates_together:
                count -= count % learner.updates_together
            with self.metrics.timing("sampling"):
                self._submit(self._sample(count, learner.batch_size, learner.noise_size))

    def _sample(self, batches: int, batch_size: int, noise_size: int) -> Sample:
        if self._demonstrations and self._run.algorithm.replays_demonstrations:
            steps = self._history.steps, self._state.schedule_steps
            return self._demonstrations.sample_with_replay(batches, batch_size, noise_size, *steps)
        return self._buffer.sample(batches, batch_size, noise_size)

    def _submit(self, sample: Sample) -> None:
        self._blocks[request_id := self._pool.requests.open()] = len(sample.weights)
        self._thread.submit(request_id, sample)

    # Replies

    def _take_replies(self) -> None:
        self._session.check_for_stop()
        self._checkpoint_if_due()
        self._dispatcher.reassign_evaluations()
        self._callbacks.watch_env()
        # How many steps arrive after a stop depends on timing, so none of them counts.
        wants_steps = self._is_collecting and not self._should_stop
        with self._session.interrupts:
            replies = self._pool.receive()
        if self._pool.shares_simulator:  # So that a callback cannot make a second copy either.
            self._state.single_env_actors = 1
        for message, context in replies:
            if isinstance(message, BlockDone):
                self._take_block(message)
            elif isinstance(message, Fault):
                self._take_fault(message, wants_steps)
            else:
                self._take_result(message, context, wants_steps)
        self.metrics.report_if_due(self._activity())
        if self._callbacks.take_user_calls() and (change := self._run.learning_rate_change()):
            self.after_due_updates(change)

    def _take_result(self, result: Result, context: Collecting | None, wants_steps: bool) -> None:
        is_own_request = context is not None and context.weights is not None
        self._dispatcher.complete(result, was_collecting=is_own_request)
        self.metrics.add_actor_time(result, self._pool.running)
        if context and context.is_teachers and self._teacher:
            self._teacher.add(result)
            if result.chunk:
                self._autotuner.time_steps(len(result.chunk), result.step_seconds)
        elif context and wants_steps:
            if chunk := result.chunk:
                with self.metrics.timing("transport"):
                    self._buffer.add(chunk)
                self._schedule.steps += len(chunk)
                if self._schedule.steps > self._schedule.warmup_steps:  # Unused ones lapse.
                    most = self._autotuner.extra_updates_per_step * len(chunk)
                    self._extra_updates = (
                        min(self._extra_updates, self._learner.block_capacity) + most
                    )
                self._state.uses_masks |= chunk.masked is not None and bool(chunk.masked.any())
                if is_own_request:  # The autotuner reads processor time, so it needs fresh steps.
                    self._autotuner.time_steps(len(chunk), result.step_seconds)
            self._run.actor_program.on_result(result, self)
            self._count_steps(result, context)
        if result.evaluated:
            self._report_evaluations(result.evaluated)

    def _count_steps(self, result: Result, context: Collecting) -> None:
        """Count a chunk and its episodes, up to the one that ends the budget or the run."""
        history, baseline, steps = self._history, self._state.baseline, len(result.chunk or ())
        first_step, weights = history.steps, context.weights or self._first_weights
        history.steps += steps
        if context.is_random:
            baseline.add_training(first_step, steps, result.episodes)
            history.baseline = baseline.mean
        lag = history.updates + self._schedule.updates_due - weights.updates
        self.metrics.add_chunk(result, lag)
        with self._callbacks.calling(weights) if result.episodes else contextlib.nullcontext():
            for episode in result.episodes:
                if self.budget.episodes_left <= 0 or self._callbacks.should_stop:
                    return
                self._count_episode(episode, first_step + episode.end, result.actor)

    def _count_episode(self, episode: Episode, step: int, actor: int) -> None:
        logs = {
            "episode_return": episode.episode_return,
            "episode_length": episode.length,
            "step": step,
            "actor": actor,
        }
        columns, info = self._history.history, unpack_info(episode.pickled_info)
        for name, value in logs.items():
            columns[name].append(value)
        self._state.variation.add(episode.episode_return, episode.length, step)
        self._evaluations.longest_episode = max(self._evaluations.longest_episode, episode.length)
        self.metrics.add_episode(episode, add_numbers(columns, info))
        with self.metrics.timing("callbacks"):
            self._callbacks.on_episode_end(len(columns["step"]) - 1, logs | {"info": info})

    def _report_evaluations(self, episodes: Iterable[EvaluatedEpisode]) -> None:
        for finished in self._evaluations.take(episodes):
            self._history.evaluations.append(finished.logs)
            self._callbacks.run_info.clip = finished.clip
            with self._callbacks.calling(finished.weights), self.metrics.timing("callbacks"):
                self._callbacks.on_evaluation_end(finished.logs | {"infos": finished.infos})

    def _take_block(self, block: BlockDone) -> None:
        result = block.read()
        if not np.isfinite([*result.metric_sums.values(), result.weights.sum(dtype=float)]).all():
            raise DivergenceError(
                f"The loss or a weight stopped being finite near step {self._history.steps:,}. "
                "The best models are kept. Try a lower `learning_rate` or a `max_grad_norm`, and "
                'leave `reward_scale` and `normalize_observations` at "auto".'
            )
        with self.metrics.timing("sampling"):
            (self._demonstrations or self._buffer).take_feedback(block.sample, result.outputs)
        self._count_updates(self._blocks.pop(block.request_id), result.weights)
        self.metrics.add_block(block, result)

    def _count_updates(self, updates: int, weights: Array) -> None:
        self._schedule.updates += updates
        self._history.updates += updates
        self._state.latest = Snapshot(weights, self._history.updates)

    def _take_fault(self, fault: Fault, wants_steps: bool) -> None:
        program = self._run.actor_program
        self._history.restarts += 1
        self._faults.add(fault, self._history.steps)
        if self._teacher and self._teacher.wants_steps:
            self._teacher.add_fault(fault)
        elif wants_steps:
            lost = min(program.episodes_lost(fault), self.budget.episodes_left)
            self._history.broken_episodes += int(lost)
        if wants_steps and self._pool.retries_exhausted:
            raise EnvError(f"{program.failure}. {fault.message}")
        self._evaluations.retry(fault.unfinished, is_free=fault.is_lost)
        self._report_evaluations(())

    def _checkpoint_if_due(self) -> None:
        every = self._options.checkpoint_every
        if every is not None and self._clock() - self._checkpointed_at >= every:
            if self._teacher and self._teacher.wants_steps:
                self._teacher.hand_over(self._demonstrations)
            self._save_checkpoint(sum(self._blocks.values()) if self._thread.await_idle() else 0)
            self._checkpointed_at = self._clock()

    def _activity(self) -> str:
        """What the run is busy with, if that is not taking steps."""
        if self._teacher and self._teacher.wants_steps:
            return f"recording the controller ({self._teacher.steps:,} steps)"
        if left := self._demonstrations.progress.updates_left:
            return f"imitating the demonstrations ({left:,} updates to go)"
        if self._pool.running < len(self._pool):
            return f"{self._pool.running} of {len(self._pool)} actors have room"
        left = self._evaluations.episodes_left
        return f"evaluating ({left} episodes to go)" if left and not self._is_collecting else ""
