"""Takes the gateway's place, and answers for many actors with their messages at their pace."""

import functools
import heapq
import io
import itertools
import pickle
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.common import rows
from keras_rl_parallel.actors.messages import Episode, Heartbeat, Request, Result
from keras_rl_parallel.replay.chunk import OPEN, TERMINATED, Chunk
from keras_rl_parallel.runtime import channel
from keras_rl_parallel.runtime.cluster import messages
from keras_rl_parallel.runtime.process import Node

EPISODE_STEPS = 500


class WithoutWeights(pickle.Unpickler):
    def persistent_load(self, key: Any) -> None:
        return None


class Senders:
    def __init__(self, given: rows.Row, send: Callable[[object], None]) -> None:
        self._given, self._send = given, send
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._busy_until = [0.0] * given["actors"]
        self._episode_steps = [0] * given["actors"]
        self._observations = functools.cache(self._new_observations)
        self._status()

    def handle(self, message: Any) -> None:
        if isinstance(message, messages.Reserve):
            self._send(messages.Placed(message.placement, "simulated"))
        elif isinstance(step := getattr(message, "step", None), messages.Start):
            self._heartbeat(message.placement)
        elif isinstance(step, messages.Call):
            self._send(
                messages.Relayed(message.placement, messages.ProcessUpdate(0, [], b"", None, 0))
            )
        elif step and isinstance(
            request := WithoutWeights(io.BytesIO(step.payload)).load(), Request
        ):
            actor, seconds = message.placement, request.steps * self._given["step_seconds"]
            self._busy_until[actor] = max(time.monotonic(), self._busy_until[actor]) + seconds
            self._at(self._busy_until[actor], lambda: self._answer(actor, request))

    def catch_up(self) -> float:
        """Return the seconds until more is due."""
        while (seconds := self._due[0][0] - time.monotonic()) <= 0:
            heapq.heappop(self._due)[2]()
        return seconds

    def _at(self, moment: float, job: Callable[[], None]) -> None:
        heapq.heappush(self._due, (moment, next(self._order), job))

    def _status(self) -> None:
        cpus = self._given["actors"]
        self._send(messages.ClusterStatus([Node("simulated", cpus, 0, 1 << 50)], cpus))
        self._at(time.monotonic() + 1, self._status)

    def _heartbeat(self, actor: int) -> None:
        self._relay(actor, Heartbeat("idle", 0))
        self._at(time.monotonic() + 1, lambda: self._heartbeat(actor))

    def _answer(self, actor: int, request: Request) -> None:
        steps, before = request.steps, self._episode_steps[actor]
        is_over = before + steps >= EPISODE_STEPS
        self._episode_steps[actor] = 0 if is_over else before + steps
        observations = self._observations(steps)
        ending = TERMINATED if is_over else OPEN
        segment = [[steps], [ending], observations[:1], [actor], [bool(before)]]
        chunk = Chunk(observations, np.zeros(steps, int), np.ones(steps), *map(np.array, segment))
        episodes = (Episode(request.request_id, before + steps, steps, {}),) * is_over
        seconds = steps * self._given["step_seconds"]
        self._relay(actor, Result(actor, request.request_id, True, chunk, episodes, (), seconds))

    def _relay(self, actor: int, message: object) -> None:
        update = messages.ProcessUpdate(0, [channel.encode(message)], b"", None, None)
        self._send(messages.Relayed(actor, update))

    def _new_observations(self, steps: int) -> np.ndarray:
        rng = np.random.default_rng(steps)
        if self._given["frames"]:
            return rng.integers(256, size=(steps, 84, 84, 4), dtype=np.uint8)
        return rng.random((steps, 4), np.float32)


def main() -> None:
    incoming, outgoing = channel.take_pipes()
    senders = Senders(rows.inputs(), functools.partial(channel.send, outgoing))
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(channel.receive(incoming))
        except EOFError:
            inbox.put(None)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            if (message := inbox.get(timeout=senders.catch_up())) is None:
                return
            senders.handle(message)
        except queue.Empty:
            continue


if __name__ == "__main__":
    main()
