"""Whether a run's best model beats a random policy, and if not, the likely cause."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.actors.messages import Episode
from keras_rl_parallel.common.text import counted, number
from keras_rl_parallel.io.best_models import RankedModel
from keras_rl_parallel.training.results import History, student_t

# With more of the warm-up in unfinished episodes, the finished ones would be the short ones.
_LEAST_SHARE_IN_EPISODES = 0.6
_RECENT_SHARE, _MOST_RECENT_EPISODES = 0.25, 2000
_FEW_EPISODES, _EPISODES_FOR_A_SPREAD = 30, 10
_ROUNDING = 1e-9


@dataclasses.dataclass
class Baseline:
    """A random policy's episodes: those of the warm-up, and any played beside evaluations."""

    returns: list[float] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)
    random_steps: int = 0  # The run's first steps, as far as they were all random.
    is_played: bool = False  # Whether it includes an evaluation of the random policy.

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    @property
    def is_of_training_env(self) -> bool:
        """Whether training episodes may be compared with it."""
        return self.random_steps >= 0

    def add_training(self, first_step: int, steps: int, episodes: Sequence[Episode]) -> None:
        """Take in a chunk of random steps, if every step before it was random too."""
        if first_step == self.random_steps:
            self.random_steps += steps
            self.returns += [episode.episode_return for episode in episodes]
            self.lengths += [episode.length for episode in episodes]

    def suffices(self, episodes: int, cap: int) -> bool:
        """Whether it can stand beside evaluations of so many episodes, cut at `cap` steps."""
        return self.is_played or (self._is_fair(cap) and len(self.returns) >= episodes)

    def add_played(self, returns: list[float], lengths: list[int], cap: int) -> None:
        if not self._is_fair(cap):
            self.returns, self.lengths = [], []
        self.returns, self.lengths = self.returns + returns, self.lengths + lengths
        self.is_played = True

    def forget(self) -> None:
        """For when models are scored on other terms than these episodes had."""
        self.returns, self.lengths, self.random_steps, self.is_played = [], [], -1, False

    def _is_fair(self, cap: int) -> bool:
        is_whole = sum(self.lengths) >= _LEAST_SHARE_IN_EPISODES * self.random_steps
        return is_whole and max(self.lengths, default=0) <= cap


class Verdict(NamedTuple):
    sentence: str
    is_bad: bool = False


class _Episodes(NamedTuple):
    subject: str
    returns: Sequence[float]
    lengths: Sequence[int]
    chosen_from: int = 1  # The best of many scores is partly luck.
    only_action: Any = None


def judge(history: History, baseline: Baseline, best: RankedModel | None) -> Verdict:
    recent = _recent_training(history, baseline)
    scored = _best_evaluation(history, best) or recent
    if not history.updates and not history.evaluations:
        return Verdict("Nothing has been learned, as the run is still in its warm-up.", True)
    if baseline.mean is None:
        return Verdict(
            "The model cannot be compared with a random policy, as no random episode has ended."
        )
    if not scored.returns:
        return Verdict(
            f"The model cannot be compared with a random policy ({number(baseline.mean)}), as no "
            "episode has ended since the warm-up."
        )
    mean = statistics.fmean(scored.returns)
    scores = f"{number(mean, baseline.mean)} against {number(baseline.mean, mean)}"
    is_ahead = mean - baseline.mean > _ROUNDING * abs(mean)
    # A few random episodes cannot show their own spread, but the run's first episodes can.
    first = history.history["episode_return"][:_EPISODES_FOR_A_SPREAD] * baseline.is_of_training_env
    alike = max(baseline.returns, first, key=len)
    trains_better = baseline.is_of_training_env and _exceeds(
        recent.returns, baseline.returns, 1, alike
    )
    if is_ahead and (
        trains_better or _exceeds(scored.returns, baseline.returns, scored.chosen_from, alike)
    ):
        return Verdict(f"{scored.subject} beats a random policy: {scores}.")
    if trains_better and not _exceeds(baseline.returns, scored.returns):
        trained = number(statistics.fmean(recent.returns))
        return Verdict(
            f"{recent.subject} beats a random policy, with {trained}, but the best model's "
            f"evaluation is too short to show it ({scores}), so raise `eval_episodes`."
        )
    is_paid_alike = mean > 0 and _are_equal([*scored.returns, *baseline.returns])
    if is_paid_alike and _exceeds(baseline.lengths, scored.lengths, scored.chosen_from):
        ours, theirs = (number(statistics.fmean(x)) for x in (scored.lengths, baseline.lengths))
        return Verdict(
            f"{scored.subject} beats a random policy on time: it earns the same {number(mean)} "
            f"in {ours} steps against {theirs}."
        )
    standing = "does not clearly beat" if is_ahead else "does not beat"
    cause = _likely_cause(history, scored, recent, baseline)
    return Verdict(f"{scored.subject} {standing} a random policy ({scores}): {cause}.", True)


