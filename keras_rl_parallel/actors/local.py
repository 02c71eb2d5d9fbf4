"""The actor of `actors=0`: the same worker, run by the calling thread when it is otherwise idle."""

import collections
from collections.abc import Generator, Iterator

from keras_rl_parallel.actors.messages import (
    Command,
    EnvChanges,
    Failure,
    Halt,
    Order,
    Report,
    Setup,
    Staffing,
)
from keras_rl_parallel.actors.script import new_worker
from keras_rl_parallel.common.errors import EnvError


class LocalActor:
    def __init__(self, setup: Setup) -> None:
        self._worker = new_worker(setup, "this process")
        self._commands: collections.deque[Staffing | Order | EnvChanges] = collections.deque()
        self._reports: Iterator[Report] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._reports or self._commands or self._worker.has_idle_work)

    def send(self, command: Command) -> None:
        if isinstance(command, Halt):
            self._worker.halted = True
        else:
            self._commands.append(command)

    def work(self) -> Report | Failure | None:
        """Work for a moment, which may or may not end in a report."""
        if self._reports is None:
            self._reports = (
                self._worker.handle(self._commands.popleft())
                if self._commands
                else self._worker.use_idle_time()
            )
        try:
            report = next(self._reports, None)
        except EnvError as error:
            return Failure(str(error))
        if report is None:
            self._reports = None
        return report

    def close(self) -> None:
        if isinstance(self._reports, Generator):
            self._reports.close()
        self._worker.close()
