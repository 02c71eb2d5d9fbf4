"""The main function of the gateway, the one process on the calling machine that joins Ray.

Ray takes over the signals of a process that joins it, cannot be given a time limit while it joins,
and ends that process if the cluster goes away. None of that may happen to a learner.
"""

import asyncio
import contextlib
import os
import queue
import threading
import time
from typing import IO, Any

import ray

from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.common.text import gist
from keras_rl_parallel.runtime import channel
from keras_rl_parallel.runtime.cluster.messages import (
    LOST_SECONDS,
    Call,
    ClusterStatus,
    Connect,
    Deliver,
    Drop,
    Flushed,
    Instruct,
    Layout,
    Lost,
    Placed,
    Put,
    Refused,
    Relayed,
    Release,
    Reserve,
    Start,
)
from keras_rl_parallel.runtime.cluster.relay import Relay
from keras_rl_parallel.runtime.process import Node, Resources

_STATUS_SECONDS = 1.0
_RETRY_SECONDS = 1.0


class _Placement:
    """Carries steps to one relay and its updates back. Whatever piles up goes in a single call."""

    def __init__(self, number: int, relay: Any, gateway: "_Gateway") -> None:
        self._number = number
        self._relay = relay
        self._gateway = gateway
        self._steps: list[Start | Deliver | Call] = []
        self._shared: dict[int, Any] = {}
        self._has_steps = asyncio.Event()
        self._is_placed = False
        self._task = asyncio.create_task(self._serve())

    def add(self, step: Start | Deliver | Call, objects: dict[int, Any]) -> None:
        self._steps.append(step)
        self._shared |= {key: objects[key] for key in getattr(step, "keys", ())}
        self._has_steps.set()

    async def close(self, seconds: float) -> None:
        if self._is_placed and not self._task.done():
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._relay.close.remote(seconds), seconds + 2)
        self._task.cancel()
        await self._kill()

    async def _serve(self) -> None:
        try:
            node_id = await self._relay.node_id.remote()
            self._is_placed = True
            self._gateway.tell(Placed(self._number, await self._gateway.name_of(node_id)))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._carry_steps())
                tasks.create_task(self._carry_updates())
        except Exception as raised:
            error = raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised
            print(f"Placement {self._number} is lost: {error!r}: {error}")
            if not self._is_placed:
                await asyncio.sleep(_RETRY_SECONDS)
            self._gateway.tell(Lost(self._number, _reason(error)))
            await self._kill()

    async def _carry_steps(self) -> None:
        while await self._has_steps.wait():
            self._has_steps.clear()
            steps, shared, self._steps, self._shared = self._steps, self._shared, [], {}
            await self._relay.carry_out.remote(steps, list(shared), *shared.values())
            for step in steps:
                if isinstance(step, Call) and step.name == "flush":
                    self._gateway.tell(Flushed(self._number))

    async def _carry_updates(self) -> None:
        while True:
            async with asyncio.timeout(LOST_SECONDS):
                update = await self._relay.fetch.remote()
            if update and (update.payloads or update.output or update.exit_code is not None):
                self._gateway.tell(Relayed(self._number, update))

    async def _kill(self) -> None:
        with contextlib.suppress(Exception):
            await asyncio.to_thread(ray.kill, self._relay)


class _Gateway:
    def __init__(self, layout: Layout, outbox: queue.SimpleQueue[object]) -> None:
        self.tell = outbox.put
        self._layout = layout
        self._relays = ray.remote(Relay)
        self._placements: dict[int, _Placement] = {}
        self._objects: dict[int, Any] = {}
        self._names: dict[str, str] = {}
        self._closing: set[asyncio.Task[None]] = set()

    async def serve(self, incoming: IO[bytes]) -> None:
        loop, messages = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def listen() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(messages.put_nowait, channel.receive(incoming))
            loop.call_soon_threadsafe(messages.put_nowait, None)
            time.sleep(CLOSE_SECONDS + 5)  # With no cluster to answer, Ray's calls never return.
            os._exit(1)

        threading.Thread(target=listen, daemon=True).start()
        threading.Thread(target=self._report_status, daemon=True).start()
        while (message := await messages.get()) is not None:
            self._obey(message)
        closing = [placement.close(CLOSE_SECONDS) for placement in self._placements.values()]
        await asyncio.gather(*closing, *self._closing)

    async def name_of(self, node_id: str) -> str:
        if node_id not in self._names:
            await asyncio.to_thread(self._status)
        return self._names[node_id]

    def _obey(self, message: Instruct | Put | Drop | Reserve | Release) -> None:
        if isinstance(message, Instruct):
            if placement := self._placements.get(message.placement):
                placement.add(message.step, self._objects)
        elif isinstance(message, Put):
            self._objects[message.key] = ray.put(message.payload)
        elif isinstance(message, Drop):
            del self._objects[message.key]
        elif isinstance(message, Reserve):
            self._placements[message.placement] = _Placement(
                message.placement, self._reserve(message.resources), self
            )
        else:
            task = asyncio.create_task(self._placements.pop(message.placement).close(0))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    def _reserve(self, resources: Resources) -> Any:
        return self._relays.options(
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            memory=resources.memory or None,
            max_concurrency=3,
            scheduling_strategy="SPREAD",  # So that the loss of a node costs least.
            enable_task_events=False,
        ).remote(self._layout, bool(resources.gpus))

    def _report_status(self) -> None:
        while True:
            with contextlib.suppress(Exception):  # The calling process notices the silence.
                self.tell(self._status())
            time.sleep(_STATUS_SECONDS)

    def _status(self) -> ClusterStatus:
        nodes = []
        for node in ray.nodes():
            name = f"{node['NodeManagerAddress']} ({node['NodeManagerHostname']})"
            self._names[node["NodeID"]] = name
            if node["Alive"]:
                cpus, gpus, memory = (node["Resources"].get(k, 0) for k in ("CPU", "GPU", "memory"))
                nodes.append(Node(name, cpus, gpus, int(memory)))
        return ClusterStatus(nodes, ray.available_resources().get("CPU", 0))


def main() -> None:
    incoming, outgoing = channel.take_pipes()
    connect: Connect = channel.receive(incoming)
    try:
        environment = {"working_dir": connect.archive}
        ray.init(connect.address, runtime_env=environment, log_to_driver=False)
    except Exception as error:
        channel.send(outgoing, Refused(f"{error} {error.__cause__ or ''}".strip()))
        os._exit(1)
    outbox: queue.SimpleQueue[object] = queue.SimpleQueue()

    def speak() -> None:
        with contextlib.suppress(OSError):
            while True:
                channel.send(outgoing, outbox.get())

    threading.Thread(target=speak, daemon=True).start()
    asyncio.run(_Gateway(connect.layout, outbox).serve(incoming))
    os._exit(0)


def _reason(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return f"its node has not answered for {LOST_SECONDS:.0f} s"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"Ray says: {gist(lines[-1] if lines else repr(error)).rstrip('.')}"
