"""Keeps a trial's folder the same on two machines, by messages alone.

Files arrive beside the folder, and take their places only once all have come, the markers of
checkpoints last. So whenever the link breaks, the folder holds a whole checkpoint.
"""

import contextlib
import dataclasses
import hashlib
import os
import shutil
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from keras_rl_parallel.io.checkpoints import CheckpointFiles
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.sweeps.messages import Job

_PIECE_BYTES = 2 << 20
_ARRIVING = ".arriving"
_Stamp = tuple[int, int, int]
_POLL_SECONDS = 1.0


class FilePiece(NamedTuple):
    key: str
    name: str
    offset: int
    content: bytes


class Manifest(NamedTuple):
    """All the files that the folder is to have."""

    key: str
    names: tuple[str, ...]


class FolderSync:
    """One of the two copies. Only one of them is written to at a time."""

    def __init__(self, key: str, folder: Path) -> None:
        self.folder = folder
        self._key = key
        self._in_common: dict[str, _Stamp] = {}
        self._arriving = folder / _ARRIVING
        self._lock = threading.Lock()
        self.discard_arrivals()

    def send(self, post: Callable[[FilePiece | Manifest], None]) -> None:
        """Send what has changed. A run may be writing to the folder meanwhile."""
        with self._lock:
            while True:
                try:
                    return self._send_once(post)
                except FileNotFoundError:  # A newer checkpoint has replaced it.
                    continue

    def take(self, message: FilePiece | Manifest) -> None:
        if isinstance(message, Manifest):
            self._commit(message.names)
            return
        file = self._arriving / message.name
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab" if message.offset else "wb") as stream:
            stream.write(message.content)

    def discard_arrivals(self) -> None:
        shutil.rmtree(self._arriving, ignore_errors=True)

    def _send_once(self, post: Callable[[FilePiece | Manifest], None]) -> None:
        # Listed first, so that whatever they name is in the second list.
        markers = [name for name in self._names() if _is_marker(name)]
        names = [*(name for name in self._names() if not _is_marker(name)), *markers]
        for name in names:
            if self._in_common.get(name) == _stamp((self.folder / name).stat()):
                continue
            with (self.folder / name).open("rb") as stream:
                stamp = _stamp(os.fstat(stream.fileno()))
                for offset in range(0, max(1, stamp[0]), _PIECE_BYTES):
                    post(FilePiece(self._key, name, offset, stream.read(_PIECE_BYTES)))
            self._in_common[name] = stamp
        self._in_common = {name: self._in_common[name] for name in names}
        post(Manifest(self._key, tuple(names)))

    def _commit(self, names: tuple[str, ...]) -> None:
        for name in names:
            if (arrived := self._arriving / name).exists():
                with arrived.open("rb+") as stream:
                    os.fsync(stream.fileno())
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                self._in_common[name] = _stamp(arrived.replace(self.folder / name).stat())
        # Only those that both had. Any other was put here meanwhile, by the user.
        for name in sorted(self._in_common.keys() - set(names), key=_is_marker, reverse=True):
            (self.folder / name).unlink(missing_ok=True)
            self._in_common.pop(name, None)
        self.discard_arrivals()

    def _names(self) -> Iterator[str]:
        """Not those that are being written, nor those that say which process has the folder."""
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for name in files:
                if not name.startswith((".", "owner-")):
                    yield Path(parent, name).relative_to(self.folder).as_posix()


def _is_marker(name: str) -> bool:
    return name.endswith(".json")


def _stamp(status: os.stat_result) -> _Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ino


class RemoteFolders:
    """The trials' folders of a worker on a node, which has no way to the sweep's own."""

    def __init__(self, folder: Path, post: Callable[[object], None]) -> None:
        self._folder = folder
        self._post = post
        self._syncs: dict[str, FolderSync] = {}
        shutil.rmtree(folder, ignore_errors=True)  # An earlier worker's.

    def take(self, message: FilePiece | Manifest) -> None:
        if message.key not in self._syncs:
            name = hashlib.sha256(message.key.encode()).hexdigest()[:16]
            self._syncs[message.key] = FolderSync(message.key, self._folder / name)
        self._syncs[message.key].take(message)

    @contextlib.contextmanager
    def hosting(self, job: Job) -> Iterator[Job]:
        """Yield the job with its folder here. That goes home at each checkpoint, and at the end."""
        sync, is_over = self._syncs[job.key], threading.Event()
        checkpoints = CheckpointFiles(RunFolder(sync.folder).checkpoints)

        def follow(sent: int) -> None:
            while not is_over.wait(_POLL_SECONDS):
                if (newest := checkpoints.newest()) != sent:
                    sync.send(self._post)
                    sent = newest

        follower = threading.Thread(target=follow, args=(checkpoints.newest(),), daemon=True)
        follower.start()
        signal.signal(signal.SIGTERM, _exit)
        try:
            yield dataclasses.replace(job, folder=sync.folder)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            is_over.set()
            follower.join()
            sync.send(self._post)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def keep_only(self, keys: Collection[str]) -> None:
        for key in self._syncs.keys() - keys:
            shutil.rmtree(self._syncs.pop(key).folder, ignore_errors=True)


def _exit(*_: object) -> None:
    raise SystemExit
