"""A Ray cluster as a launcher of processes. Ray decides which node each of them gets."""

import itertools
import math
import time
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.text import counted
from keras_rl_parallel.runtime.cluster.connection import Connection
from keras_rl_parallel.runtime.cluster.messages import (
    ClusterStatus,
    Flushed,
    Lost,
    Placed,
    Relayed,
    Release,
    Reserve,
)
from keras_rl_parallel.runtime.cluster.placement import Placement
from keras_rl_parallel.runtime.process import (
    Launcher,
    Listener,
    Node,
    ProcessHandle,
    ProcessSpec,
    Resources,
    room_among,
)

_SETTLING_SECONDS = 3.0  # Ray's figures lag, as when the job before has only just ended.
_PATIENCE_SECONDS = 60.0
_FAILED_PLACINGS = 5


class ClusterLauncher(Launcher):
    """Starts processes on nodes. It joins the cluster, and sends `code` and the listed `files`."""

    def __init__(
        self,
        address: str,
        code: Iterable[object],
        files: Iterable[str],
        log: Path | None,
        noun: str,
    ) -> None:
        self._noun = noun
        self._status = ClusterStatus([], 0)
        self.cpus_of_others = math.inf
        self._numbers = itertools.count()
        self._slots: dict[int, Placement] = {}
        self._placements: dict[int, Placement] = {}
        self._failed_placings: list[str] = []
        self._warned_of: set[object] = set()
        self._unreadable: str | None = None
        self._connection = Connection(address, code, files, self._hear, log)

    @property
    def nodes(self) -> list[Node]:
        return self._status.nodes

    @property
    def is_placing(self) -> bool:
        waited = self._longest_wait()
        return (
            waited is not None
            and waited < _PATIENCE_SECONDS
            and self._placed() < self.room(self.resources)
        )

    def room(self, resources: Resources) -> int:
        return room_among(self.nodes, resources, self.cpus_of_others)

    def has_room(self, slot: int) -> bool:
        last = self._slots.get(slot)
        if last and (last.lost_because or (last.resources != self.resources and not last.node)):
            self._release(slot)
        if slot not in self._slots:
            placement = Placement(next(self._numbers), self.resources, self._connection)
            if last and not last.node:
                placement.asked_at = last.asked_at
            self._slots[slot] = self._placements[placement.number] = placement
            self._connection.send(Reserve(placement.number, self.resources))
        return self._slots[slot].node is not None

    def start(
        self, slot: int, spec: ProcessSpec, listener: Listener, log: Path | None
    ) -> ProcessHandle:
        return self._slots[slot].start(spec, listener, log)

    def keep_only(self, slots: Collection[int]) -> None:
        for slot in self._slots.keys() - slots:
            self._release(slot)

    def poll(self) -> None:
        try:
            self._connection.check()
        except ConnectionError:
            self._lose_all("the cluster is gone")
            raise
        if self._unreadable:
            raise EnvError(self._unreadable)
        if len(self._failed_placings) >= _FAILED_PLACINGS + len(self._slots):
            trouble = f"Ray cannot start a process on a node. {self._failed_placings[-1]}."
            if not self._placed():
                raise ConnectionError(trouble)
            self.warn_once("placing", f"{trouble} The run goes on with fewer, and keeps trying.")
        if (waited := self._longest_wait()) is None or waited < _SETTLING_SECONDS:
            return
        placed, wanted = self._placed(), len(self._slots)
        room = placed if waited > _PATIENCE_SECONDS else max(placed, self.room(self.resources))
        if room < wanted:
            self.warn_once((room, wanted), self._shortage(room, wanted))

    def close(self) -> None:
        try:
            for placement in self._slots.values():
                if placement.child:
                    placement.child.clear()
        finally:
            self._slots, self._placements = {}, {}
            self._connection.close()

    def warn_once(self, kind: object, message: str) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            warnings.warn(message, stacklevel=1)

    def _placed(self) -> int:
        return len(self._held())

    def _held(self) -> list[Placement]:
        return [b for b in list(self._slots.values()) if b.node and not b.lost_because]

    def _longest_wait(self) -> float | None:
        asked = [placement.asked_at for placement in self._slots.values() if not placement.node]
        return time.monotonic() - min(asked) if asked else None

    def _shortage(self, room: int, wanted: int) -> str:
        resources, nodes = self.resources, self.nodes
        each = f"{resources.cpus:g} CPU" + (
            f" and {resources.gpus:g} GPU" if resources.gpus else ""
        )
        each += f" and {resources.memory / 1e9:.1f} GB" if resources.memory else ""
        cpus, memory = sum(n.cpus for n in nodes), sum(n.memory for n in nodes if n.cpus)
        others = f", {self.cpus_of_others:g} of them in use" if self.cpus_of_others else ""
        then = "The others start" if room else "Nothing runs yet. They start"
        return (
            f"The cluster has room for {room} of {counted(wanted, self._noun)}: each needs {each}, "
            f"and it has {counted(len(nodes), 'node')} with {memory / 1e9:.1f} GB and {cpus:g} "
            f"CPUs{others}. {then} as soon as there is room. To add a node, run `ray start "
            "--address=HEAD:6379` on it."
        )

    def _release(self, slot: int) -> None:
        placement = self._slots.pop(slot)
        del self._placements[placement.number]
        self._connection.send(Release(placement.number))

    def _lose_all(self, reason: str) -> None:
        for placement in self._slots.values():
            placement.lose(reason)

    def _hear(self, message: object) -> None:
        if isinstance(message, ClusterStatus):
            # This counts ours that are still starting, so the least ever seen is nearest.
            in_use = sum(node.cpus for node in message.nodes) - message.free_cpus
            others = max(
                0.0, round(in_use - sum(placement.resources.cpus for placement in self._held()), 2)
            )
            self._status, self.cpus_of_others = message, min(self.cpus_of_others, others)
            return
        assert isinstance(message, Relayed | Placed | Lost | Flushed)
        if (placement := self._placements.get(message.placement)) is None:
            return
        if isinstance(message, Placed):
            placement.node, self._failed_placings = message.node, []
        elif isinstance(message, Lost):
            self._failed_placings += [] if placement.node else [message.reason]
            placement.lose(message.reason)
        elif placement.child and isinstance(message, Relayed):
            try:
                placement.child.take(message.update)
            except Exception as error:
                self._unreadable = (
                    f"A message from the node {placement.node} cannot be read here ({error!r}). "
                    "Install the same versions of NumPy and of the env's packages on both."
                )
        elif placement.child:
            placement.child.flushed.release()
