"""The interface behind which a process runs, on this machine or on another."""

import abc
import math
import signal
import threading
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from keras_rl_parallel.processes.launch import Launch

LOG_TAIL_BYTES = 3000


class Shared:
    """Marks a large part of messages that never changes, so that a cluster sends it only once."""


class Ending(NamedTuple):
    code: int | None
    lost_because: str | None = None  # If its node, or the way there, is gone.
    last_output: str = ""

    def describe(self, task: str) -> str:
        if self.code is None:
            return f"was lost: {self.lost_because}"
        if self.code >= 0:
            return f"exited with code {self.code} while running {task}"
        hint = ", perhaps for lack of memory" if self.code == -9 else ""
        return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)}){hint}"


class Listener(NamedTuple):
    """Both are called from other threads, and the end comes after the last message."""

    on_payload: Callable[[bytes], None]
    on_end: Callable[[Ending], None]


class Need(NamedTuple):
    """What a cluster is to set aside for a child."""

    cpus: float = 1.0
    gpus: float = 0.0
    memory: int = 0


class Node(NamedTuple):
    """A machine, and what it offers."""

    name: str
    cpus: float
    gpus: float
    memory: int

    def room_for(self, need: Need) -> int:
        pairs = zip(self[1:], need, strict=True)
        return int(min(offered / wanted + 1e-6 for offered, wanted in pairs if wanted))


def room_among(nodes: Iterable[Node], need: Need, cpus_of_others: float = 0.0) -> int:
    """For how many children in all."""
    taken = math.ceil(cpus_of_others / need.cpus - 1e-6)
    return max(0, sum(node.room_for(need) for node in nodes) - taken)


class Child(abc.ABC):
    """Nothing here waits for the process unless it says so: a stuck one must not hold up a run."""

    node: str | None = None  # None for this machine.

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._has_ended = threading.Event()

    @abc.abstractmethod
    def send(self, message: object) -> None: ...

    @abc.abstractmethod
    def flush(self) -> None:
        """Wait until it has been handed all that was sent, or has ended."""

    @abc.abstractmethod
    def dismiss(self) -> None:
        """Close its input, which asks it to exit."""

    @abc.abstractmethod
    def kill(self, *, show_stack: bool = False) -> None: ...

    @abc.abstractmethod
    def clear(self, seconds: float = 0.0) -> None:
        """Kill it, give what it started so long to end, and kill that too."""

    @abc.abstractmethod
    def cpu_seconds(self) -> float:
        """With its descendants'."""

    @abc.abstractmethod
    def memory(self) -> int:
        """With its descendants'."""

    def wait(self, seconds: float) -> None:
        self._has_ended.wait(max(0.0, seconds))

    def _end(self, code: int | None, output: bytes, lost_because: str | None = None) -> None:
        self._has_ended.set()
        self._listener.on_end(Ending(code, lost_because, output.decode(errors="replace").strip()))


class Site(abc.ABC):
    """Where children run. Each has a numbered place, which its successor takes over."""

    need = Need()  # For the places that are asked for from now on.

    @property
    @abc.abstractmethod
    def nodes(self) -> list[Node]: ...

    @property
    def is_placing(self) -> bool:
        """Whether a place that was asked for is likely to come soon."""
        return False

    @abc.abstractmethod
    def has_room(self, place: int) -> bool:
        """Ask for the place, if that is still to do, and say whether a child can start there."""

    @abc.abstractmethod
    def start(self, place: int, launch: Launch, listener: Listener, log: Path | None) -> Child: ...

    @abc.abstractmethod
    def keep_only(self, places: Collection[int]) -> None:
        """Give the other places back. Their children must have been cleared."""

    @abc.abstractmethod
    def look(self) -> None:
        """Raise or warn of what has gone wrong, in the caller's thread."""

    @abc.abstractmethod
    def close(self) -> None:
        """Clear every child."""
