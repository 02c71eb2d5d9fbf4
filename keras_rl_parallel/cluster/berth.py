"""Room on a node for one child at a time, and that child, as the calling process sees them."""

import itertools
import threading
import time
from pathlib import Path
from typing import Any

from keras_rl_parallel.cluster.connection import Connection
from keras_rl_parallel.cluster.messages import Call, Deliver, Instruct, News, Start
from keras_rl_parallel.processes.child import LOG_TAIL_BYTES, Child, Listener, Need
from keras_rl_parallel.processes.launch import Launch
from keras_rl_parallel.processes.log import append_to_log


class Berth:
    def __init__(self, number: int, need: Need, connection: Connection) -> None:
        self.number = number
        self.need = need
        self.connection = connection
        self.asked_at = time.monotonic()
        self.node: str | None = None  # Until Ray has placed it.
        self.lost_because: str | None = None
        self.child: RemoteChild | None = None
        self._lives = itertools.count()
        self._lock = threading.Lock()

    def start(self, launch: Launch, listener: Listener, log: Path | None) -> "RemoteChild":
        with self._lock:
            self.child = child = RemoteChild(self, next(self._lives), listener, log)
            self.instruct(Start(child.life, launch))
            if self.lost_because:
                child.lose(self.lost_because)
        return child

    def instruct(self, step: Start | Deliver | Call) -> None:
        self.connection.send(Instruct(self.number, step))

    def lose(self, reason: str) -> None:
        with self._lock:
            self.lost_because = self.lost_because or reason
            if self.child:
                self.child.lose(reason)


class RemoteChild(Child):
    def __init__(self, berth: Berth, life: int, listener: Listener, log: Path | None) -> None:
        super().__init__(listener)
        self.node = berth.node
        self.life = life
        self.flushed = threading.Semaphore(0)
        self._berth = berth
        self._usage = 0.0, 0
        self._log = log  # Not kept open, as a run may have more actors than file descriptors.
        self._last_output = b""

    def send(self, message: object) -> None:
        self._instruct(self._berth.connection.wrap(message))

    def flush(self) -> None:
        self._call("flush")
        while not (self.flushed.acquire(timeout=0.1) or self._has_ended.is_set()):
            pass

    def dismiss(self) -> None:
        self._call("dismiss")

    def kill(self, *, show_stack: bool = False) -> None:
        self._call("kill", show_stack=show_stack)

    def clear(self, seconds: float = 0.0) -> None:
        """The relay does it before it starts the next child, so there is no need to wait."""
        self._call("clear", seconds=seconds)
        self._has_ended.set()

    def cpu_seconds(self) -> float:
        return self._usage[0]

    def memory(self) -> int:
        return self._usage[1]

    def take(self, news: News) -> None:
        if news.life != self.life or self._has_ended.is_set():
            return
        self._usage = news.usage or self._usage
        self._last_output = (self._last_output + news.output)[-LOG_TAIL_BYTES:]
        if news.output and self._log:
            append_to_log(self._log, news.output)
        for payload in news.payloads:
            self._listener.on_payload(payload)
        if news.exit_code is not None:
            self._end(news.exit_code, self._last_output)

    def lose(self, reason: str) -> None:
        if not self._has_ended.is_set():
            self._end(None, b"", reason)

    def _call(self, name: str, **options: Any) -> None:
        self._instruct(Call(name, options))

    def _instruct(self, step: Deliver | Call) -> None:
        if self._berth.child is self:
            self._berth.instruct(step)
