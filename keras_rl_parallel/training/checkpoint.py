"""Saves all of a run's state, at the cost of what is new, and restores it."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from keras_rl_parallel.algorithms.schedules import EpisodeVariation
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.io.best_models import BestFiles, RankedModel, Ranking
from keras_rl_parallel.io.checkpoints import CheckpointFiles, Damaged
from keras_rl_parallel.io.files import set_aside
from keras_rl_parallel.io.model_file import metadata_if_valid
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.io.run_lock import read_status
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.replay.demonstrations import Demonstrations, Imitation
from keras_rl_parallel.replay.recordings import Recording
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.training.info_numbers import info_names
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.state import SavedSoFar, ScoredOn
from keras_rl_parallel.training.verdict import Baseline

# A smaller last segment is rewritten with the new rows, so that a slow run makes few files.
_SMALL_SEGMENT_BYTES = 1 << 20
_LARGEST_SEGMENT_BYTES = 64 << 20
# Attributes of a `RunState`, by the names that they have in files.
_PLAIN_STATE = {
    name: name for name in ("seed", "evaluation_cap", "step_seconds", "finished_budget")
}
_PLAIN_STATE["horizon_is_open"] = "schedule_is_open"
_PLAIN_HISTORY = ("steps", "restarts", "broken_episodes", "seconds", "stop_reason", "evaluations")


def save(run: Run, folder: RunFolder, uncounted_updates: int) -> None:
    """Write a checkpoint while the learner is idle. It changes nothing that the run decides by.

    `uncounted_updates` have run, but the run has not taken in their results yet.
    """
    assert run.learner and run.buffer and run.schedule
    state, history, saved, storage = run.state, run.history, run.state.saved, run.buffer.storage
    arrays = run.learner.get_state()
    if not all(np.isfinite(array).all() for array in arrays.values()):
        return  # The run is about to find that out. The last good checkpoint must stay.
    files = CheckpointFiles(folder.checkpoints)
    number = files.newest() + 1
    try:
        save_architecture(run, files, arrays["weights"], is_new=not saved.number)
        segments = _save_new_rows(run, storage, files, number)
        sampler, sampler_arrays = run.buffer.get_state()
        arrays |= sampler_arrays
        columns = dict(history.history)
        arrays["episodes_info"] = np.array([*map(columns.pop, infos := info_names(columns))])
        arrays |= {f"episodes_{name}": np.array(column) for name, column in columns.items()}
        ranked = state.ranking.candidates
        arrays |= {f"best_{place}": c.snapshot.weights for place, c in enumerate(ranked)}
        schedule = dataclasses.replace(
            run.schedule, updates=run.schedule.updates + uncounted_updates
        )
        description = {
            **identity(run),
            "settings": run.settings,
            "state": {key: getattr(state, name) for key, name in _PLAIN_STATE.items()},
            "horizon": state.stored_schedule_steps,
            "scored_on": state.scored_on and dataclasses.asdict(state.scored_on),
            "uses_masks": state.uses_masks,
            "history": {name: getattr(history, name) for name in _PLAIN_HISTORY},
            "info_names": infos,
            "env_attributes": run.env.source.edits.get_state(arrays) if run.env else {},
            "baseline": dataclasses.asdict(state.baseline),
            "variety": dataclasses.asdict(state.variation),
            "verdict": history.verdict,
            "updates": history.updates + uncounted_updates,
            "limiter": dataclasses.asdict(schedule),
            "best": [[c.snapshot.updates, c.step, c.monitor, c.score] for c in ranked],
            "best_env": state.ranking.env,
            "sampler": sampler,
            "rows": [storage.oldest, storage.written],
            "segments": segments,
            "demonstrations": _save_recordings(run, files, number),
            "imitation": dataclasses.asdict(run.demonstrations.progress),
            "script": run.actor_program.get_state(arrays),
        }
        files.commit(number, description | {"arrays": files.write_arrays(f"{number:06}", arrays)})
    except RunError:
        files.keep_only(files.numbers())  # Free the space that the broken save took.
        raise
    files.keep_only([number, saved.number])
    state.saved = SavedSoFar(number, number, storage.written, storage.open_serials(), segments)


def save_architecture(
    run: Run, files: CheckpointFiles, weights: Array, *, is_new: bool = False
) -> None:
    """Write the model that `krp.load` builds the networks from, unless it is there and whole."""
    is_ours = holds_architecture(files)
    if files.model.exists() and not is_ours:
        set_aside(files.model, "is not as this run wrote it")
    if is_new or not is_ours:
        run.save_model(RankedModel(Snapshot(weights, 0), 0, "last"), files.model, {"step": 0})


def holds_architecture(files: CheckpointFiles) -> bool:
    metadata = metadata_if_valid(files.model)
    return "rank" in metadata or (metadata.get("format_version"), metadata.get("steps")) == (1, 0)


def _save_new_rows(
    run: Run, storage: Storage, files: CheckpointFiles, number: int
) -> list[dict[str, Any]]:
    """Return all segments. Old rows never change, but for those that awaited their step."""
    saved, row_bytes = run.state.saved, run.algorithm.row_bytes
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


def _save_recordings(run: Run, files: CheckpointFiles, number: int) -> list[dict[str, Any]]:
    """Each is written once for a folder."""
    entries = []
    for part, each in enumerate(run.demonstrations.recordings):
        if not (
            run.state.saved.number and each.file and (files.folder / each.file["file"]).is_file()
        ):
            each.file = files.write_arrays(f"demonstrations-{number:06}-{part}", each.rows)
        entries.append({**each.file, "source": each.source, "is_partial": each.is_partial})
    return entries


def read_recording(files: CheckpointFiles, entry: dict[str, Any]) -> Recording:
    return Recording(entry["source"], files.read_arrays(entry), entry["is_partial"], entry)


def _take_on_demonstrations(run: Run, files: CheckpointFiles, description: dict[str, Any]) -> None:
    run.demonstrations = demonstrations = Demonstrations()
    demonstrations.progress = Imitation(**description.get("imitation", {}))
    for entry in description.get("demonstrations", ()):
        try:
            demonstrations.recordings.append(read_recording(files, entry))
        except Damaged as error:
            warnings.warn(
                f"Stored demonstrations are damaged ({error}), so the run has them only if they "
                "are passed to `fit` again.",
                stacklevel=1,
            )
    if demonstrations:
        run.learn_by_imitation()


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
        counts = description["limiter"].keys() & {"steps", "updates", "requested", "granted"}
        description["limiter"] |= dict.fromkeys(counts, 0)
        description |= {"segments": [], "rows": [0, 0]}
        files.commit(number, description | {"arrays": files.write_arrays(f"{number:06}", arrays)})
    files.keep_only([number])


def identity(run: Run) -> dict[str, Any]:
    """What must be the same for a checkpoint to fit."""
    return {
        "algorithm": run.algorithm.name,
        "spaces": dataclasses.asdict(run.algorithm.spaces),
        **(run.learner or run.prepare_learner()).describe(),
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


def check_fits(run: Run, folder: RunFolder) -> None:
    """Raise a RunError that names the difference. It only reads."""
    stored = newest_description(folder) or folder.read_config()
    if "spaces" not in stored:
        return

    def refuse(name: str, theirs: object, ours: object) -> NoReturn:
        raise RunError(
            f"Cannot resume {folder.path} with other {name}. The run has: {theirs}. This agent "
            f"has: {ours}. Make the agent as before, or choose another `run_dir`."
        )

    if stored.get("algorithm", run.algorithm.name) != run.algorithm.name:
        refuse("algorithm", stored["algorithm"], run.algorithm.name)
    spaces = Spaces.from_dict(stored["spaces"])
    if not spaces.shares_storage_with(run.algorithm.spaces):
        # The stored replay is in the run's dtypes, which a space's short text leaves out.
        text = repr if spaces.fits(run.algorithm.spaces) else str
        refuse("spaces", text(spaces), text(run.algorithm.spaces))
    ours = identity(run)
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


def restore(run: Run, folder: RunFolder) -> None:
    """Take on the newest whole checkpoint, if there is any, and any best models saved since."""
    files, damage, state = CheckpointFiles(folder.checkpoints), [], run.state
    numbers = files.numbers()
    for number in numbers:
        try:
            description = files.read(number)
            arrays = files.read_arrays(description["arrays"])
        except Damaged as error:
            damage.append(str(error))
            continue
        _take_on_demonstrations(run, files, description)
        _take_on(run, description, arrays)
        is_whole = _take_on_replay(run, files, number, description, arrays)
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
    BestFiles(folder).add_to(state.ranking)


def _take_on(run: Run, description: dict[str, Any], arrays: dict[str, Array]) -> None:
    assert run.schedule is not None
    state = run.state
    run.prepare_learner().set_state(arrays, description["updates"])
    for key, name in _PLAIN_STATE.items():
        setattr(state, name, description["state"][key])
    state.schedule_steps = description["horizon"]
    state.scored_on, state.has_unscored_weights = _scored_on(description), False
    state.latest = Snapshot(arrays["weights"], description["updates"])
    state.history = History(updates=description["updates"], **description["history"])
    state.variation = EpisodeVariation.from_stored(description.get("variety"))
    state.baseline = Baseline(**description.get("baseline", {}))
    state.history.baseline, state.history.verdict = state.baseline.mean, description.get("verdict")
    for name, column in state.history.history.items():
        column += arrays[f"episodes_{name}"].tolist()
    for place, name in enumerate(description.get("info_names", ())):
        values = arrays["episodes_info"][place].tolist()
        state.history.history[name] = [math.nan if math.isnan(x) else x for x in values]
    state.ranking = _ranking(description, arrays)
    attributes, env, stored = description.get("env_attributes"), run.env, state.scored_on
    # An env that is made with other arguments is meant to be as those say.
    if attributes and env and stored and env.identity()[:2] == (stored.kind, stored.arguments):
        env.source.edits.set_state(attributes, arrays)
    if description["script"]:
        run.actor_program.set_state(description["script"], arrays)
    run.schedule.set_state(description["limiter"])


def _take_on_replay(
    run: Run,
    files: CheckpointFiles,
    number: int,
    description: dict[str, Any],
    arrays: dict[str, Array],
) -> bool:
    """Restore the replay, and say whether it was whole. Damage costs only the rows it held."""
    assert run.buffer and run.schedule
    storage, damage = run.buffer.storage, list[str]()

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
        run.schedule.refill_from(storage.steps)
        warnings.warn(
            f"A part of the stored replay is damaged ({damage[0]}). The run goes on with the "
            f"{storage.steps:,} steps of the rest.",
            stacklevel=1,
        )
    run.buffer.set_state(description["sampler"], arrays)
    run.state.uses_masks = description.get("uses_masks", storage.has_masks)  # Format 1 lacks it.
    return not damage


def _scored_on(description: dict[str, Any]) -> ScoredOn | None:
    if named := description.get("evaluated_on"):  # Format 1 has the env's name and the cap.
        return ScoredOn(named[0], "", "", "", "", named[1], description["best_is_outdated"])
    return ScoredOn(**description["scored_on"]) if description.get("scored_on") else None


def _ranking(description: dict[str, Any], arrays: dict[str, Array]) -> Ranking:
    ranking = Ranking()
    ranking.env = description.get("best_env")
    ranking.candidates = [
        RankedModel(Snapshot(arrays[f"best_{place}"], updates), step, monitor, score)
        for place, (updates, step, monitor, score) in enumerate(description["best"])
    ]
    return ranking
