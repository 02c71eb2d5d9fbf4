"""Starts, feeds and ends a run's actors."""

import dataclasses
import os
import queue
import time
import warnings
from pathlib import Path

from keras_rl_parallel.actors import family
from keras_rl_parallel.actors.entry import CLOSE_SECONDS
from keras_rl_parallel.actors.local import LocalActor
from keras_rl_parallel.actors.messages import Command, Failure, Setup, Staffing
from keras_rl_parallel.actors.process import ProcessActor
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.machine import tree_memory
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.registry import export_registrations
from keras_rl_parallel.envs.source import CannotCopy


class ActorPool:
    """Actor processes, or one actor in this process. Their reports arrive on one queue.

    An env that cannot be copied makes the pool local, and `can_copy` false.
    """

    def __init__(self, setup: Setup, *, local: bool, copies: bool = False) -> None:
        """`copies` says that a local pool is to run more than one env."""
        if family.MARKER in os.environ:
            raise RuntimeError(
                "An actor tried to start a run while importing your env. Put the code that "
                'trains under `if __name__ == "__main__":` in the env\'s file.'
            )
        self.can_copy = True
        self._setup = self._portable(setup, local) if copies or not local else setup
        self.is_local = local or not self.can_copy
        if not self.is_local:
            self._setup = dataclasses.replace(self._setup, registrations=export_registrations())
        self._events: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._processes: list[ProcessActor] = []
        self._local: LocalActor | None = None
        self._staffing: list[Staffing] = []
        self._indices = IndexLease()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._staffing)

    def staff(self, actors: int, envs: int, evaluation_envs: int, logs: Path | None) -> None:
        """Grow to so many actors, each with so many training and evaluation envs."""
        while len(self) < (1 if self.is_local else actors):
            self._start(logs)
        training = [
            held.training + self._indices.take(envs - len(held.training)) for held in self._staffing
        ]
        for actor, held in enumerate(self._staffing):
            evaluation = held.evaluation or self._indices.take(evaluation_envs)
            self._staffing[actor] = Staffing(training[actor], evaluation)
            self.send(actor, self._staffing[actor])

    def send(self, actor: int, command: Command) -> None:
        (self._local or self._processes[actor]).send(command)

    def post(self, event: object) -> None:
        """Add an event from any thread, so that the run has one queue to wait on."""
        self._events.put(event)

    def receive(self, seconds: float) -> object | None:
        """The next event, or None if there is none in time. An actor's failure is raised."""
        if self._local and self._local.has_work and self._events.empty():
            return self._local.work()
        try:
            event = self._events.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(event, Failure):
            raise EnvError(event.message)
        return event

    def bytes_per_actor(self) -> int:
        return max((tree_memory(actor.pid) for actor in self._processes), default=0)

    def close(self) -> None:
        """Let envs close, then kill whatever is left. A second Ctrl-C skips the wait."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            if self._local:
                self._local.close()
            for actor in self._processes:
                actor.dismiss()
            deadline = time.monotonic() + CLOSE_SECONDS
            for actor in self._processes:
                actor.wait(deadline - time.monotonic())
        finally:
            if self._processes:
                family.kill_families({actor.pid: actor.marker for actor in self._processes})
            for actor in self._processes:
                actor.release()
            self._indices.release()

    def _start(self, logs: Path | None) -> None:
        setup = dataclasses.replace(self._setup, actor=len(self))
        if self.is_local:
            self._local = LocalActor(setup)
        else:
            log = logs / f"actor-{setup.actor}.log" if logs else None
            self._processes.append(ProcessActor(setup, self.post, log))
        self._staffing.append(Staffing(()))

    def _portable(self, setup: Setup, local: bool) -> Setup:
        if local and not any(s and s.holds_instance for s in (setup.env, setup.eval_env)):
            return setup
        try:
            return dataclasses.replace(
                setup,
                env=setup.env.portable(),
                eval_env=setup.eval_env.portable() if setup.eval_env else None,
            )
        except CannotCopy as error:
            self.can_copy = False
            warnings.warn(
                f"The env cannot be copied ({error}), so one copy runs, in this process. To go "
                "parallel, pass a class or function that makes a new env and opens its own "
                "connections, such as `lambda: MyEnv(...)`.",
                stacklevel=1,
            )
            return setup
