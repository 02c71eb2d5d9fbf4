"""What happens to the candidates between two rounds, in the record and then on disk."""

import numpy as np

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.sweeps import methods
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import score_of
from keras_rl_parallel.sweeps.records import Candidate, Round, SweepRecord
from keras_rl_parallel.sweeps.space import Stored
from keras_rl_parallel.training.checkpoint import free_replay, newest_description


def close_round(definition: Definition, record: SweepRecord, round: Round) -> None:
    round.is_open = False
    for candidate in record.candidates:
        if candidate.status == "training":
            _note_result(candidate, round)

    def vary(parent: Candidate, rng: np.random.Generator) -> Stored:
        entrant, settings = definition.entrants[parent.agent], parent.settings
        names = [name for name, value in settings.items() if entrant.can_change(name, value)]
        return definition.space.vary(settings, names, rng)

    for env in () if round.is_final else round.steps:
        if definition.options.method == "halving":
            methods.drop_the_worse(record, env, round.number + 1)
        elif definition.options.method == "pbt":
            methods.replace_the_weak(record, env, round.number + 1, vary)


def _note_result(candidate: Candidate, round: Round) -> None:
    candidate.round = round.number
    if (score := score_of(candidate)) is not None and candidate.healthy:
        candidate.progress.append([candidate.steps, score])
    if not candidate.healthy and not round.refinement:
        candidate.status, candidate.reason = "failed", candidate.trials[0].error


def finish(record: SweepRecord) -> None:
    record.is_finished = True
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
        if candidate.status == "finished":
            candidate.status = "training"


def retry_failures(record: SweepRecord) -> None:
    """Whatever broke a trial in the open round may have been mended since."""
    if round := record.open_round:
        for trial in (t for c in record.candidates if c.status == "training" for t in c.trials):
            if trial.error and trial.round == round.number:
                trial.error, trial.round = None, round.number - 1


def refuse_total_failure(record: SweepRecord) -> None:
    """The round stays open, so that the sweep can be resumed."""
    training = [candidate for candidate in record.candidates if candidate.status == "training"]
    if any(candidate.healthy for candidate in training):
        return
    if not training:
        raise ValueError(f"No agent fits any env. {record.candidates[-1].reason}")
    raise RunError(
        "Every trial failed. Mend the cause, and go on with `resume=True` (`--resume`). The first "
        f"failed with:\n\n{training[0].trials[0].error}"
    )
