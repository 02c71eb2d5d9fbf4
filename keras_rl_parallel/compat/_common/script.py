"""An actor that runs a training loop of the user's own, in place of stepping envs itself."""

import math
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from keras_rl_parallel.actors.messages import (
    ActorSetup,
    Call,
    Command,
    EnvAssignment,
    Episode,
    Request,
    Result,
    pack_info,
)
from keras_rl_parallel.actors.programs import Forward
from keras_rl_parallel.actors.worker import Worker
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.common.randomness import draw_seed
from keras_rl_parallel.replay.chunk import CUT, FINAL, Chunk


class Step(NamedTuple):
    """A transition that a user's loop remembers. It need not follow on from the one before."""

    observation: Array
    action: Any
    reward: float
    next_observation: Array
    is_terminal: bool


def separate_steps(steps: Sequence[Step]) -> Chunk:
    """Each is a segment of its own, and takes exactly two rows of the replay."""
    observations, actions, rewards, following, terminal = map(np.array, zip(*steps, strict=True))
    ones = np.ones(len(steps), np.int64)
    endings = np.where(terminal, FINAL, CUT)
    return Chunk(observations, actions, rewards, ones, endings, following, -ones, ones == 0)


class _Cancelled(BaseException):
    """Unwinds the script. Not an Exception, which the user's own handlers might swallow."""


class ActorLink:
    """What a script sees of its run. The script and the worker take turns, so it needs no lock.

    Attributes:
        index: A number that no other live actor has.
        seed: Differs for each actor and restart.
        episodes: What is left of this actor's share, if the budget is in episodes.
        step: The run's count of steps, over all actors.
    """

    def __init__(self, seed: int, episodes: int | None, on_start: Callable[[], None]) -> None:
        self.index, self.seed, self.episodes, self.step = 0, seed, episodes, 0
        self.heartbeat_count = 0
        self.forward: Forward | None = None
        self.is_cancelled = False
        self._on_start = on_start
        self._steps: list[Step] = []
        self._episodes: list[Episode] = []
        self._calls: list[Call] = []
        self._return, self._length, self._is_over = 0.0, 0, False
        self._info: Any = None
        self._quota, self._deadline = 0, math.inf
        self._go: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._paused: queue.SimpleQueue[None] = queue.SimpleQueue()

    def outputs(self, observations: Array) -> Array:
        self.begin_step()
        assert self.forward is not None
        return self.forward(observations)

    def begin_step(self) -> None:
        """Pausing here, not after a step, sends it along with the calls that follow it."""
        if self._is_over:
            self.end_episode()
        self._wait_for_turn()

    def store(self, step: Step, *, is_last: bool, info: Any = None) -> None:
        self._wait_for_turn()
        self._steps.append(step)
        self.step += 1
        self._return += step.reward
        self._length += 1
        self._is_over, self._info = self._is_over or is_last, info

    def end_episode(self) -> None:
        self.heartbeat_count += 1
        if self._length:
            info = pack_info(self._info)
            self._episodes.append(Episode(self._return, self._length, len(self._steps), info))
        self._return, self._length, self._is_over = 0.0, 0, False

    def call(self, name: str, *arguments: Any) -> None:
        """Have the calling process do something, in order with the steps."""
        self.heartbeat_count += 1
        pickled = cloudpickle.dumps(arguments) if arguments else b""
        self._calls.append(Call(name, pickled))

    def run_turn(self, steps: int, seconds: float) -> dict[str, Any]:
        """For the worker: let the script go on, and return the fields of a result."""
        started = time.perf_counter()
        self._quota, self._deadline = steps, started + seconds
        self._go.put(None)
        self._paused.get()
        taken, episodes, calls = self._steps, self._episodes, self._calls
        self._steps, self._episodes, self._calls = [], [], []
        return {
            "chunk": separate_steps(taken) if taken else None,
            "episodes": tuple(episodes),
            "calls": tuple(calls),
            **dict.fromkeys(("step_seconds", "collecting_seconds"), time.perf_counter() - started),
        }

    def serve(self, script: Callable[[], None]) -> None:
        """The script's thread."""
        self._go.get()
        if not self.is_cancelled:
            script()
        if self._is_over:
            self.end_episode()
        self._paused.put(None)

    def dismiss(self) -> None:
        self.is_cancelled = True
        self._go.put(None)

    def _wait_for_turn(self) -> None:
        self.heartbeat_count += 1
        self._on_start()
        is_due = len(self._steps) >= self._quota or time.perf_counter() > self._deadline
        # An episode ends its chunk, so that a run which stops there has taken in nothing later.
        if ((self._steps and is_due) or self._episodes) and not self.is_cancelled:
            self._paused.put(None)
            self._go.get()
        if self.is_cancelled:
            raise _Cancelled


class ScriptWorker(Worker):
    """A worker that runs a script. The script has a thread, which runs only to fill a request."""

    def __init__(self, script: bytes, setup: ActorSetup, *others: Any) -> None:
        super().__init__(setup, *others)
        self._script = script
        self._is_starting, self._has_ended = True, False
        self._error: EnvError | None = None
        self._link = ActorLink(draw_seed(self.rng), setup.episodes, self._note_start)
        self._thread = threading.Thread(
            target=self._link.serve, args=(self._run_script,), name="krp-script", daemon=True
        )
        self._thread.start()

    @property
    def calls(self) -> int:
        return self._link.heartbeat_count

    def handle(self, command: Command) -> Iterator[Result]:
        if isinstance(command, EnvAssignment):
            self._link.index = min(command.training, default=0)
        if not isinstance(command, Request):
            return
        if self._is_starting:
            self.announce("starting")
        if command.model is not None:
            self._link.forward = command.model.compile()
        self._link.step = max(self._link.step, command.first_step)
        remaining, actor = command.steps, self.setup.actor
        seconds = math.inf if self.setup.reproducible else self.setup.send_seconds
        while remaining and not (self.halted or self._has_ended):
            with self.globals:
                fields = self._link.run_turn(remaining, seconds)
            remaining -= len(fields["chunk"] or ())
            done = not (remaining or self._has_ended)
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

    def _note_start(self) -> None:
        if self._is_starting:
            self._is_starting = False
            self.announce("busy")

    def _run_script(self) -> None:
        try:
            pickle.loads(self._script)(self._link)
            self._link.end_episode()
        except _Cancelled:
            pass
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                text = f"The training loop in {self.place} raised:\n\n{users_traceback(error)}"
                self._error = EnvError(text)
        self._has_ended = True
