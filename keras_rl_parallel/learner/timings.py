"""The times that updates have taken on this machine's devices, remembered between runs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
from pathlib import Path

from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.machine import usable_cores
from keras_rl_parallel.common.version import VERSION
from keras_rl_parallel.learner import devices


class StoredTimings:
    """The seconds for one kind of update, by the name of where it ran. It is only a cache."""

    def __init__(self, update: object) -> None:
        """`update` is all that its time depends on, apart from the machine, as JSON can hold it."""
        import platformdirs  # A cluster's nodes import this module, but need not have that.

        machine = [VERSION, tf.version.VERSION, usable_cores(), devices.gpu_models()]
        digest = hashlib.sha256(json.dumps([update, machine]).encode()).hexdigest()
        folder = platformdirs.user_cache_dir("keras-rl-parallel", appauthor=False)
        self.path = Path(folder, "timings", f"{digest[:32]}.json")

    def read(self) -> dict[str, float]:
        """Empty if there are none, or the file is damaged."""
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads(self.path.read_bytes())
            if all(0 < seconds < math.inf for seconds in stored.values()):
                return stored
        return {}

    def write(self, seconds: dict[str, float]) -> None:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(seconds), encoding="utf-8")
