"""The run loop: orders go to actors, blocks to the learner, and replies come back.

One thread, the caller's, owns the replay and every decision, so nothing here needs a lock.
"""

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator

from keras_rl_parallel.actors.exploration import Exploration, at_random
from keras_rl_parallel.actors.messages import Fault, Order, Report
from keras_rl_parallel.actors.policy import Program
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.learner.loop import Learner
from keras_rl_parallel.learner.thread import BlockDone, LearnerThread
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.training.budget import AUTO_WARMUP_SHARE, Budget
from keras_rl_parallel.training.env_watch import EnvWatch
from keras_rl_parallel.training.evaluations import Evaluations, Finished, cap_beyond, cap_for
from keras_rl_parallel.training.inbox import Inbox
from keras_rl_parallel.training.interrupts import Interrupts
from keras_rl_parallel.training.options import FitOptions
from keras_rl_parallel.training.orders import Orders
from keras_rl_parallel.training.recorder import Recorder
from keras_rl_parallel.training.scoring import Scoring
from keras_rl_parallel.training.staffing import Staffer
from keras_rl_parallel.training.state import Trainee
from keras_rl_parallel.training.updates import Updates


class StopRequested(Exception):
    """`krp stop` was called."""


@dataclasses.dataclass(frozen=True)
class Controls:
    """How the world outside the loop reaches into it."""

    interrupts: Interrupts
    stop_requested: Callable[[], bool]
    checkpoint: Callable[[int], None]  # Takes the updates that have run but are not booked.


