"""The main function of an actor process. Nothing here may import TensorFlow."""

import contextlib
import faulthandler
import os
import queue
import signal
import sys
import threading
import time
from typing import IO

from keras_rl_parallel.actors.messages import ActorSetup, Command, Failure, Halt, Heartbeat, Request
from keras_rl_parallel.actors.worker import Worker
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.envs.registry import import_registrations
from keras_rl_parallel.runtime import channel, process_tree

_Commands = queue.SimpleQueue[Command | None]


class _Sender:
    """The pipe to the run, shared by the main thread and the heartbeat."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.phase = "starting"
        self._pipe = pipe
        self._lock = threading.Lock()
        self.sent_at = 0.0

    def send(self, message: object) -> None:
        self.sent_at = time.monotonic()
        with self._lock:
            channel.send(self._pipe, message)

    def announce(self, phase: str) -> None:
        """At once, because C code that keeps Python's lock silences the heartbeat."""
        self.phase = phase
        self.heartbeat(-1)

    def heartbeat(self, calls: int) -> None:
        with self._lock:
            channel.send(self._pipe, Heartbeat(self.phase, calls))


def main() -> None:
    incoming, outgoing = channel.take_pipes()
    faulthandler.enable()
    if hasattr(signal, "SIGUSR2"):
        faulthandler.register(signal.SIGUSR2)  # The run asks where a hung actor is stuck.
    setup: ActorSetup = channel.receive(incoming)
    import_registrations(setup.registrations)
    sender = _Sender(outgoing)
    worker = (setup.worker or Worker)(setup, f"actor {setup.actor}", sender.announce)
    commands: _Commands = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, commands, worker), daemon=True).start()
    threading.Thread(
        target=_send_heartbeats, args=(sender, worker, setup.heartbeat_seconds), daemon=True
    ).start()
    try:
        _serve(worker, commands, sender)
    except BrokenPipeError:
        pass
    except BaseException as error:
        message = str(error)
        if not isinstance(error, EnvError):
            message = f"Actor {setup.actor} failed:\n\n{users_traceback(error)}"
        with contextlib.suppress(OSError):  # The run may be gone.
            print(message, file=sys.stderr)
        sender.send(Failure(message))
    finally:
        worker.close()
        _kill_children()


def _send_heartbeats(sender: _Sender, worker: Worker, seconds: float) -> None:
    with contextlib.suppress(OSError, ValueError):
        while not worker.dismissed:
            time.sleep(seconds)
            if time.monotonic() - sender.sent_at > seconds:  # A result counts as one.
                sender.heartbeat(worker.calls)


def _listen(incoming: IO[bytes], commands: _Commands, worker: Worker) -> None:
    try:
        while True:
            command = channel.receive(incoming)
            if isinstance(command, Halt):
                worker.halted = True
            else:
                worker.has_begun |= isinstance(command, Request) and not command.is_head_start
                commands.put(command)
    except (EOFError, OSError):
        worker.halted = worker.dismissed = True
        commands.put(None)
        time.sleep(CLOSE_SECONDS)
        _kill_children()
        os._exit(1)


def _serve(worker: Worker, commands: _Commands, sender: _Sender) -> None:
    while not worker.dismissed:
        if worker.has_idle_work and commands.empty():
            results = worker.use_idle_time()
        else:
            sender.phase = "idle"
            command = commands.get()
            sender.phase = "busy"
            if command is None:
                return
            results = worker.handle(command)
        for result in results:
            if worker.dismissed:
                return
            sender.send(result)


def _kill_children() -> None:
    process_tree.kill_process_tree(os.environ[process_tree.MARKER], [os.getpid()])
