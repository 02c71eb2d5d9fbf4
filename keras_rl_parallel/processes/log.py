"""A child's log, which has a limit, and loses output rather than fail."""

import contextlib
import shutil
from pathlib import Path

from keras_rl_parallel.common import limits

_SMALL_LOG_BYTES = 100_000
_SHARE_OF_FREE_SPACE = 0.01


def append_to_log(path: Path, output: bytes) -> None:
    """A full log becomes NAME.log.1, in place of the one before.

    On a disk with little room it is full sooner, as checkpoints need that room more.
    """
    with contextlib.suppress(OSError):
        with path.open("ab") as file:
            file.write(output)
            size = file.tell()
        if size > _SMALL_LOG_BYTES:
            room = _SHARE_OF_FREE_SPACE * shutil.disk_usage(path.parent).free
            if size > min(limits.LARGEST_LOG, room):
                path.replace(path.with_name(f"{path.name}.1"))
