"""Saves all of a run's state, at the cost of what is new, and restores it."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.loop import Learner
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.storage.atomic import set_aside
from keras_rl_parallel.storage.best_files import BestFiles
from keras_rl_parallel.storage.checkpoints import CheckpointFiles, Damaged
from keras_rl_parallel.storage.model_file import note_if_whole
from keras_rl_parallel.storage.ownership import read_status
from keras_rl_parallel.storage.ranking import Candidate, Ranking
from keras_rl_parallel.storage.run_folder import RunFolder
from keras_rl_parallel.training.baseline import Baseline
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.state import SavedSoFar, ScoredOn, Trainee, Variety

# A smaller last segment is rewritten with the new rows, so that a slow run makes few files.
_SMALL_SEGMENT_BYTES = 1 << 20
_LARGEST_SEGMENT_BYTES = 64 << 20
_PLAIN_STATE = ("seed", "horizon_is_open", "evaluation_cap", "step_seconds", "finished_budget")
_PLAIN_HISTORY = ("steps", "restarts", "broken_episodes", "seconds", "stop_reason", "evaluations")


def save(trainee: Trainee, learner: Learner, folder: RunFolder, unbooked_updates: int) -> None:
    """Write a checkpoint while the learner is idle. It changes nothing that the run decides by.

    `unbooked_updates` have run, but the run has not taken in their results yet.
    """
    state, history, saved = trainee.state, trainee.state.history, trainee.state.saved
    arrays = learner.get_state()
    if not all(np.isfinite(array).all() for array in arrays.values()):
        return  # The run is about to find that out. The last good checkpoint must stay.
    files = CheckpointFiles(folder.checkpoints)
    number = files.newest() + 1
    try:
        save_architecture(trainee, files, arrays["weights"], is_new=not saved.number)
        segments = _save_new_rows(trainee, files, number)
        sampler, sampler_arrays = trainee.replay.get_state()
        arrays |= sampler_arrays
        arrays |= {f"episodes_{name}": np.array(c) for name, c in history.history.items()}
        ranked = state.ranking.candidates
        arrays |= {f"best_{place}": c.snapshot.weights for place, c in enumerate(ranked)}
        limiter = dataclasses.replace(
            trainee.limiter, updates=trainee.limiter.updates + unbooked_updates
        )
        description = {
            **identity(trainee, learner),
            "settings": trainee.settings(),
            "state": {name: getattr(state, name) for name in _PLAIN_STATE},
            "horizon": state.stored_horizon,
            "scored_on": state.scored_on and dataclasses.asdict(state.scored_on),
            "uses_masks": state.uses_masks,
            "history": {name: getattr(history, name) for name in _PLAIN_HISTORY},
            "baseline": dataclasses.asdict(state.baseline),
            "variety": dataclasses.asdict(state.variety),
            "verdict": history.verdict,
            "updates": history.updates + unbooked_updates,
            "limiter": dataclasses.asdict(limiter),
            "best": [[c.snapshot.updates, c.step, c.monitor, c.score] for c in ranked],
            "best_env": state.ranking.env,
            "sampler": sampler,
            "rows": [trainee.replay.storage.oldest, trainee.replay.storage.written],
            "segments": segments,
            "script": trainee.host and trainee.host.get_state(),
        }
        files.commit(number, description | {"arrays": files.write_arrays(f"{number:06}", arrays)})
    except RunError:
        files.keep_only(files.numbers())  # Free the space that the broken save took.
        raise
    files.keep_only([number, saved.number])
    storage = trainee.replay.storage
    state.saved = SavedSoFar(number, number, storage.written, storage.open_serials(), segments)


def save_architecture(
    trainee: Trainee, files: CheckpointFiles, weights: Array, *, is_new: bool = False
) -> None:
    """Write the model that `krp.load` builds the networks from, unless it is there and whole."""
    is_ours = holds_architecture(files)
    if files.model.exists() and not is_ours:
        set_aside(files.model, "is not as this run wrote it")
    if is_new or not is_ours:
        trainee.save(Candidate(Snapshot(weights, 0), 0, "last"), files.model, {"step": 0})


def holds_architecture(files: CheckpointFiles) -> bool:
    note = note_if_whole(files.model)
    return "rank" in note or (note.get("format_version"), note.get("steps")) == (1, 0)


def _save_new_rows(trainee: Trainee, files: CheckpointFiles, number: int) -> list[dict[str, Any]]:
    """Old rows never change, except those that awaited their step at the last save."""
    storage, saved = trainee.replay.storage, trainee.state.saved
    row_bytes = Storage.row_bytes(trainee.env.spaces)
    segments = [segment for segment in saved.segments if segment["end"] > storage.oldest]
    if not all((files.folder / segment["file"]).is_file() for segment in segments):
        saved, segments = SavedSoFar(), []  # They were deleted meanwhile.
    start, reopened = saved.written, set(saved.open_serials)
    if segments and (start - segments[-1]["start"]) * row_bytes < _SMALL_SEGMENT_BYTES:
        small = segments.pop()
        start, reopened = small["start"], reopened | set(small["reopened"])
    start = max(start, storage.oldest)
    older = sorted(serial for serial in reopened if storage.oldest <= serial < start)
    stride = max(1, _LARGEST_SEGMENT_BYTES // row_bytes)
    for part, first in enumerate(range(start, max(storage.written, start + 1), stride)):
        end = min(first + stride, storage.written)
        serials = np.concatenate([np.array(older, np.int64), np.arange(first, end)])
        entry = files.write_arrays(f"replay-{number:06}-{part}", storage.export_rows(serials))
        segments.append({**entry, "start": first, "end": end, "reopened": older})
        older = []
    return segments


def free_replay(folder: RunFolder) -> None:
    """Keep all of the newest checkpoint but its replay. The run then warms up again if resumed."""
    files, description = CheckpointFiles(folder.checkpoints), newest_description(folder)
    if description is None:
        return
    number = files.newest()
    if description["segments"]:
        number += 1
        arrays = files.read_arrays(description["arrays"])
        arrays.pop("priorities", None)
        counts = description["limiter"].keys() & {"steps", "updates", "requested"}
        description["limiter"] |= dict.fromkeys(counts, 0)
        description |= {"segments": [], "rows": [0, 0]}
        files.commit(number, description | {"arrays": files.write_arrays(f"{number:06}", arrays)})
    files.keep_only([number])


def identity(trainee: Trainee, learner: Learner) -> dict[str, Any]:
    """What must be the same for a checkpoint to fit."""
    return {
        "algorithm": trainee.name,
        "spaces": dataclasses.asdict(trainee.env.spaces),
        "network": learner.describe_networks(),
        "optimizer": learner.describe_optimizers(),
    }


def newest_description(folder: RunFolder) -> dict[str, Any] | None:
    files = CheckpointFiles(folder.checkpoints)
    for number in files.numbers():
        try:
            return files.read(number)
        except Damaged:
            continue
    return None


def stored_settings(folder: RunFolder, algorithm: str) -> dict[str, Any] | None:
    """Those of the folder's run, if it has one of this algorithm."""
    stored = newest_description(folder) or folder.read_config()
    return stored.get("settings") if stored.get("algorithm") == algorithm else None


