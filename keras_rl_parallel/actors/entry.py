"""The main function of an actor process. Nothing here may import TensorFlow."""

import faulthandler
import os
import queue
import sys
import threading
import time
from typing import IO

from keras_rl_parallel.actors import channel, family
from keras_rl_parallel.actors.messages import Failure, Halt, Order, Setup, Staffing
from keras_rl_parallel.actors.worker import Worker
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.envs.registry import import_registrations

# How long envs get to close once the run is over or its process is gone.
CLOSE_SECONDS = 5.0

_Commands = queue.SimpleQueue[Staffing | Order | None]


def main() -> None:
    incoming, outgoing = _take_pipes()
    faulthandler.enable()
    setup: Setup = channel.receive(incoming)
    import_registrations(setup.registrations)
    worker = Worker(setup, f"actor {setup.actor}")
    commands: _Commands = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, commands, worker), daemon=True).start()
    try:
        _serve(worker, commands, outgoing)
    except BrokenPipeError:
        pass
    except BaseException as error:
        message = str(error)
        if not isinstance(error, EnvError):
            message = f"Actor {setup.actor} failed:\n\n{users_traceback(error)}"
        print(message, file=sys.stderr)
        channel.send(outgoing, Failure(setup.actor, message))
    finally:
        worker.close()
        _kill_children()


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Move the channel off the standard streams, so that an env's prints go to the log."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    outgoing.write(channel.GREETING)
    outgoing.flush()
    return incoming, outgoing


def _listen(incoming: IO[bytes], commands: _Commands, worker: Worker) -> None:
    try:
        while True:
            command = channel.receive(incoming)
            if isinstance(command, Halt):
                worker.halted = True
            else:
                commands.put(command)
    except (EOFError, OSError):
        worker.halted = worker.dismissed = True
        commands.put(None)
        time.sleep(CLOSE_SECONDS)
        _kill_children()
        os._exit(1)


def _serve(worker: Worker, commands: _Commands, outgoing: IO[bytes]) -> None:
    while not worker.dismissed:
        if worker.has_idle_work and commands.empty():
            reports = worker.use_idle_time()
        elif (command := commands.get()) is not None:
            reports = worker.handle(command)
        else:
            return
        for report in reports:
            if worker.dismissed:
                return
            channel.send(outgoing, report)


def _kill_children() -> None:
    family.kill_families({os.getpid(): os.environ[family.MARKER]})
