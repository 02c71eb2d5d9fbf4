"""What happens to the candidates between two rounds, in the record and then on disk."""

import numpy as np

from keras_rl_parallel.common.text import gist
from keras_rl_parallel.sweeps import methods
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import score_of, title
from keras_rl_parallel.sweeps.records import Candidate, Round, Score, SweepRecord, Trial
from keras_rl_parallel.sweeps.space import Stored
from keras_rl_parallel.training.checkpoint import free_replay, newest_description

_EQUAL_SHARE = 0.97  # Of a rival's steps. Less of a gap is not worth another job.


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
            _note_result(record, candidate, round)

    def vary(parent: Candidate, rng: np.random.Generator) -> Stored:
        entrant, settings = definition.entrants[parent.agent], parent.settings
        names = [name for name, value in settings.items() if entrant.can_change(name, value)]
        return definition.space.vary(settings, names, rng)

    for env in () if round.is_final else round.steps:
        if _lagging(record, env):
            continue  # The next round, if there is time for one, brings all to the same steps.
        if definition.options.method == "halving":
            methods.drop_the_worse(record, env, round.number + 1)
        elif definition.options.method == "pbt":
            methods.replace_the_weak(record, env, round.number + 1, vary)


def _note_result(record: SweepRecord, candidate: Candidate, round: Round) -> None:
    if round.refinement and not candidate.healthy:
        _undo_refinement(record, candidate)
        return
    candidate.round = round.number
    if not candidate.healthy:
        candidate.status, candidate.reason = "failed", candidate.trials[0].error
        return
    arena = record.arenas[candidate.env]
    for trial in candidate.trials:
        # Left out of the mean, a seed that diverges would help its candidate.
        if trial.error and trial.score is None and arena.random_score is not None:
            means = arena.random_return or 0.0, arena.random_score, arena.random_score
            trial.score = Score([arena.random_score], *means, basis="random", model="")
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
    for candidate in [each for env in record.arenas for each in _lagging(record, env)]:
        candidate.status, candidate.reason = "undecided", "The time ran out before it caught up."
    for candidate in record.candidates:
        if candidate.status == "training":
            candidate.status, candidate.reason = "finished", None
            if not candidate.scores:
                candidate.status, candidate.reason = "failed", "No episode ended in its time."


def tidy(record: SweepRecord, folder: SweepFolder) -> None:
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