def check_fits(trainee: Trainee, folder: RunFolder) -> None:
    """Raise a RunError that names the difference. It only reads."""
    stored = newest_description(folder) or folder.read_config()
    if "spaces" not in stored:
        return

    def refuse(name: str, theirs: object, ours: object) -> NoReturn:
        raise RunError(
            f"Cannot resume {folder.path} with other {name}. The run has: {theirs}. This agent "
            f"has: {ours}. Make the agent as before, or choose another `run_dir`."
        )

    if stored.get("algorithm", trainee.name) != trainee.name:
        refuse("algorithm", stored["algorithm"], trainee.name)
    spaces = Spaces.from_dict(stored["spaces"])
    if not spaces.shares_storage_with(trainee.env.spaces):
        # The stored replay is in the run's dtypes, which a space's short text leaves out.
        text = repr if spaces.fits(trainee.env.spaces) else str
        refuse("spaces", text(spaces), text(trainee.env.spaces))
    ours = identity(trainee, trainee.prepare()[0])
    for name in ("network", "optimizer"):
        if stored.get(name, ours[name]) != ours[name]:
            refuse(name, stored[name], ours[name])


def check_has_one(folder: RunFolder) -> None:
    """Raise a RunError if resuming would have to start a run again that had got somewhere."""
    if CheckpointFiles(folder.checkpoints).numbers() or not folder.has_results:
        return
    status = read_status(folder) or {}
    if status.get("state") not in (None, "finished") and not status.get("checkpoint"):
        return  # It ended before its first one was due.
    raise RunError(
        f"{folder.path} has results but no checkpoint to resume from. Put checkpoints/ back, or "
        "train on from the best model in a new folder, with `krp.load(best_model, env).fit(...)`."
    )


