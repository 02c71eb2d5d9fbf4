"""The run loop: orders go to actors, blocks to the learner, and replies come back.

One thread, the caller's, owns the replay and every decision, so nothing here needs a lock.
"""

import math
import statistics
import warnings

from keras_rl_parallel.actors.messages import Report
from keras_rl_parallel.actors.policy import Program
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.common import machine
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.learner.loop import Learner
from keras_rl_parallel.learner.thread import BlockDone, LearnerThread
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.training.budget import AUTO_WARMUP_SHARE, Budget
from keras_rl_parallel.training.evaluations import Evaluations, cap_for
from keras_rl_parallel.training.inbox import Inbox
from keras_rl_parallel.training.options import FitOptions
from keras_rl_parallel.training.orders import Orders
from keras_rl_parallel.training.plan import Facts, Plan, StepTimer, make_plan
from keras_rl_parallel.training.recorder import Recorder
from keras_rl_parallel.training.state import Trainee
from keras_rl_parallel.training.updates import Updates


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
    ) -> None:
        self._trainee = trainee
        self._state = trainee.state
        self._options = options
        self._eval_env = eval_env
        self._budget = budget
        self._pool = pool
        self._learner = learner
        self._recorder = recorder
        self._inbox = Inbox(pool, ordered=options.is_sync)
        self._orders = Orders(pool, self._inbox, program)
        self._updates = Updates(trainee, learner, LearnerThread(learner, pool.post), self._inbox)
        self._timer = StepTimer()
        self._plan: Plan | None = None
        self._evaluations: Evaluations | None = None
        self._sets_horizon = self._state.horizon is None
        self._first_step = self._state.history.steps
        # A loaded model may be better than anything that follows, so it is evaluated too.
        is_loaded = self._first_step and not self._state.ranking.candidates
        self._unscored_start = self._weights if is_loaded else None
        self._collecting = True

    def train(self) -> None:
        while not self._should_stop:
            if self._plan is None and (self._options.is_sync or self._timer.is_settled):
                self._adopt_plan()
            self._start_due_evaluation()
            self._updates.submit(self._order_size)
            self._give_orders()
            self._take_replies()
        self._collecting = False
        self._orders.halt()
        self._follow_budget()
        while self._updates.are_owed:
            self._updates.submit(self._order_size)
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
        is_unknown = self._state.horizon == math.inf or not self._budget.steps_spent
        if self._sets_horizon and is_unknown:
            self._state.horizon = None

    @property
    def _weights(self) -> Snapshot:
        assert self._state.latest is not None
        return self._state.latest

    @property
    def _should_stop(self) -> bool:
        return bool(self._budget.exhausted or self._trainee.agent.stop_training)

    @property
    def _order_size(self) -> int:
        return self._plan.send_every if self._plan else self._timer.order_size

    def _give_orders(self) -> None:
        self._follow_budget()
        orders, limiter = self._orders, self._trainee.limiter
        slack = self._plan.slack if self._plan else 2 * len(self._pool) * self._order_size
        while orders.has_free_actor() and limiter.allows_steps(orders.steps_in_flight, slack):
            unordered = self._budget.steps_left - orders.steps_in_flight
            steps = int(min(self._order_size, unordered))
            if not steps:
                return
            middle = self._state.history.steps + orders.steps_in_flight + steps // 2
            orders.collect(steps, self._weights, self._trainee.exploration(middle))

    def _follow_budget(self) -> None:
        if self._budget.fraction >= AUTO_WARMUP_SHARE:
            self._trainee.limiter.end_warmup_if_allowed()
        if self._sets_horizon:
            self._state.horizon = self._first_step + self._budget.projected_steps

    def _take_replies(self) -> None:
        # How many steps arrive after a stop depends on timing, so none of them counts.
        wants_steps = self._collecting and not self._should_stop
        for reply in self._inbox.take():
            if isinstance(reply, BlockDone):
                self._recorder.block(*self._updates.absorb(reply))
            else:
                self._absorb(reply, wants_steps)
        self._recorder.progress(note=self._note())

    def _note(self) -> str:
        if self._collecting or not (self._evaluations and self._evaluations.are_running):
            return ""
        return f"evaluating ({self._evaluations.episodes_left} episodes to go)"

    def _absorb(self, report: Report, wants_steps: bool) -> None:
        weights = self._orders.settle(report)
        if report.chunk and weights and wants_steps:
            self._trainee.replay.add(report.chunk)
            self._trainee.limiter.steps += len(report.chunk)
            if self._plan is None:
                self._timer.add(len(report.chunk), report.step_seconds)
            self._recorder.chunk(report, weights)
        if self._evaluations:
            for finished in self._evaluations.absorb(report.evaluated):
                self._recorder.evaluation(*finished)

    def _adopt_plan(self) -> None:
        options, pool, limiter = self._options, self._pool, self._trainee.limiter
        limit = options.max_episode_steps or self._trainee.env.limit
        facts = Facts(
            budget=self._budget,
            episode_limit=limit,
            step_seconds=None if options.is_sync else self._timer.step_seconds,
            learner_seconds_per_step=self._learner.estimated_update_seconds
            * limiter.updates_per_step,
            steps_per_block=math.ceil(self._learner.block_capacity / limiter.updates_per_step),
            buffer_size=self._trainee.replay.storage.capacity,
            cores=machine.usable_cores(),
            actors_that_fit=1 + machine.free_memory() // (2 * pool.bytes_per_actor() or 1),
            is_local=pool.is_local,
            can_copy=pool.can_copy,
        )
        self._plan = plan = make_plan(options, facts, has_eval_env=self._eval_env is not None)
        logs = self._state.folder.logs if self._state.folder and options.run_dir else None
        pool.staff(plan.actors, plan.envs_per_actor, plan.evaluation_envs, logs)
        self._recorder.staffing = _describe(plan, pool.is_local, options.mode)
        if options.eval_every is not None:
            self._begin_evaluations(options.eval_every, plan)

    def _begin_evaluations(self, every: int | str, plan: Plan) -> None:
        state, cap = self._state, self._evaluation_cap()
        self._evaluations = Evaluations(every, plan, cap, self._budget, self._orders)
        evaluated_on = ((self._eval_env or self._trainee.env).source.name, cap)
        if state.ranking.candidates and state.evaluated_on not in (None, evaluated_on):
            state.ranking.is_outdated = True
        state.evaluated_on = evaluated_on
        # The best so far must compete on the new terms.
        unscored = state.ranking.candidates[0].snapshot if state.ranking.is_outdated else None
        if unscored := unscored or self._unscored_start:
            self._evaluations.start(unscored, self._first_step)

    def _evaluation_cap(self) -> int:
        if limit := self._options.max_episode_steps or (self._eval_env or self._trainee.env).limit:
            return limit
        # Kept for the whole run, or later scores would not compare with earlier ones.
        self._state.evaluation_cap = self._state.evaluation_cap or cap_for(self._budget)
        return self._state.evaluation_cap

    def _start_due_evaluation(self) -> None:
        history = self._state.history
        length = statistics.fmean(history.history["episode_length"][-10:] or [0])
        if self._evaluations and self._evaluations.is_due(self._weights, length):
            self._evaluations.start(self._weights, history.steps)

    def _evaluate_at_end(self) -> None:
        if self._plan is None and self._budget.steps_spent:
            self._adopt_plan()
        if self._evaluations is None:
            return
        if not self._evaluations.has_seen(self._weights):
            self._evaluations.start(self._weights, self._state.history.steps)
        self._orders.finish_evaluations()
        while self._evaluations.are_running:
            self._take_replies()


def _describe(plan: Plan, is_local: bool, mode: str) -> str:
    def counted(count: int, one: str, many: str) -> str:
        return f"{count} {one if count == 1 else many}"

    envs = counted(plan.envs_per_actor, "env", "envs")
    where = (
        f"{envs} in this process"
        if is_local
        else f"{counted(plan.actors, 'process', 'processes')} x {envs}"
    )
    return f"{where}, sending every {counted(plan.send_every, 'step', 'steps')}, {mode}"
