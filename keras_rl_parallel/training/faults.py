"""Makes each kind of fault known once, and keeps a log of them all."""

import contextlib
import re
import time
import warnings

from keras_rl_parallel.actors.messages import Fault
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.io.files import append_to_journal
from keras_rl_parallel.io.run_folder import RunFolder


class FaultLog:
    def __init__(self, folder: RunFolder | None) -> None:
        self._folder = folder
        self._seen: set[str] = set()

    def add(self, fault: Fault, step: int) -> None:
        if self._folder:
            entry = {
                "time": time.time(),
                "step": step,
                "actor": fault.actor,
                "broken_episodes": fault.broken_episodes,
                "message": fault.message,
            }
            with contextlib.suppress(RunError):
                append_to_journal(self._folder.faults, entry)
        if (kind := _kind(fault.message)) not in self._seen:
            self._seen.add(kind)
            warnings.warn(
                f"{fault.message}\n\nThe actor is restarted. More faults like this one are "
                "counted, but not shown.",
                stacklevel=1,
            )


def _kind(message: str) -> str:
    """What happened and where, without the numbers, ids and output that differ each time."""
    first, *rest = message.splitlines()
    frames = [line for line in rest if line.startswith('  File "')][-3:]
    errors = [line.partition(":")[0] for line in rest if re.match(r"[\w.]+(Error|Exception)", line)]
    return " ".join([re.sub(r"\d+", "", first), *frames, *errors[-1:]])
