"""A Ray cluster as a place for children. Ray decides which node each of them gets."""

import itertools
import math
import time
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

from keras_rl_parallel.cluster.berth import Berth
from keras_rl_parallel.cluster.connection import Connection
from keras_rl_parallel.cluster.messages import (
    Census,
    Flushed,
    Lost,
    Placed,
    Relayed,
    Release,
    Reserve,
)
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.text import counted
from keras_rl_parallel.processes.child import Child, Listener, Need, Node, Site, room_among
from keras_rl_parallel.processes.launch import Launch

_SETTLING_SECONDS = 3.0  # Ray's figures lag, as when the job before has only just ended.
_PATIENCE_SECONDS = 60.0
_FAILED_PLACINGS = 5


class Cluster(Site):
    """Making one joins the cluster, and sends it `code` and the listed `files`."""

    def __init__(
        self,
        address: str,
        code: Iterable[object],
        files: Iterable[str],
        log: Path | None,
        noun: str,
    ) -> None:
        self._noun = noun
        self._census = Census([], 0)
        self.cpus_of_others = math.inf
        self._numbers = itertools.count()
        self._places: dict[int, Berth] = {}
        self._berths: dict[int, Berth] = {}
        self._failed_placings: list[str] = []
        self._warned_of: set[object] = set()
        self._unreadable: str | None = None
        self._connection = Connection(address, code, files, self._hear, log)

    @property
    def nodes(self) -> list[Node]:
        return self._census.nodes

    @property
    def is_placing(self) -> bool:
        waited = self._longest_wait()
        return (
            waited is not None
            and waited < _PATIENCE_SECONDS
            and self._placed() < self.room(self.need)
        )

    def room(self, need: Need) -> int:
        return room_among(self.nodes, need, self.cpus_of_others)

    def has_room(self, place: int) -> bool:
        last = self._places.get(place)
        if last and (last.lost_because or (last.need != self.need and not last.node)):
            self._release(place)
        if place not in self._places:
            berth = Berth(next(self._numbers), self.need, self._connection)
            if last and not last.node:
                berth.asked_at = last.asked_at
            self._places[place] = self._berths[berth.number] = berth
            self._connection.send(Reserve(berth.number, self.need))
        return self._places[place].node is not None

    def start(self, place: int, launch: Launch, listener: Listener, log: Path | None) -> Child:
        return self._places[place].start(launch, listener, log)

    def keep_only(self, places: Collection[int]) -> None:
        for place in self._places.keys() - places:
            self._release(place)

    def look(self) -> None:
        try:
            self._connection.check()
        except ConnectionError:
            self._lose_all("the cluster is gone")
            raise
        if self._unreadable:
            raise EnvError(self._unreadable)
        if len(self._failed_placings) >= _FAILED_PLACINGS + len(self._places):
            trouble = f"Ray cannot start a process on a node. {self._failed_placings[-1]}."
            if not self._placed():
                raise ConnectionError(trouble)
            self.warn_once("placing", f"{trouble} The run goes on with fewer, and keeps trying.")
        if (waited := self._longest_wait()) is None or waited < _SETTLING_SECONDS:
            return
        placed, wanted = self._placed(), len(self._places)
        room = placed if waited > _PATIENCE_SECONDS else max(placed, self.room(self.need))
        if room < wanted:
            self.warn_once((room, wanted), self._shortage(room, wanted))

    def close(self) -> None:
        try:
            for berth in self._places.values():
                if berth.child:
                    berth.child.clear()
        finally:
            self._places, self._berths = {}, {}
            self._connection.close()

    def warn_once(self, kind: object, message: str) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            warnings.warn(message, stacklevel=1)

    def _placed(self) -> int:
        return len(self._held())

    def _held(self) -> list[Berth]:
        return [b for b in list(self._places.values()) if b.node and not b.lost_because]

    def _longest_wait(self) -> float | None:
        asked = [berth.asked_at for berth in self._places.values() if not berth.node]
        return time.monotonic() - min(asked) if asked else None

    def _shortage(self, room: int, wanted: int) -> str:
        need, nodes = self.need, self.nodes
        each = f"{need.cpus:g} CPU" + (f" and {need.gpus:g} GPU" if need.gpus else "")
        each += f" and {need.memory / 1e9:.1f} GB" if need.memory else ""
        cpus, memory = sum(n.cpus for n in nodes), sum(n.memory for n in nodes if n.cpus)
        others = f", {self.cpus_of_others:g} of them in use" if self.cpus_of_others else ""
        then = "The others start" if room else "Nothing runs yet. They start"
        return (
            f"The cluster has room for {room} of {counted(wanted, self._noun)}: each needs {each}, "
            f"and it has {counted(len(nodes), 'node')} with {memory / 1e9:.1f} GB and {cpus:g} "
            f"CPUs{others}. {then} as soon as there is room. To add a node, run `ray start "
            "--address=HEAD:6379` on it."
        )

    def _release(self, place: int) -> None:
        berth = self._places.pop(place)
        del self._berths[berth.number]
        self._connection.send(Release(berth.number))

    def _lose_all(self, reason: str) -> None:
        for berth in self._places.values():
            berth.lose(reason)

    def _hear(self, message: object) -> None:
        if isinstance(message, Census):
            # This counts ours that are still starting, so the least ever seen is nearest.
            in_use = sum(node.cpus for node in message.nodes) - message.free_cpus
            others = max(0.0, round(in_use - sum(berth.need.cpus for berth in self._held()), 2))
            self._census, self.cpus_of_others = message, min(self.cpus_of_others, others)
            return
        assert isinstance(message, Relayed | Placed | Lost | Flushed)
        if (berth := self._berths.get(message.berth)) is None:
            return
        if isinstance(message, Placed):
            berth.node, self._failed_placings = message.node, []
        elif isinstance(message, Lost):
            self._failed_placings += [] if berth.node else [message.reason]
            berth.lose(message.reason)
        elif berth.child and isinstance(message, Relayed):
            try:
                berth.child.take(message.news)
            except Exception as error:
                self._unreadable = (
                    f"A message from the node {berth.node} cannot be read here ({error!r}). "
                    "Install the same versions of NumPy and of the env's packages on both."
                )
        elif berth.child:
            berth.child.flushed.release()
