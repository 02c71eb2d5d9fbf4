"""Writes files so that a reader, or a crash, finds the old one or the new one and nothing else."""

import contextlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.errors import RunError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same ending, which replaces `path` if the block succeeds."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}{''.join(path.suffixes[-2:])}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def built_locally(path: Path) -> Iterator[Path]:
    """The same, for HDF5: it locks a file and writes in many pieces, which suits no mount."""
    with replacing(path) as temporary, tempfile.TemporaryDirectory() as folder:
        yield (local := Path(folder, temporary.name))
        shutil.copyfile(local, temporary)


@contextlib.contextmanager
def local_copy(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(shutil.copyfile(path, Path(folder, path.name)))


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty local folder, whose contents replace those of `path`."""
    path = path.resolve()
    new, old = (path.with_name(f".{uuid.uuid4().hex[:8]}") for _ in range(2))
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield (local := Path(folder, "folder"))
            shutil.copytree(local, new, copy_function=shutil.copyfile)
        if path.exists():
            path.rename(old)
        new.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(new, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
