"""The lock on a run's folder, and that run's status. It uses no file locks, which mounts may lack.

Each call of `fit` creates the next `logs/owner-N.json`, exclusively, so of two that race for a free
folder one wins. The owner keeps its progress in that file.
"""

import contextlib
import json
import operator
import os
import platform
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.io.files import when_free, write_json
from keras_rl_parallel.io.run_folder import RunFolder

_BEAT_SECONDS = 2.0
_POLL_SECONDS = 0.25
# An owner on another machine can be judged only by its heartbeat.
_SILENT_OWNER_SECONDS = 60.0
_UNWRITTEN_SECONDS = 2.0
_markers_held: set[str] = set()  # By runs of this process.


def read_status(folder: RunFolder) -> dict[str, Any] | None:
    """The last owner's file. Its `state` is running, finished, stopped, failed or dead."""
    return _read(_owner_file(folder, number)) if (number := _last_owner(folder)) else None


def request_stop(folder: RunFolder) -> None:
    _stop_file(_owner_file(folder, _last_owner(folder))).touch()


class RunLock:
    """Holds a folder until `release`. Raises RunError if a live run has it."""

    def __init__(self, folder: RunFolder, marker: str, progress: Callable[[], dict[str, Any]]):
        number = _last_owner(folder)
        self.predecessor = _read(_owner_file(folder, number)) if number else {}
        self.stop_requested = False
        self._file = _owner_file(folder, number + 1)
        self._progress = progress
        self._identity: dict[str, Any] = {
            "host": _host(),
            "pid": os.getpid(),
            "process_start": _process_start(os.getpid()),
            "marker": marker,
        }
        _markers_held.add(marker)
        try:
            if self.predecessor.get("state") == "running":
                raise FileExistsError
            folder.logs.mkdir(exist_ok=True)
            self._identity["logs"] = _place_of(folder.logs)
            with self._file.open("x", encoding="utf-8") as file:
                json.dump(self._status("running"), file)
        except FileExistsError:
            raise RunError(
                f"{folder.path} is in use by another run (process {self.predecessor.get('pid')}). "
                "Wait for it, end it with `krp stop`, or choose another `run_dir`."
            ) from None
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.unlink()  # Empty, it would pass for that of a run which is starting.
            raise RunError(f"Cannot write to {folder.path}: {error.strerror}.") from None
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="krp-status", daemon=True)
        self._thread.start()

    def release(self, state: str, error: str | None) -> None:
        self._released.set()
        self._thread.join()
        try:
            write_json(self._file, {**self._status(state), "error": error})
        except RunError:  # A full disk must not leave the folder taken.
            with contextlib.suppress(OSError):
                self._file.write_text(json.dumps({"state": state}))
        _markers_held.discard(self._identity["marker"])
        with contextlib.suppress(OSError):
            _stop_file(self._file).unlink()

    def _status(self, state: str) -> dict[str, Any]:
        return {"state": state, **self._identity, "time": time.time(), **self._progress()}

    def _beat(self) -> None:
        written_at = time.monotonic()
        while not self._released.wait(_POLL_SECONDS):
            with contextlib.suppress(RunError, OSError):
                self.stop_requested |= _stop_file(self._file).exists()
                if time.monotonic() - written_at >= _BEAT_SECONDS:
                    written_at = time.monotonic()
                    write_json(self._file, self._status("running"))


def _owner_file(folder: RunFolder, number: int) -> Path:
    return folder.logs / f"owner-{number}.json"


def _stop_file(owner_file: Path) -> Path:
    return owner_file.with_suffix(".stop")


def _last_owner(folder: RunFolder) -> int:
    numbers = (path.stem.removeprefix("owner-") for path in folder.logs.glob("owner-*.json"))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


def _read(file: Path) -> dict[str, Any]:
    try:
        status = json.loads(when_free(file, file.read_bytes))
        if status["state"] == "running" and _is_copy(file.parent, status):
            status |= {"state": "dead", "marker": None}  # Its processes are the original's.
        elif status["state"] == "running" and not _is_alive(status):
            status["state"] = "dead"
    except (ValueError, KeyError, TypeError):
        is_being_written = time.time() - file.stat().st_mtime < _UNWRITTEN_SECONDS
        return {"state": "running" if is_being_written else "dead"}
    return status


def _place_of(logs: Path) -> list[Any]:
    return [str(logs.resolve()), logs.stat().st_ino]


def _is_copy(logs: Path, status: dict[str, Any]) -> bool:
    """Path and inode must both differ, as a mount may change either. Another machine's may both."""
    is_comparable = "logs" in status and status["host"] == _host()
    return is_comparable and not any(map(operator.eq, _place_of(logs), status["logs"]))


def _is_alive(status: dict[str, Any]) -> bool:
    if status["host"] != _host():
        return time.time() - status["time"] < _SILENT_OWNER_SECONDS
    if status["pid"] == os.getpid():
        return status["marker"] in _markers_held
    started = _process_start(status["pid"])
    return started is not None and abs(started - status["process_start"]) < 1


def _host() -> str:
    """Containers may share a host name, but then not their process numbers."""
    with contextlib.suppress(OSError):
        return f"{platform.node()} {Path('/proc/self/ns/pid').readlink()}"
    return platform.node()


def _process_start(pid: int) -> float | None:
    """Seconds after boot, which tells a process from a later one with its number."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process.create_time() - psutil.boot_time()
    return None
