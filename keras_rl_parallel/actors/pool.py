"""Starts, feeds, supervises and ends a run's actors."""

import collections
import dataclasses
import os
import queue
import time
import uuid
import warnings
from pathlib import Path
from typing import NamedTuple

from keras_rl_parallel.actors.independence import Independence
from keras_rl_parallel.actors.local import LocalActor
from keras_rl_parallel.actors.messages import Command, EnvChanges, Failure, Report, Setup, Staffing
from keras_rl_parallel.actors.process import ProcessActor
from keras_rl_parallel.actors.seat import Seat
from keras_rl_parallel.actors.watchdog import Watchdog
from keras_rl_parallel.actors.worker import alone, may_share
from keras_rl_parallel.cluster.lacking import lacking_file, lacking_package
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.machine import CLOSE_SECONDS, tree_is_running
from keras_rl_parallel.envs.copies import CannotCopy
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.registry import export_registrations
from keras_rl_parallel.processes import family
from keras_rl_parallel.processes.child import Child, Site
from keras_rl_parallel.processes.local import LocalChild, ThisMachine

_LOOK_SECONDS = 0.1
_BARREN_LIVES = 5
# An env that has worked for long gets this share of that time to come back.
_PATIENCE_SHARE = 0.1
_LONGEST_PATIENCE_SECONDS = 600.0
_MAKER = (
    "pass a class or function that makes a new env and opens its own connections, such as "
    "`lambda: MyEnv(...)`."
)


class _Sent(NamedTuple):
    seat: Seat
    life: int
    message: object


