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
import rows

from keras_rl_parallel.actors.messages import Episode, Order, Pulse, Report
from keras_rl_parallel.cluster import messages
from keras_rl_parallel.processes import channel
from keras_rl_parallel.processes.child import Node
from keras_rl_parallel.replay.chunk import OPEN, TERMINATED, Chunk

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
        self._census()

    def obey(self, message: Any) -> None:
        if isinstance(message, messages.Reserve):
            self._send(messages.Placed(message.berth, "simulated"))
        elif isinstance(step := getattr(message, "step", None), messages.Start):
            self._pulse(message.berth)
        elif isinstance(step, messages.Call):
            self._send(messages.Relayed(message.berth, messages.News(0, [], b"", None, 0)))
        elif step and isinstance(order := WithoutWeights(io.BytesIO(step.payload)).load(), Order):
            actor, seconds = message.berth, order.steps * self._given["step_seconds"]
            self._busy_until[actor] = max(time.monotonic(), self._busy_until[actor]) + seconds
            self._at(self._busy_until[actor], lambda: self._report(actor, order))

    def catch_up(self) -> float:
        """Return the seconds until more is due."""
        while (seconds := self._due[0][0] - time.monotonic()) <= 0:
            heapq.heappop(self._due)[2]()
        return seconds

    def _at(self, moment: float, job: Callable[[], None]) -> None:
        heapq.heappush(self._due, (moment, next(self._order), job))

    def _census(self) -> None:
        cpus = self._given["actors"]
        self._send(messages.Census([Node("simulated", cpus, 0, 1 << 50)], cpus))
        self._at(time.monotonic() + 1, self._census)

    def _pulse(self, actor: int) -> None:
        self._relay(actor, Pulse("idle", 0))
        self._at(time.monotonic() + 1, lambda: self._pulse(actor))

    def _report(self, actor: int, order: Order) -> None:
        steps, before = order.steps, self._episode_steps[actor]
        is_over = before + steps >= EPISODE_STEPS
        self._episode_steps[actor] = 0 if is_over else before + steps
        observations = self._observations(steps)
        ending = TERMINATED if is_over else OPEN
        segment = [[steps], [ending], observations[:1], [actor], [bool(before)]]
        chunk = Chunk(observations, np.zeros(steps, int), np.ones(steps), *map(np.array, segment))
        episodes = (Episode(order.ticket, before + steps, steps, {}),) * is_over
        seconds = steps * self._given["step_seconds"]
        self._relay(actor, Report(actor, order.ticket, True, chunk, episodes, (), seconds))

    def _relay(self, actor: int, message: object) -> None:
        news = messages.News(0, [channel.encode(message)], b"", None, None)
        self._send(messages.Relayed(actor, news))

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
            senders.obey(message)
        except queue.Empty:
            continue


if __name__ == "__main__":
    main()
