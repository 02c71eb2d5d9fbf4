"""Checkpoint files: arrays and JSON, never pickle.

`N.json` is written last and names the array files that checkpoint N needs, so a checkpoint exists
only once it is whole. Checkpoints share the files that did not change between them.
"""

import contextlib
import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.storage.atomic import replacing, write_json

FORMAT_VERSION = 2
_MODEL = "model.keras"


class Damaged(Exception):
    """A checkpoint's file is missing, cut short or changed."""


class CheckpointFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def model(self) -> Path:
        """The network's architecture. Its weights are those of the run's start."""
        return self.folder / _MODEL

    def numbers(self) -> list[int]:
        """Newest first."""
        stems = (path.stem for path in self.folder.glob("*.json"))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def newest(self) -> int:
        return max(self.numbers(), default=0)

    def write_arrays(self, name: str, arrays: Mapping[str, Any]) -> str:
        with replacing(self.folder / f"{name}.npz") as temporary:
            np.savez(temporary, **arrays)
        return f"{name}.npz"

    def read_arrays(self, file: str) -> dict[str, Array]:
        try:
            with (self.folder / Path(file).name).open("rb") as stream, np.load(stream) as archive:
                return dict(archive)  # The archive's checksums are verified as it is read.
        except (OSError, EOFError, ValueError, zipfile.BadZipFile, NotImplementedError) as error:
            raise Damaged(f"{file}: {error}") from None

    def commit(self, number: int, state: dict[str, Any], files: Iterable[str]) -> None:
        header = {"format_version": FORMAT_VERSION, "files": list(files)}
        write_json(self._marker(number), {**header, **state})

    def read(self, number: int) -> dict[str, Any]:
        try:
            state = json.loads(self._marker(number).read_text(encoding="utf-8-sig"))
            is_newer = state["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{self._marker(number).name}: {error}") from None
        if is_newer:
            raise RunError(
                f"{self.folder.parent} was written by a newer keras_rl_parallel. Upgrade to use it."
            )
        return state

    def keep_only(self, numbers: Iterable[int]) -> None:
        """Remove the other checkpoints, markers first, and whatever a broken save left."""
        kept = {_MODEL}
        for number in numbers:
            with contextlib.suppress(Damaged):
                kept |= {self._marker(number).name, *self.read(number)["files"]}
        ours = [p for p in self.folder.glob("*") if p.suffix in (".json", ".npz", ".keras")]
        for path in sorted(ours, key=lambda path: path.suffix != ".json"):
            if path.name not in kept:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _marker(self, number: int) -> Path:
        return self.folder / f"{number:06}.json"
