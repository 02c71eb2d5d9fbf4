"""What sets halving, full training and population-based training apart."""

import copy
import math
from collections.abc import Callable

import numpy as np

from keras_rl_parallel.sweeps.ranking import by_merit, title
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord
from keras_rl_parallel.sweeps.space import Stored

FINALISTS = 2  # So that the winner has an equal to be compared with.
_MOST_HALVINGS = 4
_GENERATIONS = (4, 8)
_STEPS_PER_GENERATION = 5000
_REPLACED_SHARE = 0.25
_MEASURING_SHARE = 0.2

Vary = Callable[[Candidate, np.random.Generator], Stored]


def usual_rounds(method: str, candidates: int, steps: int | None, *, is_timed: bool) -> int:
    """`candidates` is the most that any env has."""
    rounds = 1
    if method == "halving":
        rounds += min(_MOST_HALVINGS, math.ceil(math.log2(max(1, candidates / FINALISTS))))
    if method == "pbt" and candidates > 1:
        rounds = int(np.clip((steps or 0) // _STEPS_PER_GENERATION, *_GENERATIONS))
    return max(rounds, 2 if is_timed else 1)  # The first measures the speed for the second.


def shares_of(method: str, rounds: int) -> list[float]:
    """The share of the full budget that has been spent after each round."""
    if method == "halving":
        return [0.5**left for left in reversed(range(rounds))]
    if method == "pbt":
        return [(number + 1) / rounds for number in range(rounds)]
    return [_MEASURING_SHARE, 1.0][-rounds:]


def field_size(method: str, candidates: int, round_number: int, rounds: int) -> int:
    """How many of an env's candidates take part in a round."""
    if method != "halving" or candidates <= FINALISTS or rounds == 1:
        return candidates
    way = min(1, round_number / (rounds - 1))
    return max(FINALISTS, round(candidates * (FINALISTS / candidates) ** way))


def drop_the_worse(record: SweepRecord, env: str, next_round: int) -> None:
    entered = [candidate for candidate in record.of_env(env) if candidate.round >= 0]
    size = field_size("halving", len(entered), next_round, len(record.shares))
    for candidate in by_merit(record.of_env(env, "training"))[size:]:
        candidate.status, candidate.reason = "dropped", f"after round {next_round}"


def replace_the_weak(record: SweepRecord, env: str, next_round: int, vary: Vary) -> None:
    """The child is a new candidate, so the one that it replaces keeps its score and best model."""
    ranked = by_merit(record.of_env(env, "training"), "latest")
    count = min(math.ceil(_REPLACED_SHARE * len(ranked)), len(ranked) // 2)
    strong = [c for c in ranked[:count] if len(c.scores) == len(c.healthy) == len(c.trials)]
    for weak in ranked[len(ranked) - count :] if strong else ():
        rng = np.random.default_rng([weak.trials[0].seed, weak.number, next_round])
        parent = strong[rng.integers(len(strong))]
        if (settings := vary(parent, rng)) == parent.settings:
            record.note(f"{parent.agent} has no setting that pbt can vary, so it has no children.")
            continue
        child = copy.deepcopy(parent)
        child.number, child.settings = len(record.candidates), settings
        child.parent, child.born_at = parent.number, parent.steps
        record.candidates.append(child)
        weak.status = "dropped"
        weak.reason = f"replaced by #{child.number}, a child of {title(parent)}"