class Run:
    def __init__(
        self,
        trainee: Trainee,
        options: FitOptions,
        eval_env: InspectedEnv | None,
        budget: Budget,
        pool: ActorPool,
        learner: Learner,
        program: Program,
        recorder: Recorder,
        controls: Controls,
        scoring: Scoring,
        env_watch: EnvWatch | None,
        *,
        plays_baseline: bool,
    ) -> None:
        self._trainee = trainee
        self._state = state = trainee.state
        self._options = options
        self._eval_env = eval_env
        self._budget = budget
        self._pool = pool
        self._recorder = recorder
        self._controls = controls
        self._scoring = scoring
        self._env_watch = env_watch  # None if the user has no callbacks.
        self._inbox = Inbox(pool, ordered=options.is_sync)
        self._orders = Orders(pool, self._inbox, program, trainee.exploration(0).greedy())
        thread, self._split = LearnerThread(learner, pool.post), recorder.start_split()
        self._updates = Updates(trainee, learner, thread, self._inbox, self._split)
        self._staffer = Staffer(trainee, options, budget, pool, learner)
        recorder.situation = self._staffer.situation
        self._evaluations: Evaluations | None = None
        self._may_play_baseline = self._is_baseline_due = (
            plays_baseline and trainee.may_act_at_random()
        )
        # A budget of episodes that was cut short left only a guess, which resuming revises.
        is_guess = state.horizon_is_open and options.resume
        self._earlier_horizon = None if is_guess else state.horizon
        state.horizon_is_open = self._earlier_horizon is None and budget.episodes is not None
        self._first_step = state.history.steps
        self._steps_before_budget = state.history.steps - budget.steps_spent
        # Weights from elsewhere may be better than anything that follows, so they compete too.
        is_loaded = self._first_step and not state.ranking.candidates
        self._unscored_start = self._weights if is_loaded or state.has_unscored_weights else None
        self._longest_episode = max(state.history.history["episode_length"], default=0)
        self._published = -math.inf, self._weights
        self._collecting = True
        self._checkpointed_at = time.monotonic()

    def train(self, head_start: list[Order]) -> None:
        self._orders.adopt(head_start, self._weights)
        while not self._should_stop:
            if self._staffer.plan is None and self._staffer.has_measured:
                self._settle_plan()
            self._staffer.revise()
            if self._state.history.steps > self._state.baseline.random_steps:
                self._complete_baseline()
            self._start_due_evaluation()
            self._updates.submit(self._staffer.order_size)
            with self._split.timing("transport"):
                self._give_orders()
            self._take_replies()
        self._collecting = False
        self._orders.halt()
        self._follow_budget()
        self._state.horizon_is_open = False
        while self._updates.are_owed:
            self._updates.submit(self._staffer.order_size)
            self._take_replies()
        self._evaluate_at_end()
        limiter = self._trainee.limiter
        if self._budget.exhausted and limiter.steps <= limiter.warmup_steps:
            warnings.warn(
                f"Nothing was learned yet: {limiter.steps:,} steps do not get past the warm-up of "
                f"{limiter.warmup_steps:,}. Train on, or lower `warmup_steps`.",
                stacklevel=1,
            )

    def close(self) -> None:
        self._updates.close()
        if self._state.horizon == math.inf or not self._budget.steps_spent:
            self._state.horizon = self._earlier_horizon

    @property
    def _weights(self) -> Snapshot:
        assert self._state.latest is not None
        return self._state.latest

    @property
    def _should_stop(self) -> bool:
        is_spent = bool(self._budget.exhausted)
        if self._trainee.host:  # A script goes on after its last episode, for example to save.
            is_spent = self._budget.steps_left <= 0 or self._orders.have_all_returned
        return is_spent or bool(self._trainee.agent.stop_training)

    def _give_orders(self) -> None:
        self._follow_budget()
        orders, limiter, staffer = self._orders, self._trainee.limiter, self._staffer
        while orders.has_free_actor() and limiter.allows_steps(
            orders.steps_in_flight, staffer.slack
        ):
            steps = int(min(staffer.order_size, self._budget.steps_left - orders.steps_in_flight))
            if not steps:
                return
            first = self._state.history.steps + orders.steps_in_flight
            exploration = self._trainee.exploration(first + steps // 2)
            orders.collect(steps, first, self._acting_weights(), exploration)

    def _acting_weights(self) -> Snapshot:
        if (now := time.monotonic()) - self._published[0] >= self._staffer.seconds_between_weights:
            self._published = now, self._weights
        return self._published[1]

    def _follow_budget(self) -> None:
        if self._budget.fraction >= AUTO_WARMUP_SHARE:
            self._trainee.limiter.end_warmup_if_allowed()
        # A longer budget stretches the schedules, so a short trial does not spend them.
        horizon, earlier = (
            self._steps_before_budget + self._budget.projected_steps,
            self._earlier_horizon,
        )
        if earlier is None:
            self._state.horizon = horizon
        elif math.isfinite(horizon) and not self._state.horizon_is_fixed:
            self._state.horizon = max(earlier, horizon)

    def _take_replies(self) -> None:
        if self._controls.stop_requested():
            raise StopRequested
        self._checkpoint_if_due()
        self._orders.pass_on_evaluations()
        if self._env_watch:
            self._env_watch.look()
        # How many steps arrive after a stop depends on timing, so none of them counts.
        wants_steps = self._collecting and not self._should_stop
        with self._controls.interrupts:
            replies = self._inbox.take()
        for reply in replies:
            if isinstance(reply, BlockDone):
                self._recorder.block(self._updates.absorb(reply))
            elif isinstance(reply, Fault):
                self._absorb_fault(reply, wants_steps)
            else:
                self._absorb(reply, wants_steps)
        self._recorder.progress(self._staffer.describe, self._note())

    def _checkpoint_if_due(self) -> None:
        every = self._options.checkpoint_every
        if every is not None and time.monotonic() - self._checkpointed_at >= every:
            self._controls.checkpoint(self._updates.await_idle())
            self._checkpointed_at = time.monotonic()

    def _note(self) -> str:
        if self._pool.running < len(self._pool):
            return f"{self._pool.running} of {len(self._pool)} actors have room"
        if self._collecting or not (self._evaluations and self._evaluations.are_running):
            return ""
        return f"evaluating ({self._evaluations.episodes_left} episodes to go)"

    def _absorb(self, report: Report, wants_steps: bool) -> None:
        # The staffer watches the actor's processor time, so it needs steps that are fresh.
        is_stale, is_random = self._orders.is_head_start(report), self._orders.is_random(report)
        weights = self._orders.settle(report)
        self._split.add("env", report.collecting_seconds / (self._pool.running or 1))
        self._split.add("evaluation", report.evaluating_seconds / (self._pool.running or 1))
        if weights and wants_steps:
            if chunk := report.chunk:
                with self._split.timing("transport"):
                    self._trainee.replay.add(chunk)
                self._trainee.limiter.steps += len(chunk)
                self._state.uses_masks |= chunk.blocked is not None and bool(chunk.blocked.any())
                if not is_stale:
                    self._staffer.time_steps(len(chunk), report.step_seconds)
            if self._trainee.host:
                self._budget.make_room_for(len(report.episodes))
                self._trainee.host.take(report, self._updates)
            if report.episodes:
                lengths = (episode.length for episode in report.episodes)
                self._longest_episode = max(self._longest_episode, *lengths)
                with self._following_callbacks():
                    self._recorder.chunk(report, weights, is_random=is_random)
            elif report.chunk:
                self._recorder.chunk(report, weights, is_random=is_random)
        if self._evaluations and report.evaluated:
            self._record(self._evaluations.absorb(report.evaluated))

    def _record(self, evaluations: Iterable[Finished]) -> None:
        for finished in evaluations:
            if not finished.is_random:
                self._scoring.admit(finished.version)
                self._state.has_unscored_weights = False
            elif finished.version != self._scoring.version:
                continue
            with self._following_callbacks():
                self._recorder.evaluation(finished)

    @contextlib.contextmanager
    def _following_callbacks(self) -> Iterator[None]:
        """Pass on what the user's callbacks change: their env, and the learning rate."""
        if not self._env_watch:
            yield
            return
        with self._env_watch.around_callbacks():
            yield
        if change_rate := self._trainee.learning_rate_change():
            self._updates.then(change_rate)

    def _absorb_fault(self, fault: Fault, wants_steps: bool) -> None:
        # A script plays a broken episode again.
        self._recorder.fault(fault, counts_episodes=wants_steps and not self._trainee.host)
        if wants_steps and self._pool.is_hopeless:
            what = "The env keeps failing before it takes a step"
            what = "The training loop keeps failing" if self._trainee.host else what
            raise EnvError(f"{what}. {fault.message}")
        if self._evaluations:
            self._evaluations.retry(fault.unfinished, is_free=fault.is_lost)
            self._record(self._evaluations.absorb(()))

    def _settle_plan(self) -> None:
        plan, every = self._staffer.settle(), self._options.eval_every
        if every is None:
            return
        since = self._first_step - self._steps_before_budget
        self._evaluations = Evaluations(every, plan, self._budget, self._orders, since)
        self._rescore_if_changed(self._first_step, most=None)
        if self._unscored_start:
            self._evaluate(self._unscored_start, self._first_step)

    def _evaluation_cap(self) -> int:
        state, limit = self._state, (self._eval_env or self._trainee.env).limit
        if limit := self._options.max_episode_steps or limit:
            self._scoring.set_cap(limit, has_grown=False)
            return limit
        earlier = state.evaluation_cap
        state.evaluation_cap = earlier or cap_for(self._budget)
        if not state.horizon_is_fixed:
            state.evaluation_cap = cap_beyond(state.evaluation_cap, self._longest_episode)
        self._scoring.set_cap(
            state.evaluation_cap, has_grown=earlier != state.evaluation_cap and bool(earlier)
        )
        return state.evaluation_cap

    def _evaluate(self, weights: Snapshot, step: int, random: Exploration | None = None) -> None:
        assert self._evaluations is not None
        cap = self._evaluation_cap()
        self._evaluations.start(weights, step, cap, self._scoring.version, random)

    def _rescore_if_changed(self, step: int, most: int | None) -> bool:
        """The best models so far must compete on the new terms."""
        self._evaluation_cap()
        if self._env_watch:
            self._env_watch.look(now=True)
        if has_changed := self._scoring.has_changed:
            self._is_baseline_due = self._may_play_baseline
            for weights in self._scoring.take_models_to_rescore(most):
                self._evaluate(weights, step)
        return has_changed

    def _complete_baseline(self) -> None:
        """Evaluate a random policy, once, unless the warm-up has done as much."""
        plan, state = self._staffer.plan, self._state
        if self._evaluations and plan and self._is_baseline_due:
            self._is_baseline_due = False
            if not state.baseline.suffices(plan.eval_episodes, self._evaluation_cap()):
                random = at_random(self._trainee.env.spaces.action)
                self._evaluate(self._weights, state.history.steps, random)

    def _start_due_evaluation(self) -> None:
        history = self._state.history
        lengths = history.history["episode_length"]
        if self._evaluations and self._evaluations.is_due(self._weights, lengths):
            self._rescore_if_changed(history.steps, most=1)
            self._evaluate(self._weights, history.steps)

    def _evaluate_at_end(self) -> None:
        if self._staffer.plan is None and self._budget.steps_spent:
            self._settle_plan()
        if self._evaluations is None:
            return
        step = self._state.history.steps
        has_changed = self._rescore_if_changed(step, most=1)
        self._complete_baseline()
        if has_changed or not self._evaluations.has_seen(self._weights):
            self._evaluate(self._weights, step)
        self._orders.finish_evaluations()
        while self._evaluations.are_running:
            self._take_replies()
