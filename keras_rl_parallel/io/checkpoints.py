"""Checkpoint files: arrays and JSON, never pickle.

`N.json` is written last and names the array files that checkpoint N needs, so a checkpoint exists
only once it is whole. It holds their checksums and its own. Checkpoints share the files that did
not change between them.
"""

import contextlib
import hashlib
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import newer_format
from keras_rl_parallel.io.files import remove_matching, replacing, write_json

FORMAT_VERSION = 2
_MARKER = re.compile(r"(\d{6})\.json")
_ARRAYS = re.compile(r"(\d{6}|(replay|demonstrations)-\d{6}-\d+)\.npz")
# Format 1 has no checksum, so a damaged marker shows only by lacking one of these.
_FORMAT_1_KEYS = {
    *("algorithm", "spaces", "settings", "state", "horizon", "evaluated_on", "history", "updates"),
    *("limiter", "best", "best_is_outdated", "sampler", "rows", "segments", "script", "files"),
}


class Damaged(Exception):
    """A checkpoint's file is missing, cut short or changed."""


class CheckpointFiles:
    """The files of checkpoints/ whose names are ours. The user may keep others there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def model(self) -> Path:
        """The network's architecture. Its weights are those of when it was written."""
        return self.folder / "model.keras"

    def numbers(self) -> list[int]:
        """Newest first."""
        found = (_MARKER.fullmatch(path.name) for path in self.folder.glob("*.json"))
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def newest(self) -> int:
        return max(self.numbers(), default=0)

    def write_arrays(self, name: str, arrays: Mapping[str, Any]) -> dict[str, str]:
        """Returns the `file` and its `checksum`."""
        with replacing(self.folder / f"{name}.npz") as temporary:
            np.savez(temporary, **arrays)
            checksum = _checksum_of_file(temporary)
        return {"file": f"{name}.npz", "checksum": checksum}

    def read_arrays(self, entry: Mapping[str, Any]) -> dict[str, Array]:
        """`entry` has the `file`, and except in format 1 its `checksum`."""
        path = self.folder / Path(entry["file"]).name
        try:
            if entry.get("checksum") and entry["checksum"] != _checksum_of_file(path):
                raise ValueError("its checksum is wrong")
            with path.open("rb") as stream, np.load(stream) as archive:
                return dict(archive)  # The archive's own checksums are verified as it is read.
        except (
            OSError, EOFError, ValueError, RuntimeError, MemoryError, zipfile.BadZipFile
        ) as error:  # fmt: skip
            raise Damaged(f"{path.name}: {error}") from None

    def commit(self, number: int, description: dict[str, Any]) -> None:
        """`description` has the entries of its `arrays`, replay `segments` and `demonstrations`."""
        entries = [*description["segments"], *description.get("demonstrations", ())]
        files = [entry["file"] for entry in [description["arrays"], *entries]]
        content = description | {"format_version": FORMAT_VERSION, "files": files}
        write_json(self._marker(number), content | {"checksum": _checksum_of_json(content)})

    def read(self, number: int) -> dict[str, Any]:
        try:
            description = json.loads(self._marker(number).read_text(encoding="utf-8-sig"))
            if description["format_version"] > FORMAT_VERSION:
                raise newer_format(self.folder.parent)
            if description["format_version"] == 1 and "checksum" not in description:
                if lacking := _FORMAT_1_KEYS - description.keys():
                    raise ValueError(f"it lacks {min(lacking)}")
                return description | {"arrays": {"file": description["files"][0]}}
            if description.pop("checksum") != _checksum_of_json(description):
                raise ValueError("its checksum is wrong")
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise Damaged(f"{self._marker(number).name}: {error}") from None
        return description

    def keep_only(self, numbers: Iterable[int]) -> None:
        """Remove the other checkpoints, markers first, and whatever a broken save left."""
        kept: set[str] = set()
        for number in numbers:
            with contextlib.suppress(Damaged):
                kept |= {self._marker(number).name, *self.read(number)["files"]}
        for names in (_MARKER, _ARRAYS):
            remove_matching(self.folder, names, kept)

    def _marker(self, number: int) -> Path:
        return self.folder / f"{number:06}.json"


def _checksum_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum_of_json(content: dict[str, Any]) -> str:
    """Of the values, so that other line endings do not count as damage."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
