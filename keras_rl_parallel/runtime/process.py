"""The interfaces behind which this package's processes run, on this machine or on another."""

import abc
import contextlib
import dataclasses
import json
import math
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_rl_parallel.common import limits
from keras_rl_parallel.runtime.process_tree import MARKER

# A fresh interpreter: fork hangs once TensorFlow has started, and multiprocessing's spawn would
# run the user's script again.
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from keras_rl_parallel.{} import {} as main; main()"
)
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
LOG_TAIL_BYTES = 3000
_FIRST_WINDOWS_FAULT = 0xC0000000
_SMALL_LOG_BYTES = 100_000
_SHARE_OF_FREE_SPACE = 0.01


@dataclasses.dataclass(frozen=True)
class ProcessSpec:
    """How to start a process that runs the `main` of a module of this package, on any machine."""

    module: str
    marker_variable: str = MARKER  # By which its descendants are found.
    defaults: dict[str, str] = dataclasses.field(default_factory=dict)  # For its environment.
    overrides: dict[str, str] = dataclasses.field(default_factory=dict)
    import_path: tuple[str, ...] = ()  # Searched before its parent's.
    folder: str | None = None


def python_command(module: str, function: str, first_paths: Sequence[str] = ()) -> list[str]:
    """Calls a function of this package, with this process's import path."""
    paths = json.dumps([str(Path(path).absolute()) for path in [*first_paths, *sys.path]])
    return [sys.executable, "-P", "-u", "-c", _BOOTSTRAP.format(module, function), paths]


class Shared:
    """Marks a large part of messages that never changes, so that a cluster sends it only once."""


class Exit(NamedTuple):
    """How a process ended."""

    code: int | None
    lost_because: str | None = None  # If its node, or the way there, is gone.
    last_output: str = ""

    def describe(self, task: str) -> str:
        if self.code is None:
            return f"was lost: {self.lost_because}"
        if self.code >= _FIRST_WINDOWS_FAULT:
            return f"crashed with Windows's code 0x{self.code:X} while running {task}"
        if self.code >= 0:
            return f"exited with code {self.code} while running {task}"
        hint = ", perhaps for lack of memory" if self.code == -9 else ""
        return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)}){hint}"


class Listener(NamedTuple):
    """Gets a process's messages and then its exit, from other threads."""

    on_payload: Callable[[bytes], None]
    on_end: Callable[[Exit], None]


class Resources(NamedTuple):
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

    def room_for(self, resources: Resources) -> int:
        pairs = zip(self[1:], resources, strict=True)
        return int(min(offered / wanted + 1e-6 for offered, wanted in pairs if wanted))


def room_among(nodes: Iterable[Node], resources: Resources, cpus_of_others: float = 0.0) -> int:
    """For how many children in all."""
    taken = math.ceil(cpus_of_others / resources.cpus - 1e-6)
    return max(0, sum(node.room_for(resources) for node in nodes) - taken)


class ProcessHandle(abc.ABC):
    """A running process. No method waits for it unless it says so, as it may be stuck."""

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
        self._listener.on_end(Exit(code, lost_because, output.decode(errors="replace").strip()))


class Launcher(abc.ABC):
    """Starts processes somewhere. Each has a numbered slot, which its successor takes over."""

    resources = Resources()  # For the slots that are asked for from now on.

    @property
    @abc.abstractmethod
    def nodes(self) -> list[Node]: ...

    @property
    def is_placing(self) -> bool:
        """Whether a slot that was asked for is likely to come soon."""
        return False

    @abc.abstractmethod
    def has_room(self, slot: int) -> bool:
        """Ask for the slot, if that is still to do, and say whether a child can start there."""

    @abc.abstractmethod
    def start(
        self, slot: int, spec: ProcessSpec, listener: Listener, log: Path | None
    ) -> ProcessHandle: ...

    @abc.abstractmethod
    def keep_only(self, slots: Collection[int]) -> None:
        """Give the other slots back. Their children must have been cleared."""

    @abc.abstractmethod
    def poll(self) -> None:
        """Raise or warn of what has gone wrong, in the caller's thread."""

    @abc.abstractmethod
    def close(self) -> None:
        """Clear every child."""


def append_to_log(path: Path, output: bytes) -> None:
    """Add to a process's log. A full one becomes NAME.log.1, in place of the one before.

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
