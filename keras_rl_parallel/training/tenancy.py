"""Finds the folder for one call of `fit`, takes it, and resumes what it holds."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.processes.family import kill_family
from keras_rl_parallel.storage.atomic import set_aside
from keras_rl_parallel.storage.checkpoints import CheckpointFiles
from keras_rl_parallel.storage.ownership import Ownership
from keras_rl_parallel.storage.run_folder import RunFolder
from keras_rl_parallel.training import checkpoint
from keras_rl_parallel.training.interrupts import Interrupts
from keras_rl_parallel.training.options import FitOptions
from keras_rl_parallel.training.state import SavedSoFar, Trainee


@dataclasses.dataclass(frozen=True)
class Tenancy:
    folder: RunFolder
    ownership: Ownership


@contextlib.contextmanager
def tenancy(
    trainee: Trainee,
    options: FitOptions,
    marker: str,
    interrupts: Interrupts,
    progress: Callable[[], dict[str, Any]],
) -> Iterator[Tenancy | None]:
    if options.run_dir is None:
        yield None
        return
    state = trainee.state
    earlier = state.folder, state.saved
    with interrupts:
        folder, is_new = _find(trainee, options.run_dir, resume=options.resume)
    try:
        ownership = Ownership(folder, marker, progress)
    except RunError:
        if is_new:
            folder.give_up()
        raise
    outcome, error_text, first_step = "finished", None, state.history.steps
    try:
        leftovers = str(ownership.predecessor.get("marker"))
        if ownership.predecessor.get("state") == "dead" and len(leftovers) == len(marker):
            kill_family(leftovers)  # The dead run's actors may still hold the envs' ports.
        if is_new:
            state.folder, state.saved = folder, SavedSoFar()
        elif options.resume:
            checkpoint.restore(trainee, folder)
            if not state.history.steps and folder.episodes.exists() and folder.has_results:
                set_aside(folder.episodes, "is of a start that ended before its first checkpoint")
        yield Tenancy(folder, ownership)
        outcome = "stopped" if state.history.stop_reason == "stopped" else "finished"
    except BaseException as error:
        outcome = "failed" if isinstance(error, Exception) else "stopped"
        error_text = f"{type(error).__name__}: {error}" if outcome == "failed" else None
        raise
    finally:
        ownership.release(outcome, error_text)
        if is_new and state.history.steps == first_step:
            folder.give_up()
            state.folder, state.saved = earlier


def _find(trainee: Trainee, run_dir: str, *, resume: bool) -> tuple[RunFolder, bool]:
    """The folder, and whether it was claimed just now."""
    state = trainee.state
    own = state.folder if state.folder and state.folder.holds_run else None
    if run_dir == "auto" and own is None:
        return RunFolder.claim_new(f"{trainee.env.source.name}-{trainee.name}"), True
    folder = own if own and run_dir == "auto" else RunFolder.at(run_dir)
    if resume and folder.holds_run:
        checkpoint.check_fits(trainee, folder)
        if not (own and own.path.resolve() == folder.path.resolve()):
            checkpoint.check_has_one(folder)
        return folder, False
    if own is None or folder.path.resolve() != own.path.resolve():
        return RunFolder.claim(Path(run_dir)), True
    if CheckpointFiles(own.checkpoints).newest() > state.saved.newest_seen:
        raise RunError(
            f"Another run has trained on in {own.path} since this agent did. Pass `resume=True` "
            "to go on from there, or choose another `run_dir`."
        )
    return own, False
