"""When a run evaluates, and the gathering of each evaluation's episodes from the actors."""

import dataclasses
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.actors.dispatcher import Dispatcher
from keras_rl_parallel.actors.messages import (
    SAME_ACTION,
    EvaluatedEpisode,
    EvaluationJob,
    unpack_info,
)
from keras_rl_parallel.actors.policies import random_policy
from keras_rl_parallel.actors.programs import ActorModel, blank_model
from keras_rl_parallel.envs.rendering import Clip
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.training.callback_list import CallbackList
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.plan import Plan
from keras_rl_parallel.training.results import Evaluation
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.scoring import Scoring

# Every evaluation of every run starts its episodes from the same seeds, so scores compare fairly.
FIRST_SEED = 1_000_000_000
FIRST_FRESH_SEED = FIRST_SEED + 500_000_000  # For scoring the winners of those again.
LONGEST_EPISODE = 10_000
_LOGGED = ("mean", "std", "ci95", "returns", "lengths", "capped", "missing")
_AUTO_EVALUATIONS = 20
_AUTO_LEAST_INTERVAL = 500


def cap_for(budget: Budget) -> int:
    """Where to stop an episode with no time limit, so that evaluation cannot dwarf a short run."""
    steps = budget.guessed_steps
    return min(LONGEST_EPISODE, max(200, min(steps, 1000), steps // 10))


def cap_beyond(cap: int, longest_episode: int) -> int:
    """A cap that leaves room for episodes like those that training has seen end by themselves."""
    return cap if longest_episode < cap else 2 * longest_episode


def gather(episodes: Iterable[EvaluatedEpisode], wanted: int) -> Evaluation:
    ordered = sorted(episodes, key=lambda episode: episode.seed)
    return Evaluation(
        [episode.episode_return for episode in ordered],
        [episode.length for episode in ordered],
        sum(episode.capped for episode in ordered),
        wanted - len(ordered),
        [unpack_info(episode.pickled_info or {}) for episode in ordered],
    )


def warn_of_gaps(result: Evaluation) -> None:
    if result.capped:
        warnings.warn(
            f"{result.capped} of {len(result.returns)} evaluation episodes had not ended after "
            f"{max(result.lengths):,} steps, and were stopped at that cap. Set "
            "`max_episode_steps` to choose the limit.",
            stacklevel=1,
        )
    if result.missing:
        warnings.warn(
            f"Faults kept breaking evaluation episodes, so only {len(result.returns)} of "
            f"{len(result.returns) + result.missing} were finished.",
            stacklevel=1,
        )


class Finished(NamedTuple):
    """An evaluation of a model, as callbacks are told of it."""

    weights: Snapshot
    logs: dict[str, Any]
    infos: list[dict[str, Any]]
    clip: Clip | None


@dataclasses.dataclass
class _Running:
    weights: Snapshot
    step: int
    unplayed: int
    retries: int
    is_random: bool
    cap: int
    version: int  # Of the terms on which it began.
    episodes: list[EvaluatedEpisode] = dataclasses.field(default_factory=list)


class Evaluations:
    """The evaluations of one call of `fit`. None starts until `begin` has been given a plan.

    Beside the latest weights, it evaluates a random policy once, weights that came from elsewhere,
    and the best models whenever the terms of evaluation change.
    """

    def __init__(
        self,
        run: Run,
        options: FitOptions,
        budget: Budget,
        scoring: Scoring,
        callbacks: CallbackList,
        episode_limit: int | None,
    ) -> None:
        self.longest_episode = max(run.history.history["episode_length"], default=0)  # In training.
        self._run, self._state, self._budget = run, run.state, budget
        self._every, self._limit = options.eval_every, episode_limit
        self._scoring, self._callbacks = scoring, callbacks
        self._plan: Plan | None = None
        self._running: dict[int, _Running] = {}
        self._numbers = itertools.count()
        self._first_step, self._last_at = run.history.steps, budget.steps_spent
        self._last_weights: Snapshot | None = None
        self._last_cost = 0.0
        self._warned_of: set[tuple[bool, bool]] = set()
        self._may_play_baseline = callbacks.run_info.plays_baseline and run.may_act_at_random
        self._is_baseline_due = self._may_play_baseline
        # Weights from elsewhere may be better than anything that follows, so they compete too.
        is_loaded = self._first_step and not run.state.ranking.candidates
        self._unscored = run.state.latest if is_loaded or run.state.has_unscored_weights else None

    @property
    def episodes_left(self) -> int:
        return sum(each.unplayed for each in self._running.values())

    def begin(
        self, plan: Plan, dispatcher: Dispatcher, model_of: Callable[[Snapshot], ActorModel]
    ) -> None:
        if self._every is not None:
            self._plan, self._dispatcher, self._model_of = plan, dispatcher, model_of
            self._rescore_if_changed(self._first_step, most=None)
            if self._unscored:
                self._start(self._unscored, self._first_step)

    def start_soon(self, weights: Snapshot) -> None:
        """Evaluate weights that no step has led to."""
        self._unscored = weights
        if self._plan:
            self._start(weights, self._state.history.steps)

    def start_those_due(self, weights: Snapshot) -> None:
        step = self._state.history.steps
        if self._plan and step > self._state.baseline.random_steps:
            self._complete_baseline(weights)
        if self._plan and self._is_due(self._plan, weights):
            self._rescore_if_changed(step, most=1)
            self._start(weights, step)

    def start_last(self, weights: Snapshot) -> None:
        if self._plan:
            has_changed = self._rescore_if_changed(step := self._state.history.steps, most=1)
            self._complete_baseline(weights)
            if has_changed or weights is not self._last_weights:
                self._start(weights, step)

    def retry(self, jobs: Iterable[EvaluationJob], *, is_free: bool = False) -> None:
        """Give out again what a fault broke off, a bounded number of times unless `is_free`."""
        for place, job in enumerate(jobs):
            running = self._running[job.evaluation]
            running.retries -= not (is_free or place)  # The later ones had not begun.
            if is_free or running.retries >= 0:
                # The first seed goes last, in case it is the one that breaks the env.
                self._dispatcher.evaluate(job.with_seeds([*job.seeds[1:], job.seeds[0]]))
            else:
                running.unplayed -= len(job.seeds)

    def take(self, episodes: Iterable[EvaluatedEpisode]) -> Iterator[Finished]:
        """Take in episodes, and yield each evaluation of a model that is complete, oldest first."""
        for episode in episodes:
            self._running[episode.evaluation].episodes.append(episode)
            self._running[episode.evaluation].unplayed -= 1
        for number, running in list(self._running.items()):
            if running.unplayed or not self._plan:
                return
            del self._running[number]
            result = gather(running.episodes, self._plan.eval_episodes)
            if not running.is_random:
                yield from self._finish(running, result)
            elif result.returns and running.version == self._scoring.version:
                self._state.baseline.add_played(result.returns, result.lengths, running.cap)
                self._state.history.baseline = self._state.baseline.mean

    def _finish(self, running: _Running, result: Evaluation) -> Iterator[Finished]:
        self._last_cost = sum(result.lengths)
        if (gaps := (bool(result.capped), bool(result.missing))) not in self._warned_of:
            self._warned_of.add(gaps)
            warn_of_gaps(result)
        if not result.returns:
            return
        self._scoring.admit(running.version)
        self._state.has_unscored_weights = False
        logs = {"step": running.step, **{name: getattr(result, name) for name in _LOGGED}}
        if (only := _only_action([each.only_action for each in running.episodes])) is not None:
            action = self._run.algorithm.spaces.action.to_env(np.asarray(only))
            logs["only_action"] = np.asarray(action).tolist()
        clip = next((each.clip for each in running.episodes if each.clip), None)
        yield Finished(running.weights, logs, result.infos, clip)

    def _is_due(self, plan: Plan, weights: Snapshot) -> bool:
        spent = self._budget.steps_spent
        if isinstance(self._every, int):
            return spent // self._every > self._last_at // self._every
        total = self._budget.projected_steps
        length = statistics.fmean(self._state.history.history["episode_length"][-10:] or [0])
        cost = self._last_cost or length * plan.eval_episodes
        interval = max(
            _AUTO_LEAST_INTERVAL,
            total / _AUTO_EVALUATIONS,
            cost * plan.training_per_evaluation_step,
        )
        is_time = self._last_at + interval <= spent <= total - interval / 2
        return is_time and not self._running and weights is not self._last_weights

    def _start(self, weights: Snapshot, step: int, *, is_random: bool = False) -> None:
        assert self._plan is not None
        algorithm, number, cap = self._run.algorithm, next(self._numbers), self._revise_cap()
        seeds = tuple(range(FIRST_SEED, FIRST_SEED + self._plan.eval_episodes))
        greedy = self._run.training_policy(0).greedy()
        policy = random_policy(algorithm.spaces.action) if is_random else greedy
        model = blank_model(algorithm.spaces.action.size) if is_random else self._model_of(weights)
        self._dispatcher.evaluate(EvaluationJob(number, model, policy, seeds, cap))
        self._running[number] = _Running(
            weights, step, len(seeds), 2 + len(seeds), is_random, cap, self._scoring.version
        )
        if not is_random:
            self._last_weights, self._last_at = weights, self._budget.steps_spent

    def _revise_cap(self) -> int:
        """Let the cap on episodes follow those of training, and return it."""
        state, earlier = self._state, self._state.evaluation_cap
        if self._limit:
            self._scoring.set_cap(self._limit, has_grown=False)
            return self._limit
        cap = earlier or cap_for(self._budget)
        cap = cap if state.has_fixed_terms else cap_beyond(cap, self.longest_episode)
        state.evaluation_cap = cap
        self._scoring.set_cap(cap, has_grown=earlier not in (None, cap))
        return cap

    def _rescore_if_changed(self, step: int, most: int | None) -> bool:
        """Have the best models so far compete on the new terms, if there are new ones."""
        self._revise_cap()
        self._callbacks.watch_env(now=True)
        if has_changed := self._scoring.has_changed:
            self._is_baseline_due = self._may_play_baseline
            for weights in self._scoring.take_models_to_rescore(most):
                self._start(weights, step)
        return has_changed

    def _complete_baseline(self, weights: Snapshot) -> None:
        """Evaluate a random policy, once, unless the warm-up has done as much."""
        if self._plan and self._is_baseline_due:
            self._is_baseline_due = False
            if not self._state.baseline.suffices(self._plan.eval_episodes, self._revise_cap()):
                self._start(weights, self._state.history.steps, is_random=True)


def _only_action(actions: list[Any]) -> Any:
    is_one = None not in actions and np.ptp(actions, axis=0).max() <= 2 * SAME_ACTION
    return actions[0] if is_one else None