def restore(trainee: Trainee, folder: RunFolder) -> None:
    """Take on the newest whole checkpoint, if there is any, and any best models saved since."""
    files, damage, state = CheckpointFiles(folder.checkpoints), [], trainee.state
    numbers = files.numbers()
    for number in numbers:
        try:
            description = files.read(number)
            arrays = files.read_arrays(description["arrays"])
        except Damaged as error:
            damage.append(str(error))
            continue
        _take_on(trainee, description, arrays)
        is_whole = _take_on_replay(trainee, files, number, description, arrays)
        written, segments = (
            (description["rows"][1], description["segments"]) if is_whole else (0, [])
        )
        state.saved = SavedSoFar(number, numbers[0], written, [], segments)
        if damage:
            warnings.warn(
                f"The newest checkpoint is damaged ({damage[0]}), so the one before it is used, "
                f"from step {state.history.steps:,}.",
                stacklevel=1,
            )
        break
    else:
        if damage:
            raise RunError(
                f"Every checkpoint in {files.folder} is damaged ({'; '.join(damage)}). To train on "
                "from the best model, pass its file to `krp.load`."
            )
        state.saved = SavedSoFar()
    state.folder = folder
    state.history.run_dir = folder.path
    BestFiles(folder).add_to(state.ranking, trainee.read_snapshot)


def _take_on(trainee: Trainee, description: dict[str, Any], arrays: dict[str, Array]) -> None:
    state = trainee.state
    learner, _ = trainee.prepare()
    learner.set_state(arrays, description["updates"])
    for name in _PLAIN_STATE:
        setattr(state, name, description["state"][name])
    state.horizon = description["horizon"]
    state.scored_on, state.has_unscored_weights = _scored_on(description), False
    state.latest = Snapshot(arrays["weights"], description["updates"])
    state.history = History(updates=description["updates"], **description["history"])
    state.variety = Variety.from_stored(description.get("variety"))
    state.baseline = Baseline(**description.get("baseline", {}))
    state.history.baseline, state.history.verdict = state.baseline.mean, description.get("verdict")
    for name, column in state.history.history.items():
        column += arrays[f"episodes_{name}"].tolist()
    state.ranking = _ranking(description, arrays)

    if trainee.host and description["script"]:
        trainee.host.set_state(description["script"])
    trainee.limiter.set_state(description["limiter"])


def _take_on_replay(
    trainee: Trainee,
    files: CheckpointFiles,
    number: int,
    description: dict[str, Any],
    arrays: dict[str, Array],
) -> bool:
    """Say whether it was whole. A damaged segment costs only the rows that no other file has."""
    storage, damage = trainee.replay.storage, list[str]()

    def read(entries: list[dict[str, Any]]) -> Iterator[dict[str, Array]]:
        for entry in entries:
            try:
                yield files.read_arrays(entry)
            except Damaged as error:
                damage.append(str(error))

    segments, (oldest, written) = description["segments"], description["rows"]
    storage.import_rows(oldest, written, read(segments))
    if damage:
        earlier: list[dict[str, Any]] = []
        for other in (each for each in files.numbers() if each < number):
            with contextlib.suppress(Damaged):
                earlier = [
                    s for s in files.read(other)["segments"] if s["end"] <= written
                ] + earlier
        storage.import_rows(oldest, written, read(earlier + segments))
        trainee.limiter.refill_from(storage.steps)
        warnings.warn(
            f"A part of the stored replay is damaged ({damage[0]}). The run goes on with the "
            f"{storage.steps:,} steps of the rest.",
            stacklevel=1,
        )
    trainee.replay.set_state(description["sampler"], arrays)
    trainee.state.uses_masks = description.get("uses_masks", storage.has_masks)
    return not damage


def _scored_on(description: dict[str, Any]) -> ScoredOn | None:
    if named := description.get("evaluated_on"):  # Format 1 has the env's name and the cap.
        return ScoredOn(named[0], "", "", "", "", named[1], description["best_is_outdated"])
    return ScoredOn(**description["scored_on"]) if description.get("scored_on") else None


def _ranking(description: dict[str, Any], arrays: dict[str, Array]) -> Ranking:
    ranking = Ranking()
    ranking.env = description.get("best_env")
    ranking.candidates = [
        Candidate(Snapshot(arrays[f"best_{place}"], updates), step, monitor, score)
        for place, (updates, step, monitor, score) in enumerate(description["best"])
    ]
    return ranking
