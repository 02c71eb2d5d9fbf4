"""When a run evaluates, and the gathering of each evaluation's episodes from the actors."""

import dataclasses
import math
import statistics
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.actors.exploration import Exploration
from keras_rl_parallel.actors.film import Clip
from keras_rl_parallel.actors.info import unpack_info
from keras_rl_parallel.actors.messages import SAME_ACTION, EvaluatedEpisode, EvaluationJob
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.training.budget import Budget
from keras_rl_parallel.training.orders import Orders
from keras_rl_parallel.training.plan import Plan
from keras_rl_parallel.training.results import Evaluation

# Every evaluation of every run starts its episodes from the same seeds, so scores compare fairly.
FIRST_SEED = 1_000_000_000
LONGEST_EPISODE = 10_000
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
    weights: Snapshot
    step: int
    result: Evaluation
    cap: int
    clip: Clip | None
    only_action: Any  # As the replay holds it, if no other was taken.
    is_random: bool
    version: int  # Of the terms on which it began.


@dataclasses.dataclass
class _Running:
    weights: Snapshot
    step: int
    unplayed: int
    retries: int
    is_random: bool
    cap: int
    version: int
    episodes: list[EvaluatedEpisode] = dataclasses.field(default_factory=list)


class Evaluations:
    def __init__(
        self, every: int | str, plan: Plan, budget: Budget, orders: Orders, since: int
    ) -> None:
        """`since` is the budget's steps that were spent before this call of `fit`."""
        self._every = every
        self._plan = plan
        self._budget = budget
        self._orders = orders
        self._running: dict[int, _Running] = {}
        self._started = 0
        self._last_weights: Snapshot | None = None
        self._last_at = since
        self._last_cost = 0.0
        self._warned_of: set[tuple[bool, bool]] = set()

    @property
    def are_running(self) -> bool:
        return bool(self._running)

    @property
    def episodes_left(self) -> int:
        return sum(each.unplayed for each in self._running.values())

    def is_due(self, weights: Snapshot, episode_lengths: list[int]) -> bool:
        spent = self._budget.steps_spent
        if isinstance(self._every, int):
            return spent // self._every > self._last_at // self._every
        total = self._budget.projected_steps
        length = statistics.fmean(episode_lengths[-10:] or [0])
        cost = self._last_cost or length * self._plan.eval_episodes
        interval = max(
            _AUTO_LEAST_INTERVAL,
            total / _AUTO_EVALUATIONS,
            cost * self._plan.training_per_evaluation_step,
        )
        return (
            math.isfinite(interval)
            and self._last_at + interval <= spent <= total - interval / 2
            and not self._running
            and not self.has_seen(weights)
        )

    def has_seen(self, weights: Snapshot) -> bool:
        return weights is self._last_weights

    def start(
        self,
        weights: Snapshot,
        step: int,
        cap: int,
        version: int,
        at_random: Exploration | None = None,
    ) -> None:
        """With `at_random`, it is of a random policy, and the weights do not matter."""
        seeds = range(FIRST_SEED, FIRST_SEED + self._plan.eval_episodes)
        self._orders.evaluate(self._started, weights, seeds, cap, at_random)
        running = _Running(
            weights, step, len(seeds), 2 + len(seeds), at_random is not None, cap, version
        )
        self._running[self._started] = running
        self._started += 1
        if not running.is_random:
            self._last_weights, self._last_at = weights, self._budget.steps_spent

    def retry(self, jobs: Iterable[EvaluationJob], *, is_free: bool = False) -> None:
        """Give out again what a fault broke off, a bounded number of times unless `is_free`."""
        for place, job in enumerate(jobs):
            running = self._running[job.evaluation]
            running.retries -= not (is_free or place)  # The later ones had not begun.
            if is_free or running.retries >= 0:
                # The first seed goes last, in case it is the one that breaks the env.
                self._orders.assign(job.with_seeds([*job.seeds[1:], job.seeds[0]]))
            else:
                running.unplayed -= len(job.seeds)

    def absorb(self, episodes: Iterable[EvaluatedEpisode]) -> Iterator[Finished]:
        """Yield each evaluation that is complete, oldest first."""
        for episode in episodes:
            self._running[episode.evaluation].episodes.append(episode)
            self._running[episode.evaluation].unplayed -= 1
        for number, running in list(self._running.items()):
            if running.unplayed:
                return
            del self._running[number]
            result = gather(running.episodes, self._plan.eval_episodes)
            if not running.is_random:
                self._last_cost = sum(result.lengths)
                if (gaps := (bool(result.capped), bool(result.missing))) not in self._warned_of:
                    self._warned_of.add(gaps)
                    warn_of_gaps(result)
            if result.returns:
                clip = next((each.clip for each in running.episodes if each.clip), None)
                only = _only_action([each.only_action for each in running.episodes])
                yield Finished(
                    running.weights,
                    running.step,
                    result,
                    running.cap,
                    clip,
                    only,
                    running.is_random,
                    running.version,
                )


def _only_action(actions: list[Any]) -> Any:
    is_one = None not in actions and np.ptp(actions, axis=0).max() <= 2 * SAME_ACTION
    return actions[0] if is_one else None