class ActorPool:
    """Actor processes, or one actor in this process. Their reports arrive on one queue.

    An actor that fails, dies or hangs is replaced: its open orders end with empty reports, and a
    `Fault` follows. An env that cannot be copied makes the pool local, and `can_copy` false.
    """

    def __init__(
        self,
        setup: Setup,
        *,
        local: bool,
        copies: bool = False,
        step_timeout: float | str = "auto",
        may_shed_envs: bool = False,
    ) -> None:
        """`copies` says that a local pool is to run more than one env."""
        if family.MARKER in os.environ:
            raise RuntimeError(
                "An actor tried to start a run while importing your env. Put the code that "
                'trains under `if __name__ == "__main__":` in the env\'s file.'
            )
        self.can_copy = True
        self.independence: Independence | None = None  # Of copies in one process, once checked.
        self.marker = uuid.uuid4().hex
        self.site: Site = ThisMachine(self.marker, has_janitor=True)  # May be set until `staff`.
        self.running = 0  # Fewer than it has seats, while a cluster has no room for all.
        self.logs: Path | None = None
        self.entropy = setup.entropy
        self.script: bytes | None = None
        self.shares: list[int] = []  # Of episodes, for each actor's script.
        self._setup = self._portable(setup, local) if copies or not local else setup
        self._steps_users_own = self._setup is setup
        self.is_local = local or not self.can_copy
        seconds = None if isinstance(step_timeout, str) else step_timeout
        if self.is_local and seconds:
            raise ValueError(
                "`step_timeout` needs actor processes, as an env in this process cannot be "
                "killed. Use `actors=1` or more, with an env that can be copied."
            )
        if not self.is_local:
            self._setup = dataclasses.replace(self._setup, registrations=export_registrations())
        self._may_shed_envs = may_shed_envs
        self._watchdog = Watchdog(seconds, setup.pulse_seconds)
        self._events: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._ready: collections.deque[object] = collections.deque()
        self._seats: list[Seat] = []
        self._indices = IndexLease()
        self._created_at = self._looked_at = self._progress_at = time.monotonic()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._seats)

    def is_up(self, actor: int) -> bool:
        """In a run that must repeat, orders wait for a first start, however long that takes."""
        seat = self._seats[actor]
        return seat.actor is not None or (self._setup.reproducible and not seat.life)

    @property
    def runs_single_copies(self) -> bool:
        return self.independence is not None and not may_share(self.independence, self._setup)

    @property
    def is_hopeless(self) -> bool:
        """Whether every actor has failed again and again with no progress."""
        healthy = self._progress_at - self._created_at if self._watchdog.knows_pace else 0
        patience = min(_PATIENCE_SHARE * healthy, _LONGEST_PATIENCE_SECONDS)
        lives = [
            seat.barren_lives for seat in self._seats if not (seat.has_returned or seat.lacks_room)
        ]
        is_overdue = time.monotonic() - self._progress_at >= patience
        return is_overdue and min(lives, default=0) >= _BARREN_LIVES

    def staff(self, actors: int, envs: int, evaluation_envs: int) -> None:
        """Grow to so many actors, each with so many training and evaluation envs."""
        while len(self) < (1 if self.is_local else actors):
            share = self.shares[len(self)] if self.shares else None
            self._seats.append(Seat(len(self), may_shed_envs=self._may_shed_envs, share=share))
            self._fill(self._seats[-1])
            self.running += not self._seats[-1].lacks_room
        if self.runs_single_copies:
            envs, evaluation_envs = 1, 0
        # With one actor and one env, only one may be able to exist at a time.
        has_spare = self._setup.eval_env and len(self) > 1 and not evaluation_envs
        has_spare = has_spare and self.independence is not Independence.DISPROVED
        training = []
        for seat in self._seats:
            missing = int(min(envs, seat.most_envs)) - len(seat.staffing.training)
            training.append(seat.staffing.training + self._indices.take(max(0, missing)))
        for seat, indices in zip(self._seats, training, strict=True):
            evaluation = seat.staffing.evaluation or self._indices.take(evaluation_envs)
            spare = seat.staffing.spare or self._indices.take(int(bool(has_spare)))
            seat.send(Staffing(indices, evaluation, self.independence is not None, spare))

    def change_envs(self, changes: EnvChanges) -> None:
        """For every copy, now and after a restart."""
        if not self._steps_users_own:
            self._setup = dataclasses.replace(
                self._setup, changes=self._setup.changes.then(changes)
            )
            for seat in self._seats:
                seat.send(changes)

    def send(self, actor: int, command: Command) -> None:
        self._seats[actor].send(command)

    def post(self, event: object) -> None:
        """Add an event from any thread, so that the run has one queue to wait on."""
        self._events.put(event)

    def receive(self, wait: float = _LOOK_SECONDS) -> object | None:
        """The next event, or None after a short wait."""
        self._supervise()
        if not self._ready:
            event = self._next_event(wait)
            if not isinstance(event, _Sent):
                return event
            if event.life == event.seat.life:
                self._accept(event.seat, event.message)
        return self._ready.popleft() if self._ready else None

    def bytes_per_actor(self) -> int:
        return max((child.memory() for child in self._children()[:4]), default=0)

    def cpu_seconds(self) -> float:
        """What the live actors and their children have computed for."""
        return sum(child.cpu_seconds() for child in self._children())

    def is_computing(self) -> bool:
        """Whether an actor or its child wants a core just now, even if it has to wait for one."""
        return any(tree_is_running(c.pid) for c in self._children() if isinstance(c, LocalChild))

    def dismiss(self) -> None:
        """Let the actors start closing their envs."""
        for actor in self._processes():
            actor.dismiss()

    def close(self, seconds: float = CLOSE_SECONDS) -> None:
        """Give envs so long to close, then kill whatever is left."""
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self.dismiss()
            deadline = time.monotonic() + seconds
            for seat in self._seats:
                if isinstance(seat.actor, LocalActor) and seconds:
                    seat.actor.close()
            for child in self._children():
                child.wait(deadline - time.monotonic())
        finally:
            self.site.close()
            for seat in self._seats:
                seat.await_retirement()
            self._indices.release()

    def _children(self) -> list[Child]:
        return [actor.child for actor in self._processes()]

    def _processes(self) -> list[ProcessActor]:
        return [seat.actor for seat in self._seats if isinstance(seat.actor, ProcessActor)]

    def _next_event(self, wait: float) -> object | None:
        seat = self._seats[0]
        if isinstance(seat.actor, LocalActor) and seat.actor.has_work and self._events.empty():
            return _Sent(seat, seat.life, seat.actor.work())
        try:
            return self._events.get(timeout=wait)
        except queue.Empty:
            return None

    def _accept(self, seat: Seat, message: object) -> None:
        if isinstance(message, Failure):
            node = seat.actor.child.node if isinstance(seat.actor, ProcessActor) else None
            if lack := lacking_package(node, message.message) or lacking_file(
                node, message.message
            ):
                raise EnvError(lack)
            if seat.staffing.needs_check:  # A successor would fail in the same check.
                self._conclude(Independence.UNKNOWN)
            where = f"On the node {node}: " if node else ""
            self._ready += seat.vacate(where + message.message, is_lost=message.is_lost)
        elif isinstance(message, Report) and message.independence:
            self._conclude(message.independence)
        elif isinstance(message, Report):
            seat.book(message)
            self._watchdog.knows_pace |= bool(message.chunk or message.evaluated)
            if seat.is_progress(message) or message.evaluated:
                self._progress_at = time.monotonic()
            self._ready.append(message)

    def _conclude(self, found: Independence) -> None:
        """Take in a check of the copies. If actors differ, the worst finding holds."""
        if (
            found is Independence.DISPROVED
            and self.independence is not found
            and (self._setup.copies_are_asked_for)
        ):
            warnings.warn(
                "Copies of the env disturb each other in one process, as through a class attribute "
                "or a global simulator. So each actor runs one, whatever `envs_per_actor` says.",
                stacklevel=1,
            )
        self.independence = max(found, self.independence or found, key=lambda each: each.value)
        for seat in self._seats:
            seat.staffing = dataclasses.replace(seat.staffing, is_checked=True)
            if self.runs_single_copies:
                seat.send(alone(seat.staffing, self.independence))

    def _supervise(self) -> None:
        elapsed = time.monotonic() - self._looked_at
        if elapsed < _LOOK_SECONDS and not self.is_local:
            return
        self._looked_at += elapsed
        self.site.look()
        if any(seat.lacks_room for seat in self._seats):
            self._make_room()
        for seat in self._seats:
            actor = seat.actor
            if seat.may_restart:
                self._fill(seat)
            elif isinstance(actor, ProcessActor) and self._watchdog.is_hung(
                seat.silence, actor.signs_of_life, actor.is_starting, elapsed
            ):
                actor.kill_as_hung(seat.silence.seconds)
                seat.silence.seconds = 0
        self.running = sum(not seat.lacks_room for seat in self._seats)

    def _make_room(self) -> None:
        """Scripts that wait for room get that of those which are over."""
        for seat in self._seats:
            if seat.is_done and seat.actor:
                seat.retire()
        gone = {seat.number for seat in self._seats if seat.is_done and seat.is_clear}
        self.site.keep_only(set(range(len(self))) - gone)

    def _fill(self, seat: Seat) -> None:
        seat.lacks_room = not self.site.has_room(seat.number)
        if seat.lacks_room:
            return
        life = seat.life
        setup = dataclasses.replace(self._setup, entropy=self.entropy, actor=seat.number, life=life)
        setup = dataclasses.replace(setup, script=self.script, episodes=seat.share)
        if self.is_local:
            seat.fill(LocalActor(setup))
            return
        log = self.logs / f"actor-{seat.number}.log" if self.logs else None
        seat.fill(
            ProcessActor(setup, lambda sent: self.post(_Sent(seat, life, sent)), log, self.site)
        )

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
            if setup.is_remote:
                raise ValueError(
                    f"The env cannot be copied to the cluster's nodes ({error}). Instead, {_MAKER}"
                ) from None
            self.can_copy = False
            warnings.warn(
                f"The env cannot be copied ({error}), so one copy runs, in this process. To go "
                f"parallel, {_MAKER}",
                stacklevel=1,
            )
            return setup
