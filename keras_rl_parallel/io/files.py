"""Ways to write a file that neither a crash nor a full disk can spoil."""

import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from keras_rl_parallel.common.errors import RunError

# The name of a file that `replacing` has not finished.
_TEMPORARY = re.compile(r"\.[0-9a-f]{8}(\.\w+)+")
_AMPLE_BYTES = 1 << 30
_LONGEST_SHARE = 0.01
_SECONDS_FOR_A_READER = 3.0 if os.name == "nt" else 0.0
_held_open: set[Path] = set()  # By a program such as a spreadsheet, so not worth waiting for.

Result = TypeVar("Result")


def when_free(path: Path, use: Callable[[], Result]) -> Result:
    """Windows refuses to replace a file that is open, or to open one that is being replaced.

    A reader or a virus scanner soon lets go, so this tries for a moment.
    """
    deadline = time.monotonic() + _SECONDS_FOR_A_READER * (path not in _held_open)
    while True:
        try:
            result = use()
        except PermissionError:
            if time.monotonic() >= deadline:
                _held_open.add(path)
                raise
            time.sleep(0.02)
        else:
            _held_open.discard(path)
            return result


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same ending, which replaces `path` if the block succeeds."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}{''.join(path.suffixes[-2:])}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        when_free(path, lambda: temporary.replace(path))
    except OSError as error:
        hint = " Close any program that has it open." * (os.name == "nt" and path in _held_open)
        raise RunError(f"Could not write {path}: {error.strerror or error}.{hint}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def built_locally(path: Path) -> Iterator[Path]:
    """The same, for HDF5: it locks a file and writes in many pieces, which suits no mount."""
    with replacing(path) as temporary, _scratch_folder(path) as folder:
        yield (local := folder / temporary.name)
        shutil.copyfile(local, temporary)


@contextlib.contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    with _scratch_folder(path) as folder:
        yield Path(shutil.copyfile(path, folder / path.name))


@contextlib.contextmanager
def _scratch_folder(near: Path) -> Iterator[Path]:
    """A folder in the system's temporary one, or beside `near` while that is nearly full."""
    usual, beside = tempfile.gettempdir(), near.absolute().parent
    room = shutil.disk_usage(usual).free
    is_full = room < min(_AMPLE_BYTES, shutil.disk_usage(beside).free)
    parent = beside if is_full and os.access(beside, os.W_OK) else usual
    with tempfile.TemporaryDirectory(prefix=".", dir=parent, ignore_cleanup_errors=True) as folder:
        if parent == usual:
            yield Path(folder)
            return
        tempfile.tempdir = folder  # Keras makes temporary files too.
        try:
            yield Path(folder)
        finally:
            tempfile.tempdir = usual


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty local folder, whose contents replace those of `path`."""
    path = path.resolve()
    new, old = (path.with_name(f".{uuid.uuid4().hex[:8]}") for _ in range(2))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _scratch_folder(path) as folder:
            yield (local := folder / "folder")
            shutil.copytree(local, new, copy_function=shutil.copyfile)
        if path.exists():
            when_free(path, lambda: path.rename(old))
        when_free(path, lambda: new.rename(path))
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(new, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def set_aside(path: Path, reason: str) -> None:
    """Rename a file that is in the way of one of the run's, as from best.keras to best-1.keras."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    free = next(name for name in names if not name.exists())
    try:
        when_free(path, lambda: path.rename(free))
    except OSError as error:
        raise RunError(f"Could not move {path} out of the way: {error.strerror}.") from None
    warnings.warn(f"{path} {reason}, so it is kept as {free.name}.", stacklevel=1)


def remove(path: Path) -> None:
    try:
        when_free(path, lambda: path.unlink(missing_ok=True))
    except OSError as error:
        raise RunError(f"Could not remove {path}: {error.strerror}.") from None


def remove_matching(folder: Path, names: re.Pattern[str], kept: Collection[str] = ()) -> None:
    """Remove the files with such names, and unfinished ones. Any others are the user's."""
    for path in folder.glob("*"):
        if path.name not in kept and (
            names.fullmatch(path.name) or _TEMPORARY.fullmatch(path.name)
        ):
            with contextlib.suppress(OSError):
                path.unlink()


class Appender:
    """Adds to a file without ever ending a run: what a full disk refuses is written later."""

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


def read_journal(path: Path) -> list[dict[str, Any]]:
    """A journal is a file of JSON lines that is only added to. A kill may cut its last short."""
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
