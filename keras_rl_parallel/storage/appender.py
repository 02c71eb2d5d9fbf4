"""Adds to a file without ever ending a run: what a full disk refuses is written later."""

import time
import warnings
from pathlib import Path

_LONGEST_SHARE = 0.01


class Appender:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten = bytearray()
        self._has_warned = False
        self._cheap_from = 0.0

    def write(self, data: bytes) -> None:
        self._unwritten += data

    def flush(self, *, if_cheap: bool = False) -> None:
        """With `if_cheap`, only so often that a slow mount takes a small share of the time."""
        started = time.monotonic()
        if not self._unwritten or (if_cheap and started < self._cheap_from):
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
        self._cheap_from = started + (time.monotonic() - started) / _LONGEST_SHARE
