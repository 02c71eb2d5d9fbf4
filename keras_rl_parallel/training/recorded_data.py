"""Reads demonstrations that are recorded already: arrays, a Minari dataset or a run's replay."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError, require
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.checked import FLOAT32_MAX
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.io.checkpoints import CheckpointFiles, Damaged
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.replay.chunk import CUT, TERMINATED, Chunk
from keras_rl_parallel.replay.recordings import Recording, episodes_in
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.training.checkpoint import newest_description, read_recording

# Each field, with the other names that it goes by. Any of them may lack its last "s".
_FIELDS = {
    "observations": ("obs", "states"),
    "actions": ("acts",),
    "rewards": ("rews",),
    "next_observations": ("next_obs", "next_states"),
    "terminations": ("terminated", "terminals"),
    "truncations": ("truncated", "timeouts"),
    "dones": (),
    "action_masks": (),
}
_NAMES = {name.rstrip("s"): field for field, others in _FIELDS.items() for name in (field, *others)}
_MINARI_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
_IMITATED_SHARE = 0.25  # Of an earlier run's episodes. The others are only learned from.


def read_recordings(given: Any, env: InspectedEnv) -> list[Recording]:
    """A ValueError names the field, the row and what was expected."""
    if isinstance(given, str | os.PathLike):
        if (path := as_path(given)).is_dir() and not (path / "data/metadata.json").is_file():
            return _from_run(RunFolder.at(path), env.spaces)
        given = _opened(given, path)
    if hasattr(given, "iterate_episodes"):
        given = [{n: getattr(each, n) for n in _MINARI_FIELDS} for each in given.iterate_episodes()]
    if isinstance(given, Mapping):
        chunks = [_Table(given, env, "`demonstrations`").chunk()]
    elif isinstance(given, list | tuple) and all(isinstance(each, Mapping) for each in given):
        places = (f"`demonstrations`, episode {number}" for number in range(len(given)))
        chunks = [_Table(it, env, place).chunk() for it, place in zip(given, places, strict=True)]
    else:
        raise TypeError(
            "Expected `demonstrations` to be a function from an observation to an action, a dict "
            f"or .npz file of arrays, a Minari dataset, or a run folder. Received: {given!r:.200}"
        )
    if not (steps := [chunk for chunk in chunks if chunk]):
        raise ValueError("`demonstrations` has no step whose next observation is known.")
    rows = sum(len(chunk) + len(chunk.lengths) for chunk in steps)
    storage = Storage(env.spaces, rows, n_step=1, gamma=1)
    for chunk in steps:
        storage.add(chunk)
    return [Recording.of(storage)]


def _opened(given: Any, path: Path) -> Any:
    is_id = not path.exists() and re.fullmatch(r"[\w./-]+-v\d+", str(given))
    if is_id or path.is_dir():
        minari = require("minari", "A Minari dataset", "'minari[hdf5]'")
        try:
            return minari.load_dataset(given) if is_id else minari.MinariDataset(path / "data")
        except FileNotFoundError:
            raise ValueError(
                f"{given} is neither a file nor a Minari dataset on this machine. If it is a "
                f"dataset, get it with: minari download {given}"
            ) from None
    try:
        with path.open("rb") as file:
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"Cannot read `demonstrations` from {path} ({error}). Write it with `np.savez`, from "
            "arrays of numbers. A Dict observation's parts are named like `observations/speed`."
        ) from None


def _from_run(folder: RunFolder, spaces: Spaces) -> list[Recording]:
    stored = newest_description(folder)
    if stored is None or not (size := stored["rows"][1] - stored["rows"][0]):
        raise RunError(
            f"{folder.path} has no checkpoint with a replay to take demonstrations from."
        )
    if not (theirs := Spaces.from_dict(stored["spaces"])).shares_storage_with(spaces):
        raise ValueError(
            f"Expected the run in {folder.path} to have {spaces!r}. It has {theirs!r}."
        )
    files, storage = CheckpointFiles(folder.checkpoints), Storage(spaces, size, n_step=1, gamma=1)
    try:
        oldest, written = stored["rows"]
        storage.import_rows(oldest, written, map(files.read_arrays, stored["segments"]))
        earlier = [read_recording(files, entry) for entry in stored.get("demonstrations", ())]
    except Damaged as error:
        raise RunError(f"The replay in {folder.path} is damaged ({error}).") from None
    recording = Recording.of(storage)
    episodes = episodes_in(recording.rows)
    firsts = np.flatnonzero(episodes.is_whole(recording.rows))
    ranked = firsts[np.argsort(episodes.returns[firsts], kind="stable")]
    best = ranked[int((1 - _IMITATED_SHARE) * len(ranked)) :]
    recording.rows["imitated"] &= np.isin(episodes.last_rows, episodes.last_rows[best])
    return [*(Recording(each.source, each.rows) for each in earlier), recording]


class _Table:
    """Columns with a row for each step."""

    def __init__(self, given: Mapping[Any, Any], env: InspectedEnv, place: str) -> None:
        self._spaces, self._limit, self._place = env.spaces, env.limit, place
        self._columns: dict[str, Any] = {}
        for key, column in given.items():
            name, *inner = str(key).split("/")
            if field := _NAMES.get(name.lower().rstrip("s")):
                *outer, last = field, *inner
                owner = self._columns
                for part in outer:
                    owner = owner.setdefault(part, {})
                if owner.setdefault(last, column) is not column:
                    raise ValueError(f"{place} has `{field}` twice, the second time as `{key}`.")
        for field in ("observations", "actions", "rewards"):
            if field not in self._columns:
                raise ValueError(f"{place} has no `{field}`. It has: {', '.join(map(str, given))}.")
        self._steps = len(self._rows("actions"))

    def chunk(self) -> Chunk | None:
        if not self._steps:
            return None
        seen, actions = self._observations("observations"), self._actions()
        rewards = self._numbers("rewards", "a finite number", lambda x: np.abs(x) <= FLOAT32_MAX)
        terminated, truncated, done = map(self._flags, ("terminations", "truncations", "dones"))
        is_last = terminated | truncated | done
        is_last[-1] = True
        following = None
        if "next_observations" in self._columns:
            following = self._observations("next_observations")
            self._check_count("next_observations", len(following))
            self._check_count("observations", len(seen))
            differs = following[:-1] != seen[1:]
            is_last[:-1] |= differs.any(axis=tuple(range(1, differs.ndim)))
        lasts = np.flatnonzero(is_last)
        lengths = np.diff(lasts, prepend=-1)
        if "terminations" not in self._columns:
            terminated[lasts] = (done & ~truncated)[lasts] & (lengths != self._limit)
        endings, masked = np.where(terminated[lasts], TERMINATED, CUT), self._masked(len(seen))
        places, final_places, kept = np.arange(self._steps), lasts, np.ones(self._steps, bool)
        if len(seen) == self._steps + len(lasts):  # Each episode has its final observation.
            places += np.cumsum(is_last) - is_last
            final_places = places[lasts] + 1
        elif len(seen) != self._steps:
            self._check_count("observations", len(seen), ", or one more for each episode")
        elif following is None:  # Nothing shows where a cut episode's last step led.
            kept[lasts[endings == CUT]] = False
            lengths = lengths - (endings == CUT)
        finals = seen[final_places] if following is None else following[lasts]
        has_steps, streams = lengths > 0, np.zeros(np.count_nonzero(lengths), np.int64)
        return Chunk(
            *(seen[places[kept]], actions[kept], rewards[kept].astype(np.float32)),
            *(lengths[has_steps], endings[has_steps], finals[has_steps], streams, streams > 0),
            masked=None if masked is None else masked[places[kept]],
            final_masked=None
            if masked is None or following is not None
            else masked[final_places][has_steps],
        )

    def _rows(self, field: str) -> list[Any]:
        try:
            return list(self._columns[field])
        except TypeError:
            received = self._columns[field]
            raise ValueError(
                f"{self._place}: expected `{field}` to have a row for each step. "
                f"Received: {received!r:.100}"
            ) from None

    def _check_count(self, field: str, rows: int, otherwise: str = "") -> None:
        if rows != self._steps:
            raise ValueError(
                f"{self._place}: expected `{field}` to have {self._steps:,} rows like `actions`"
                f"{otherwise}. It has {rows:,}."
            )

    def _converted(self, field: str, rows: list[Any], convert: Any) -> Iterator[Any]:
        for number, row in enumerate(rows):
            try:
                yield convert(row)
            except ValueError as error:
                raise ValueError(f"{self._place}: row {number} of `{field}` {error}.") from None

    def _observations(self, field: str) -> Array:
        spec, column = self._spaces.observation, self._columns[field]
        rows = spec.unbatch(column) or (
            [column] if isinstance(column, Mapping) else self._rows(field)
        )
        return np.array([*self._converted(field, rows, spec.convert)], spec.dtype)

    def _actions(self) -> Array:
        spec = self._spaces.action

        def convert(row: Any) -> Any:
            try:
                return spec.from_env(np.asarray(row, np.float64).reshape(1, -1))[0]
            except (ValueError, TypeError):
                shown = np.asarray(row, object).tolist()
                raise ValueError(
                    f"is {shown!r:.200}, but an action of {spec} was expected"
                ) from None

        rows = self._rows("actions")
        return np.array([*self._converted("actions", rows, convert)], spec.stored_dtype)

    def _numbers(self, field: str, expected: str, holds: Any) -> Array:
        def convert(row: Any) -> float:
            value = np.asarray(row, object)
            if (
                value.size != 1
                or not hasattr(value.item(), "__float__")
                or not holds(float(value.item()))
            ):
                raise ValueError(f"is {value.tolist()!r:.100}, but {expected} was expected")
            return float(value.item())

        self._check_count(field, len(rows := self._rows(field)))
        return np.array([*self._converted(field, rows, convert)])

    def _flags(self, field: str) -> Array:
        if field not in self._columns:
            return np.zeros(self._steps, bool)
        return self._numbers(field, "True or False", lambda x: x in (0, 1)) > 0

    def _masked(self, observations: int) -> Array | None:
        spec = self._spaces.action
        if "action_masks" not in self._columns or not isinstance(spec, DiscreteActions):
            return None
        if len(rows := self._rows("action_masks")) != observations:
            raise ValueError(
                f"{self._place}: expected `action_masks` to have {observations:,} rows like "
                f"`observations`. It has {len(rows):,}."
            )
        return np.array([*self._converted("action_masks", rows, spec.masked_by)])
