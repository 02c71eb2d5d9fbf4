"""An actor that runs a training loop of the user's own, in place of stepping envs itself."""

import contextlib
import math
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from keras_rl_parallel.actors.messages import (
    ActorSetup,
    Command,
    EnvAssignment,
    EnvChanges,
    Request,
    Result,
)
from keras_rl_parallel.actors.worker import Worker
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.common.randomness import draw_seed, seed_globals
from keras_rl_parallel.envs.changes import merged
from keras_rl_parallel.handwritten.link import ActorLink, Cancelled, NotInActors


class LoopWorker(Worker):
    """The loop has a thread, which runs only to fill a request."""

    def __init__(
        self, loop: Callable[[ActorLink], None], is_local: bool, setup: ActorSetup, *others: Any
    ) -> None:
        super().__init__(setup, *others)
        self._loop = loop
        self._has_ended = False
        self._error: EnvError | None = None
        self._link = ActorLink(setup, draw_seed(self.rng), self.announce)
        self._thread = threading.Thread(
            target=self._link.serve, args=(self._run_loop,), name="krp-loop", daemon=True
        )
        # Swapping the global generators costs more than a step, and only the caller has its own.
        self._own_generators = self.globals if is_local else contextlib.nullcontext()
        if not is_local:
            seed_globals(self._link.seed)
            os.environ["MPLBACKEND"] = "agg"  # Or `plt.show()` would wait for a click in each.
            sys.stdout = _SharedOutput(sys.stdout, self._link, self._thread)
        self._thread.start()

    @property
    def calls(self) -> int:
        return self._link.heartbeat_count

    def handle(self, command: Command) -> Iterator[Result]:
        link = self._link
        if isinstance(command, EnvAssignment):
            link.index = min(command.training, default=0)
        elif isinstance(command, EnvChanges):
            link.env_changes = merged(link.env_changes, command.env)
        if not isinstance(command, Request):
            return
        if link.is_starting:
            self.announce("starting")
        if command.model is not None:
            link.forward = command.model.compile()
        link.step, link.update = max(link.step, command.first_step), pickle.loads(command.update)
        remaining, actor = command.steps, self.setup.actor
        seconds = math.inf if self.setup.reproducible else self.setup.send_seconds
        while remaining and not (self.halted or self._has_ended):
            with self._own_generators:
                fields = link.run_turn(remaining, seconds)
            remaining -= len(fields["chunk"] or ())
            # Only the next request can bring what a waiting loop has asked for.
            done = (link.is_waiting or not remaining) and not self._has_ended
            yield Result(
                actor, command.request_id, done, precedes_failure=bool(self._error), **fields
            )
            if self._error:
                raise self._error
            if done:
                return
        yield Result(actor, command.request_id, done=True, has_returned=self._has_ended)

    def close(self) -> None:
        self._link.dismiss()
        self._thread.join(CLOSE_SECONDS)

    def _run_loop(self) -> None:
        try:
            self._loop(self._link)
            self._link.end_episode()
        except Cancelled:
            pass
        except BaseException as error:
            text = f"The training loop in {self.place} raised:\n\n{users_traceback(error)}"
            if isinstance(error, NotInActors):
                self._link.call("refuse", text)
            elif not (isinstance(error, SystemExit) and not error.code):
                self._error = EnvError(text)
        self._has_ended = True


class _SharedOutput:
    """An actor's log, whose lines from the loop are shown by the calling process too."""

    def __init__(self, log: Any, link: ActorLink, thread: threading.Thread) -> None:
        self._log, self._link, self._thread = log, link, thread
        self._unfinished = ""

    def write(self, text: str) -> int:
        if threading.current_thread() is self._thread:
            lines, has_end, rest = (self._unfinished + text).rpartition("\n")
            self._unfinished = rest.rpartition("\r")[2]  # A line that redraws itself.
            if has_end:
                self._link.call("print", lines)
        return self._log.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._log, name)
