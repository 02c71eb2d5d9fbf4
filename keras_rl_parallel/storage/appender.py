"""Adds to a file without ever ending a run: what a full disk refuses is written later."""

import warnings
from pathlib import Path


class Appender:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten = bytearray()
        self._has_warned = False

    def write(self, data: bytes) -> None:
        self._unwritten += data

    def flush(self) -> None:
        if not self._unwritten:
            return
        try:
            with self._path.open("ab", buffering=0) as file:
                while self._unwritten:
                    del self._unwritten[: file.write(self._unwritten)]
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"Could not write {self._path}: {error.strerror}. Training goes on, and the "
                    "file catches up once it can.",
                    stacklevel=1,
                )
