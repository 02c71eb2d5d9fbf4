"""The folders of a worker on a cluster's node, which has no way to the sweep's own."""

import contextlib
import dataclasses
import hashlib
import shutil
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from keras_rl_parallel.storage.checkpoints import CheckpointFiles
from keras_rl_parallel.storage.run_folder import RunFolder
from keras_rl_parallel.sweeps.messages import Job
from keras_rl_parallel.sweeps.mirror import Mirror, Piece, Whole

_LOOK_SECONDS = 1.0


class Outpost:
    def __init__(self, folder: Path, post: Callable[[object], None]) -> None:
        self._folder = folder
        self._post = post
        self._mirrors: dict[str, Mirror] = {}
        shutil.rmtree(folder, ignore_errors=True)  # An earlier worker's.

    def take(self, message: Piece | Whole) -> None:
        if message.key not in self._mirrors:
            name = hashlib.sha256(message.key.encode()).hexdigest()[:16]
            self._mirrors[message.key] = Mirror(message.key, self._folder / name)
        self._mirrors[message.key].take(message)

    @contextlib.contextmanager
    def hosting(self, job: Job) -> Iterator[Job]:
        """Yield the job with its folder here. That goes home at each checkpoint, and at the end."""
        mirror, is_over = self._mirrors[job.key], threading.Event()
        checkpoints = CheckpointFiles(RunFolder(mirror.folder).checkpoints)

        def follow(sent: int) -> None:
            while not is_over.wait(_LOOK_SECONDS):
                if (newest := checkpoints.newest()) != sent:
                    mirror.send(self._post)
                    sent = newest

        follower = threading.Thread(target=follow, args=(checkpoints.newest(),), daemon=True)
        follower.start()
        signal.signal(signal.SIGTERM, _leave)
        try:
            yield dataclasses.replace(job, folder=mirror.folder)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            is_over.set()
            follower.join()
            mirror.send(self._post)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def keep_only(self, keys: Collection[str]) -> None:
        for key in self._mirrors.keys() - keys:
            shutil.rmtree(self._mirrors.pop(key).folder, ignore_errors=True)


def _leave(*_: object) -> None:
    raise SystemExit
