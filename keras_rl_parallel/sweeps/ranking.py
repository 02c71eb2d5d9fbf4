"""Combines a candidate's seeds into a score and an interval, and puts candidates in order."""

import dataclasses
import functools
import math
import statistics

import numpy as np

from keras_rl_parallel.common.text import counted, show_score
from keras_rl_parallel.sweeps.records import Candidate, EnvProfile, SweepRecord
from keras_rl_parallel.training.results import student_t

_RESAMPLES = 2000
_EVEN_STEPS = 0.95


@dataclasses.dataclass(frozen=True)
class Standing:
    candidate: Candidate
    score: float | None
    ci95: float | None


def half_interval(seeds: list[list[float]]) -> float:
    """Half the width of a 95% interval, from each seed's episodes. Infinite for one episode."""
    return _half_interval(tuple(map(tuple, seeds)))


@functools.lru_cache(maxsize=4096)
def _half_interval(seeds: tuple[tuple[float, ...], ...]) -> float:
    """Seeds are resampled, and then the episodes of each.

    With a few seeds the bootstrap's percentiles are far too close: they cannot leave the seeds'
    range. So its standard error is widened by Student's t.
    """
    units = len(seeds) if len(seeds) > 1 else len(seeds[0])
    if units == 1:
        return math.inf
    rng = np.random.default_rng(0)
    means = np.array([rng.choice(each, (_RESAMPLES, len(each))).mean(axis=1) for each in seeds])
    shape = (len(seeds), _RESAMPLES)
    drawn = means[rng.integers(len(seeds), size=shape), rng.integers(_RESAMPLES, size=shape)]
    error = float(np.std(drawn.mean(axis=0) - means[0, 0])) * math.sqrt(units / (units - 1))
    return student_t(units - 1) * error


def score_of(candidate: Candidate, field: str = "mean") -> float | None:
    values = [getattr(score, field) for score in candidate.scores]
    return statistics.fmean(values) if values else None


def best_first(candidates: list[Candidate], field: str = "mean") -> list[Candidate]:
    """Best first. Of equal scores, the one that learned sooner wins, and then the elder."""

    def key(candidate: Candidate) -> tuple[float, ...]:
        scores = (score_of(candidate, field), score_of(candidate, "overall"))
        return *(math.inf if score is None else -score for score in scores), candidate.number

    return sorted(candidates, key=key)


def standings(record: SweepRecord, env: str) -> list[Standing]:
    """Those that went further come first: an early score does not compare with a final one."""

    def depth(candidate: Candidate) -> tuple[int, ...]:
        place = {"undecided": 1, "dropped": 2, "failed": 3, "skipped": 4}.get(candidate.status, 0)
        return place, -candidate.round if candidate.status == "dropped" else 0

    return [
        Standing(c, score_of(c), half_interval([s.values for s in c.scores]) if c.scores else None)
        for c in sorted(best_first(record.of_env(env)), key=depth)
    ]


def verdict(record: SweepRecord, env: str) -> str:
    """What the ranking allows one to say, in a sentence or two."""
    ranked = [each for each in standings(record, env) if each.score is not None]
    if lagging := record.of_env(env, "undecided"):
        return (
            f"The ranking is undecided: the time ran out when {len(lagging)} of the candidates had "
            "trained less than their rivals. Go on with more `seconds` and `resume=True`."
        )
    if not ranked:
        return "No candidate has a score."
    first, *others = ranked
    assert first.score is not None and first.ci95 is not None
    profile, shown = record.profiles[env], show_score(first.score, first.ci95)
    if profile.random_score is not None and first.score <= profile.random_score:
        return (
            f"No candidate beats a random policy, which scores {show_random(profile)}. The first "
            f"in the ranking is {title(first.candidate)}, with {shown}."
        )
    words = [f"{title(first.candidate)} leads with {shown}."]
    for second in others[:1]:
        rival = f"{title(second.candidate)}, at {show_score(second.score, second.ci95)}"
        if not is_ahead(first, second):
            words.append(f"The top two cannot be told apart: the second is {rival}.")
        elif min(len(first.candidate.scores), len(second.candidate.scores)) == 1:
            words.append(f"It is ahead of {rival}, but one training seed cannot rule out luck.")
        else:
            words.append(f"It is clearly ahead of {rival}.")
        if are_uneven(steps := [first.candidate.steps, second.candidate.steps]):
            words.append(
                f"They trained for different lengths: {steps[0]:,} and {steps[1]:,} steps."
            )
    if failed := len(first.candidate.trials) - len(first.candidate.healthy):
        words.append(f"{failed} of the leader's {len(first.candidate.trials)} seeds failed.")
    if profile.random_score is not None:
        remark = "" if beats_random(record, first) else ", so it is not clearly better than chance"
        words.append(f"A random policy scores {show_random(profile)}{remark}.")
    return " ".join(words)


def is_ahead(first: Standing, second: Standing) -> bool:
    """By more than their intervals explain."""
    noise = math.hypot(first.ci95 or 0, second.ci95 or 0)
    return (first.score or 0) - (second.score or 0) > noise


def beats_random(record: SweepRecord, standing: Standing) -> bool:
    """By more than both intervals explain. With no random episode, any score counts."""
    if standing.score is None or standing.ci95 is None:
        return False
    if not (values := record.profiles[standing.candidate.env].random_values):
        return True
    noise = math.hypot(standing.ci95, half_interval([values]) if values[1:] else 0)
    return standing.score - statistics.fmean(values) > max(noise, 1e-9 * abs(standing.score))


def are_uneven(steps: list[int]) -> bool:
    return min(steps) < _EVEN_STEPS * max(steps)


def show_random(profile: EnvProfile) -> str:
    if not (values := profile.random_values):
        return ""
    score = show_score(profile.random_score, half_interval([values]))
    return f"{score} over {counted(len(values), 'episode')}"


def title(candidate: Candidate) -> str:
    return f"#{candidate.number} {candidate.agent}"


def winners(record: SweepRecord, envs: list[str], top: int) -> list[Candidate]:
    """The first few of each env. Only with the user's own score does their order mean anything."""
    found = []
    for env in envs:
        ranked = [each.candidate for each in standings(record, env) if each.score is not None]
        found += ranked[:top]
    return best_first(found)