def _best_evaluation(history: History, best: RankedModel | None) -> _Episodes | None:
    """None if the best model was not chosen by evaluation."""
    evaluations, subject = history.evaluations, "The best model"
    if best is None:
        logs = max(evaluations, key=lambda logs: logs["mean"], default=None)
    elif best.monitor != "evaluation" or best.score is None:
        return None
    else:
        own = [logs for logs in evaluations if logs["step"] == best.step]
        logs = min(own, key=lambda logs: abs(logs["mean"] - best.score), default=None)
        if logs is None:  # It is newer than the checkpoint that a killed run went on from.
            return _Episodes(subject, [best.score], [])
    if logs is None:
        return None
    only_action = logs.get("only_action")
    return _Episodes(subject, logs["returns"], logs["lengths"], len(evaluations), only_action)


def _recent_training(history: History, baseline: Baseline) -> _Episodes:
    columns = history.history
    learned = sum(step > baseline.random_steps for step in columns["step"])
    first = len(columns["step"]) - min(math.ceil(_RECENT_SHARE * learned), _MOST_RECENT_EPISODES)
    returns, lengths = (columns[name][first:] for name in ("episode_return", "episode_length"))
    return _Episodes("The policy in training", returns, lengths)


def _likely_cause(
    history: History, scored: _Episodes, recent: _Episodes, baseline: Baseline
) -> str:
    returns = history.history["episode_return"]
    everything = [*returns, *scored.returns, *baseline.returns]
    if not history.updates:
        return "the run is still in its warm-up, so train for longer"
    if not any(everything):
        return (
            "no episode has earned a reward, so reward progress towards the goal, or start nearer"
        )
    if len(everything) > 2 and _are_equal(everything):
        return (
            "every episode has had the same return, so check that the reward depends on the action "
            "and that the goal can be reached in time"
        )
    is_short = len(returns) < _FEW_EPISODES
    too_few = f"training has finished too few episodes ({len(returns)})"
    if scored.only_action is not None:
        advice = f"and {too_few}, so train for longer"
        if not is_short:
            advice = "so check that the observation shows what the right action depends on"
        return f"it always takes the same action, {scored.only_action}, {advice}"
    if is_short:
        return f"{too_few}, so train for longer, or shorten them with `max_episode_steps`"
    if len(baseline.returns) < _EPISODES_FOR_A_SPREAD and np.mean(scored.returns) > np.mean(
        baseline.returns
    ):
        played = counted(len(baseline.returns), "random episode")
        return f"there were too few episodes to tell, with {played}, so raise `eval_episodes`"
    earlier = returns[-2 * len(recent.returns) : -len(recent.returns)] if recent.returns else []
    if _exceeds(recent.returns, earlier):
        return "its returns are still rising, so train for longer"
    return (
        "its returns have not risen, so train for longer, and check that the observation shows "
        "what the reward depends on"
    )


def _exceeds(
    first: Sequence[float],
    second: Sequence[float],
    chosen_from: int = 1,
    alike: Sequence[float] = (),
) -> bool:
    """Whether the first mean is above the second by more than chance: Welch's test at 97.5%.

    The first also loses what the best of `chosen_from` equal scores would gain by luck. `alike`
    stands in for the second in measuring its spread.
    """
    spreads = first, alike or second
    if min(map(len, spreads)) < 2:
        return False
    variances = [
        float(np.var(x, ddof=1)) / len(n) for x, n in zip(spreads, (first, second), strict=True)
    ]
    gain = statistics.fmean(first) - statistics.fmean(second)
    if not (total := sum(variances)):
        return gain > 0
    shares = zip(variances, spreads, strict=True)
    freedom = 1 / sum((variance / total) ** 2 / (len(each) - 1) for variance, each in shares)
    luck = statistics.NormalDist().inv_cdf(chosen_from / (chosen_from + 1)) * variances[0] ** 0.5
    return gain > student_t(max(1, int(freedom))) * math.sqrt(total) + luck


def _are_equal(returns: Sequence[float]) -> bool:
    return max(returns) - min(returns) <= _ROUNDING * abs(returns[0])
