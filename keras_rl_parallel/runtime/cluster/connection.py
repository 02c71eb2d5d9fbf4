"""The calling process's end of the gateway."""

import io
import itertools
import pickle
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.runtime import channel
from keras_rl_parallel.runtime.cluster.address import reachable
from keras_rl_parallel.runtime.cluster.code_bundle import pack
from keras_rl_parallel.runtime.cluster.messages import (
    ClusterStatus,
    Connect,
    Deliver,
    Drop,
    Put,
    Refused,
)
from keras_rl_parallel.runtime.local import LocalProcess
from keras_rl_parallel.runtime.process import THREAD_VARIABLES, Exit, Listener, ProcessSpec, Shared

_JOIN_SECONDS = 25.0
# Ray's client server starts a process for each client, which now and then dies without a word.
_CLIENT_SERVER_ATTEMPTS = 4
_UPLOAD_BYTES_PER_SECOND = 1e6
_SILENT_SECONDS = 60.0
_LONGEST_TICK = 1.0  # More than this between two looks passed while this process was held up.
_GATEWAY = ProcessSpec(
    "runtime.cluster.gateway",
    marker_variable="KRP_GATEWAY",
    overrides={"RAY_USAGE_STATS_ENABLED": "0", **dict.fromkeys(THREAD_VARIABLES, "1")},
)


class Connection:
    """Starts the gateway, which joins the cluster. Another thread passes `hear` each message."""

    def __init__(
        self,
        address: str,
        code: Iterable[object],
        files: Iterable[str],
        hear: Callable[[object], None],
        log: Path | None,
    ) -> None:
        self.address = reachable(address)
        self._hear = hear
        self._trouble: str | None = None
        self._has_answered = threading.Event()
        self._silence, self._looked_at = 0.0, time.monotonic()
        self._keys: dict[int, int] = {}  # From the identity of a live shared part.
        self._new_keys = itertools.count()
        self._lock = threading.Lock()
        with tempfile.TemporaryDirectory() as folder:
            layout = pack(code, files, archive := Path(folder, "code.zip"))
            request = Connect(self.address, str(archive), layout)
            seconds = _JOIN_SECONDS + archive.stat().st_size / _UPLOAD_BYTES_PER_SECOND
            attempts = _CLIENT_SERVER_ATTEMPTS if self.address.startswith("ray://") else 1
            if not any(self._join(request, seconds, log) for _ in range(attempts)):
                raise self._join_error(
                    f"It did not let this machine in within {_JOIN_SECONDS:.0f} s. Check that "
                    "`ray status` works here, and that the port is the head's, usually 6379."
                )

    def send(self, message: object) -> None:
        self._gateway.send(message)

    def wrap(self, message: object) -> Deliver:
        """Pickle a message without its shared parts, which go to the object store."""
        keys: dict[int, None] = {}

        def key_of(value: object) -> int | None:
            if not isinstance(value, Shared):
                return None
            keys[key := self._share(value)] = None
            return key

        _Pickler(file := io.BytesIO(), key_of).dump(message)
        return Deliver(file.getvalue(), tuple(keys))

    def check(self) -> None:
        """Raises ConnectionError once the cluster is gone."""
        now = time.monotonic()
        self._silence += min(now - self._looked_at, _LONGEST_TICK)
        self._looked_at = now
        if self._silence > _SILENT_SECONDS:
            self._trouble = f"Its head has not answered for {_SILENT_SECONDS:.0f} s."
        if self._trouble:
            raise ConnectionError(
                f"The Ray cluster at {self.address} is gone. Start it again, and go on with "
                f"`resume=True` (`--resume`). {self._trouble}"
            )

    def close(self) -> None:
        try:
            self._gateway.dismiss()
            self._gateway.wait(0 if self._trouble else CLOSE_SECONDS + 3)
        finally:
            self._gateway.clear()

    def _join(self, request: Connect, seconds: float, log: Path | None) -> bool:
        """Start a gateway. Returns whether the cluster answered in time."""
        self._trouble, has_joined = None, False
        self._has_answered.clear()
        listener = Listener(self._take, self._note_end)
        self._gateway = LocalProcess(_GATEWAY, listener, log, uuid.uuid4().hex)
        try:
            self.send(request)
            has_answered = self._has_answered.wait(seconds)
            if self._trouble:
                raise self._join_error(self._trouble)
            has_joined = has_answered
        finally:
            if not has_joined:
                self._gateway.clear()
        return has_joined

    def _join_error(self, reason: str) -> ConnectionError:
        return ConnectionError(f"Cannot join the Ray cluster at {self.address}. {reason}")

    def _share(self, part: Shared) -> int:
        with self._lock:
            if (key := self._keys.get(id(part))) is None:
                self._keys[id(part)] = key = next(self._new_keys)
                self.send(Put(key, channel.encode(part)))
                weakref.finalize(part, self._forget, id(part)).atexit = False
        return key

    def _forget(self, identity: int) -> None:
        self.send(Drop(self._keys.pop(identity)))

    def _take(self, payload: bytes) -> None:
        message = pickle.loads(payload)
        if isinstance(message, Refused):
            self._trouble = message.reason
            return
        self._hear(message)
        if isinstance(message, ClusterStatus):
            self._silence = 0.0
            self._has_answered.set()

    def _note_end(self, ending: Exit) -> None:
        lines = "\n".join(ending.last_output.splitlines()[-6:])
        how = f"Ray's process here {ending.describe('the job')}. Its last output:\n\n{lines}"
        self._trouble = self._trouble or how
        self._has_answered.set()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, key_of: Callable[[object], int | None]) -> None:
        self._key_of = key_of
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: Any) -> int | None:
        return self._key_of(value)
