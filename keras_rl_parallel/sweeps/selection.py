"""What happens to the candidates between two rounds, by halving, full training or pbt."""

import copy
import math
from collections.abc import Callable

import numpy as np

from keras_rl_parallel.common.text import gist
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import best_first, score_of, title
from keras_rl_parallel.sweeps.records import Candidate, Round, Score, SweepRecord, Trial
from keras_rl_parallel.sweeps.space import Stored
from keras_rl_parallel.training.checkpoint import free_replay, newest_description

FINALISTS = 2  # So that the winner has an equal to be compared with.
_MOST_HALVINGS = 4
_GENERATIONS = (4, 8)
_STEPS_PER_GENERATION = 5000
_REPLACED_SHARE = 0.25
_MEASURING_SHARE = 0.2

Vary = Callable[[Candidate, np.random.Generator], Stored]
_EQUAL_SHARE = 0.97  # Of a rival's steps. Less of a gap is not worth another job.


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


def candidates_in_round(method: str, candidates: int, round_number: int, rounds: int) -> int:
    """How many of an env's candidates take part in a round."""
    if method != "halving" or candidates <= FINALISTS or rounds == 1:
        return candidates
    way = min(1, round_number / (rounds - 1))
    return max(FINALISTS, round(candidates * (FINALISTS / candidates) ** way))


def drop_the_worse(record: SweepRecord, env: str, next_round: int) -> None:
    entered = [candidate for candidate in record.of_env(env) if candidate.round >= 0]
    size = candidates_in_round("halving", len(entered), next_round, len(record.shares))
    for candidate in best_first(record.of_env(env, "training"))[size:]:
        candidate.status, candidate.reason = "dropped", f"after round {next_round}"


def replace_the_weak(record: SweepRecord, env: str, next_round: int, vary: Vary) -> None:
    """The child is a new candidate, so the one that it replaces keeps its score and best model."""
    ranked = best_first(record.of_env(env, "training"), "latest")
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


def most_steps(record: SweepRecord, env: str) -> int:
    return max((t.steps for c in record.of_env(env, "training") for t in c.healthy), default=0)


def lags(trial: Trial, round: Round, steps: int) -> bool:
    """Whether the clock has kept it from the steps that its rivals have."""
    may_go_on = trial.could_go_on or trial.round < round.number
    return may_go_on and not round.refinement and trial.steps < max(1, _EQUAL_SHARE * steps)


def _lagging(record: SweepRecord, env: str) -> list[Candidate]:
    most, candidates = most_steps(record, env), record.of_env(env, "training")
    return [c for c in candidates if any(lags(t, record.rounds[-1], most) for t in c.healthy)]


def close_round(definition: Definition, record: SweepRecord, round: Round) -> None:
    round.is_open = False
    for candidate in record.candidates:
        if candidate.status == "training":
            _record_result(record, candidate, round)

    def vary(parent: Candidate, rng: np.random.Generator) -> Stored:
        agent_spec, settings = definition.agent_specs[parent.agent], parent.settings
        names = [name for name, value in settings.items() if agent_spec.can_change(name, value)]
        return definition.space.vary(settings, names, rng)

    for env in () if round.is_final else round.steps:
        if _lagging(record, env):
            continue  # The next round, if there is time for one, brings all to the same steps.
        if definition.options.method == "halving":
            drop_the_worse(record, env, round.number + 1)
        elif definition.options.method == "pbt":
            replace_the_weak(record, env, round.number + 1, vary)


def _record_result(record: SweepRecord, candidate: Candidate, round: Round) -> None:
    if round.refinement and not candidate.healthy:
        _undo_refinement(record, candidate)
        return
    candidate.round = round.number
    if not candidate.healthy:
        candidate.status, candidate.reason = "failed", candidate.trials[0].error
        return
    profile = record.profiles[candidate.env]
    for trial in candidate.trials:
        # Left out of the mean, a seed that diverges would help its candidate.
        if trial.error and trial.score is None and profile.random_score is not None:
            means = profile.random_return or 0.0, profile.random_score, profile.random_score
            trial.score = Score([profile.random_score], *means, basis="random", model="")
    if (score := score_of(candidate)) is not None:
        candidate.progress.append([candidate.steps, score])


def begin_refinement(candidate: Candidate, changes: Stored) -> None:
    before = [candidate.status, candidate.reason, [trial.error for trial in candidate.trials]]
    candidate.refinements.append(
        {"from_steps": candidate.steps, "settings": changes, "before": before}
    )
    candidate.status, candidate.reason = "training", None
    for trial in candidate.trials:
        trial.error = None if trial.score and trial.score.model else trial.error


def _undo_refinement(record: SweepRecord, candidate: Candidate) -> None:
    error = gist(candidate.trials[0].error or "")
    record.note(f"A refinement of {title(candidate)} failed, and was undone: {error}")
    candidate.status, candidate.reason, errors = candidate.refinements.pop()["before"]
    for trial, earlier in zip(candidate.trials, errors, strict=True):
        trial.error = earlier


def finish(record: SweepRecord) -> None:
    record.is_finished = True
    for candidate in [each for env in record.profiles for each in _lagging(record, env)]:
        candidate.status, candidate.reason = "undecided", "The time ran out before it caught up."
    for candidate in record.candidates:
        if candidate.status == "training":
            candidate.status, candidate.reason = "finished", None
            if not candidate.scores:
                candidate.status, candidate.reason = "failed", "No episode ended in its time."


def update_folders(record: SweepRecord, folder: SweepFolder) -> None:
    """Bring the trials' folders in line with the record. A kill may have cut this short."""
    for candidate in record.candidates:
        if candidate.parent is not None:
            folder.inherit(candidate, record.candidates[candidate.parent])
        for trial in candidate.trials if candidate.status == "dropped" else ():
            run = folder.trial(candidate, trial.seed)
            if any(run.checkpoints.glob("replay-*")) and newest_description(run):
                free_replay(run)


def reopen(record: SweepRecord) -> None:
    """For a sweep that is given more time."""
    record.is_finished = False
    for candidate in record.candidates:
        if candidate.status in ("finished", "undecided"):
            candidate.status, candidate.reason = "training", None


def retry_failures(record: SweepRecord) -> None:
    """Whatever broke a trial in the open round may have been mended since."""
    if round := record.open_round:
        for trial in (t for c in record.candidates if c.status == "training" for t in c.trials):
            if trial.error and trial.round == round.number:
                trial.error, trial.round = None, round.number - 1


def total_failure(record: SweepRecord) -> str | None:
    """The first trial's error, if no trial of the round is left."""
    training = [candidate for candidate in record.candidates if candidate.status == "training"]
    if not training:
        raise ValueError(f"No agent fits any env. {record.candidates[-1].reason}")
    return None if any(each.healthy for each in training) else training[0].trials[0].error
