"""Files of JSON lines that are only added to, and that a kill may leave cut short."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.errors import RunError


def read_journal(path: Path) -> list[dict[str, Any]]:
    entries = []
    if path.is_file():
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
    return entries


def append_to_journal(path: Path, entry: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(separator + json.dumps(entry).encode() + b"\n")
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror}.") from None
