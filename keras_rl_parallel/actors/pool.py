"""A run's actors: their number, their envs, their requests, and their restarts."""

import contextlib
import dataclasses
import itertools
import os
import re
import time
import uuid
import warnings
from pathlib import Path
from typing import Any

from keras_rl_parallel.actors.independence import SimulatorCheck
from keras_rl_parallel.actors.messages import (
    ActorSetup,
    Called,
    EnvAssignment,
    EnvCall,
    EnvChanges,
    Failure,
    Halt,
    Independence,
    Probe,
    Request,
    Result,
)
from keras_rl_parallel.actors.requests import Reply, RequestTable
from keras_rl_parallel.actors.slot import ActorSlot
from keras_rl_parallel.actors.watchdog import Liveness, Watchdog
from keras_rl_parallel.actors.worker import LocalActor, alone, may_share
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.machine import CLOSE_SECONDS, tree_is_running
from keras_rl_parallel.envs.copies import CannotCopy
from keras_rl_parallel.envs.edits import Edit
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.registry import export_registrations
from keras_rl_parallel.runtime import process_tree
from keras_rl_parallel.runtime.local import LocalLauncher, LocalProcess
from keras_rl_parallel.runtime.missing_dependencies import missing_dependency
from keras_rl_parallel.runtime.process import (
    THREAD_VARIABLES,
    Exit,
    Launcher,
    ProcessHandle,
    ProcessSpec,
)
from keras_rl_parallel.runtime.supervisor import Message, Supervisor

_POLL_SECONDS = 0.1
_MOST_FAILED_STARTS = 5
# An env that has worked for long gets this share of that time to come back.
_PATIENCE_SHARE = 0.1
_LONGEST_PATIENCE_SECONDS = 600.0
_MAKER = (
    "pass a class or function that makes a new env and opens its own connections, such as "
    "`lambda: MyEnv(...)`."
)
# Of a dump of all stacks, only the user's frames say anything.
_NOT_THE_USERS = re.compile(
    r'keras_rl_parallel.(actors|common|compat|envs|handwritten|runtime).[\w/\\]+\.py"|\Wthreading\.py"|'
    r'File "<string>"|Thread 0x|Extension modules:|^$'
)
_PROCESS = ProcessSpec(
    "actors.entry",
    defaults={
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "PYTHONHASHSEED": "0",  # An env that iterates over a set must repeat in sync mode.
    },
    overrides={
        **dict.fromkeys([*THREAD_VARIABLES, "TF_NUM_INTEROP_THREADS"], "1"),
        "CUDA_VISIBLE_DEVICES": "-1",
    },
)


class ActorPool:
    """Actor processes, or one actor in this process.

    An actor that fails, dies or hangs is replaced: its open requests end with empty results, and a
    `Fault` follows. An env that cannot be copied makes the pool local, and `can_copy` false.

    Attributes:
        setup: What each actor starts with. It and `logs` may be set until the first `resize`.
        episode_shares: For each actor, if they are to play a fixed number of episodes.
        checks_processes: Whether to try two actors for a shared simulator before using both.
    """

    def __init__(
        self,
        setup: ActorSetup,
        *,
        local: bool,
        step_timeout: float | str = "auto",
        may_shed_envs: bool = False,
        marker: str | None = None,
    ) -> None:
        if process_tree.MARKER in os.environ:
            raise RuntimeError(
                "An actor tried to start a run while importing your env. Put the code that "
                'trains under `if __name__ == "__main__":` in the env\'s file.'
            )
        self.can_copy = True
        self.checks_processes = self.shares_simulator = False
        self.independence: Independence | None = None  # Of copies in one process, once checked.
        self.supervisor = Supervisor(LocalLauncher(marker or uuid.uuid4().hex, has_reaper=True))
        self.requests = RequestTable(ordered=setup.reproducible)
        self.logs: Path | None = None
        self.episode_shares: list[int | None] = []
        needs_copies = setup.copies_are_asked_for or not local
        self.setup = self._portable(setup, local) if needs_copies else setup
        self._steps_users_own = self.setup is setup
        self.is_local = local or not self.can_copy
        seconds = None if isinstance(step_timeout, str) else step_timeout
        if self.is_local and seconds:
            raise ValueError(
                "`step_timeout` needs actor processes, as an env in this process cannot be "
                "killed. Use `actors=1` or more, with an env that can be copied."
            )
        if not self.is_local:
            self.setup = dataclasses.replace(self.setup, registrations=export_registrations())
        self._may_shed_envs = may_shed_envs
        self._watchdog = Watchdog(seconds, setup.heartbeat_seconds)
        self._slots: list[ActorSlot] = []
        self._indices = IndexLease()
        self._check: SimulatorCheck | None = None
        self._stays_single = self.is_local
        self._wanted = 0, 0, 0  # The arguments of the last `resize`.
        self._created_at = self._polled_at = self._progress_at = time.monotonic()
        self._calls: dict[int, Called] = {}  # The replies to the latest, by actor.
        self._is_closed = False

    def __len__(self) -> int:
        return 1 if self._check else len(self._slots)

    @property
    def launcher(self) -> Launcher:
        return self.supervisor.launcher

    @property
    def running(self) -> int:
        """The number of actors, less those that a cluster has no room for."""
        return sum(not slot.lacks_room for slot in self._slots[: len(self)])

    @property
    def is_checking(self) -> bool:
        return self._check is not None

    @property
    def runs_single_copies(self) -> bool:
        return self.independence is not None and not may_share(self.independence, self.setup)

    @property
    def retries_exhausted(self) -> bool:
        """Whether every actor has failed again and again with no progress."""
        healthy = self._progress_at - self._created_at if self._watchdog.knows_pace else 0
        patience = min(_PATIENCE_SHARE * healthy, _LONGEST_PATIENCE_SECONDS)
        counts = [s.failed_starts for s in self._slots if not (s.has_returned or s.lacks_room)]
        is_overdue = time.monotonic() - self._progress_at >= patience
        return is_overdue and min(counts, default=0) >= _MOST_FAILED_STARTS

    def is_up(self, actor: int) -> bool:
        """Whether to send it requests. In a run that must repeat, they wait for a first start."""
        slot = self._slots[actor]
        if self._check:
            return False
        return slot.actor is not None or (self.setup.reproducible and not slot.restarts)

    def resize(self, actors: int, envs: int, evaluation_envs: int) -> None:
        """Grow to so many actors, each with so many training and evaluation envs."""
        self._wanted = actors, envs, evaluation_envs
        actors = 1 if self._stays_single else actors
        if self.checks_processes and actors > 1:
            self.checks_processes = False
            self._check = SimulatorCheck(self._send_probe)
        elif not self._check:
            is_single = self.runs_single_copies or self.shares_simulator
            self._grow(actors, *((1, 0) if is_single else (envs, evaluation_envs)))

    def send(self, actor: int, request: Request, context: Any = None) -> None:
        """Its results come from `receive`, each with `context`."""
        request_id = self.requests.open(actor, request.steps, context)
        self._slots[actor].send(dataclasses.replace(request, request_id=request_id))

    def change_envs(self, changes: EnvChanges) -> None:
        """Send changes to every copy of the env, now and after a restart."""
        if not self._steps_users_own:
            self.setup = dataclasses.replace(self.setup, changes=self.setup.changes.then(changes))
            for slot in self._slots:
                slot.send(changes)

    def edit_envs(self, edit: Edit) -> None:
        """Pass on a new entry of the env's log of edits. An actor that starts gets them all."""
        for slot in self._slots if not self.is_local else ():
            slot.send(edit)

    def call_envs(self, edit: Edit) -> list[Called]:
        """Call a method of the training copies, and wait. Other replies stay for `receive`."""
        while self._check or not any(slot.actor for slot in self._slots):
            if self.retries_exhausted:
                raise EnvError(f"`{edit.name}` cannot be called, as the env keeps failing.")
            self._take_event(_POLL_SECONDS)
        asked = {slot: slot.actor for slot in self._slots if slot.actor}
        self._calls = {}
        for slot in asked:
            slot.send(EnvCall(edit))
        while any(s.actor is actor and s.number not in self._calls for s, actor in asked.items()):
            self._take_event(_POLL_SECONDS)
        if not self._calls:
            raise EnvError(f"Every copy of the env failed or hung in the call of `{edit.name}`.")
        return [reply for _, reply in sorted(self._calls.items())]

    def halt(self) -> None:
        """Have the actors take no more training steps, even those already requested."""
        for slot in self._slots:
            slot.send(Halt())
        if self._check or self.checks_processes:  # It is too late to be worth finding out.
            self._keep_to_one_actor()

    def receive(self, wait: float = _POLL_SECONDS) -> list[Reply]:
        """The next replies, or none after a short wait. A posted exception is raised."""
        if due := self.requests.take():
            return due
        self._take_event(wait)
        return self.requests.take()

    def _take_event(self, wait: float) -> None:
        self._supervise()
        first = self._slots[0]
        local = first.actor if isinstance(first.actor, LocalActor) else None
        if local and not self.supervisor.has_events and local.has_work:
            self._accept(first, local.work(), None)
        elif isinstance(event := self.supervisor.receive(wait), Message):
            self._accept(self._slots[event.slot], event.content, event.process.node)
        elif isinstance(event, Exception):
            raise event
        elif event is not None:
            self.requests.add(event)

    def bytes_per_actor(self) -> int:
        return max((each.memory() for each in [*self.supervisor.processes.values()][:4]), default=0)

    def cpu_seconds(self) -> float:
        """What the live actors and their children have computed for."""
        return sum(process.cpu_seconds() for process in self.supervisor.processes.values())

    def is_computing(self) -> bool:
        """Whether an actor or its child wants a core just now, even if it has to wait for one."""
        processes = self.supervisor.processes.values()
        return any(tree_is_running(p.pid) for p in processes if isinstance(p, LocalProcess))

    def close(self, seconds: float = CLOSE_SECONDS) -> None:
        """Give envs so long to close, then kill whatever is left."""
        if self._is_closed:
            return
        self._is_closed = True
        with contextlib.ExitStack() as steps:
            steps.callback(self._indices.release)
            steps.callback(self.supervisor.close, seconds)
            for slot in self._slots:
                if isinstance(slot.actor, LocalActor) and seconds:
                    slot.actor.close()

    def _send_probe(self, actor: int, probe: Probe) -> None:
        if actor == len(self._slots):
            self._grow(actor + 1, 1, 0)
        self._slots[actor].send(probe)

    def _grow(self, actors: int, envs: int, evaluation_envs: int) -> None:
        for number in range(len(self._slots), actors):
            share = self.episode_shares[number] if self.episode_shares else None
            slot = ActorSlot(number, may_shed_envs=self._may_shed_envs, episodes_left=share)
            self._slots.append(slot)
            self._start(slot)
        # With one actor and one env, only one may be able to exist at a time.
        has_spare = self.setup.eval_env and len(self._slots) > 1 and not evaluation_envs
        has_spare = has_spare and self.independence is not Independence.DISPROVED
        has_spare = has_spare and not (self.checks_processes or self._check)
        training = []
        for slot in self._slots:
            missing = int(min(envs, slot.most_envs)) - len(slot.assignment.training)
            training.append(slot.assignment.training + self._indices.take(max(0, missing)))
        for slot, indices in zip(self._slots, training, strict=True):
            evaluation = slot.assignment.evaluation or self._indices.take(evaluation_envs)
            spare = slot.assignment.spare or self._indices.take(int(bool(has_spare)))
            slot.send(EnvAssignment(indices, evaluation, self.independence is not None, spare))

    def _accept(self, slot: ActorSlot, message: object, node: str | None) -> None:
        if isinstance(message, Exit):
            message = _failure_of(slot, message)
        if isinstance(message, Failure):
            self._replace(slot, message, node)
        elif isinstance(message, Result) and message.trace is not None:
            self._watchdog.knows_pace |= bool(message.trace)
            if self._check:
                self._end_check(self._check.take(slot.number, message.trace))
        elif isinstance(message, Result) and message.called:
            self._calls[slot.number] = message.called
        elif isinstance(message, Result) and message.independence:
            self._conclude(message.independence)
        elif isinstance(message, Result):
            slot.record(message)
            self._watchdog.knows_pace |= bool(message.chunk or message.evaluated)
            if slot.is_progress(message) or message.evaluated:
                self._progress_at = time.monotonic()
            self.requests.add(message)

    def _replace(self, slot: ActorSlot, failure: Failure, node: str | None) -> None:
        if missing := missing_dependency(node, failure.message):
            raise EnvError(missing)
        if slot.assignment.needs_check:  # A successor would fail in the same check.
            self._conclude(Independence.UNKNOWN)
        self._stop(slot)
        for request_id in self.requests.unanswered(slot.number):
            self.requests.add(Result(slot.number, request_id, done=True))
        where = f"On the node {node}: " if node else ""
        failure = Failure(where + failure.message, failure.is_lost)
        # As a request of its own, so that it does not overtake the steps that came before it.
        self.requests.add(slot.record_failure(failure, self.requests.open(), time.monotonic()))
        if self._check:
            self._end_check(self._check.take_failure())

    def _conclude(self, found: Independence) -> None:
        """Take in a check of the copies in one process. If actors differ, the worst one holds."""
        is_newly_disproved = found is Independence.DISPROVED and self.independence is not found
        if is_newly_disproved and self.setup.copies_are_asked_for:
            warnings.warn(
                "Copies of the env disturb each other in one process, as through a class attribute "
                "or a global simulator. So each actor runs one, whatever `envs_per_actor` says.",
                stacklevel=1,
            )
        self.independence = max(found, self.independence or found, key=lambda each: each.value)
        for slot in self._slots:
            slot.assignment = dataclasses.replace(slot.assignment, is_checked=True)
            if self.runs_single_copies:
                slot.send(alone(slot.assignment, self.independence))

    def _end_check(self, is_shared: bool | None) -> None:
        if is_shared is None:
            return
        self._check, self.shares_simulator = None, is_shared
        if is_shared:
            self._keep_to_one_actor()
            warnings.warn(
                "Copies of the env disturb each other even in different processes, as when they "
                "talk to the same simulator. So only one runs. To go parallel, pass a function "
                "with a parameter `index`, and use that number to give each copy its own.",
                stacklevel=1,
            )
        self.resize(*self._wanted)

    def _keep_to_one_actor(self) -> None:
        self._check, self._stays_single = None, True
        if self._slots[1:] and self._slots.pop().actor:
            # It is killed, as closing its env might close the simulator under the first.
            self.supervisor.stop(1, seconds=0)

    def _supervise(self) -> None:
        elapsed = time.monotonic() - self._polled_at
        if elapsed < _POLL_SECONDS and not self.is_local:
            return
        self._polled_at += elapsed
        self.launcher.poll()
        if any(slot.lacks_room for slot in self._slots):
            self._make_room()
        for slot in self._slots:
            actor = slot.actor
            if isinstance(actor, ProcessHandle) and self._watchdog.is_hung(slot.liveness, elapsed):
                actor.kill(show_stack=True)
            # Only once the old actor and its children are gone, as they hold the envs' ports.
            is_empty = slot.actor is None and self.supervisor.is_empty(slot.number)
            if is_empty and not slot.has_returned and self._polled_at >= slot.restart_at:
                self._start(slot)

    def _make_room(self) -> None:
        """Give actors that wait for a node the room of those whose program is over."""
        done = [s for s in self._slots if s.has_returned and not self.requests.unanswered(s.number)]
        for slot in done:
            if slot.actor:
                self._stop(slot)
        gone = {slot.number for slot in done if self.supervisor.is_empty(slot.number)}
        self.launcher.keep_only(set(range(len(self._slots))) - gone)

    def _start(self, slot: ActorSlot) -> None:
        slot.lacks_room = not self.launcher.has_room(slot.number)
        if slot.lacks_room:
            return
        setup = dataclasses.replace(
            self.setup, actor=slot.number, restarts=slot.restarts, episodes=slot.episodes_left
        )
        if self.is_local:
            slot.fill(LocalActor(setup))
            return
        log = self.logs / f"actor-{slot.number}.log" if self.logs else None
        slot.liveness = Liveness()
        process = self.supervisor.start(slot.number, _PROCESS, log, slot.liveness.intercept)
        process.send(setup)
        slot.fill(process)

    def _stop(self, slot: ActorSlot) -> None:
        if isinstance(slot.actor, LocalActor):
            slot.actor.close()
        else:
            self.supervisor.stop_in_background(slot.number)
        slot.actor, slot.restarts = None, slot.restarts + 1

    def _portable(self, setup: ActorSetup, local: bool) -> ActorSetup:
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


def _failure_of(slot: ActorSlot, ending: Exit) -> Failure:
    """For an actor that has ended without saying why."""
    how = ending.describe("the env")
    if slot.liveness.hung_for is not None and not ending.lost_because:
        how = (
            f"hung for {slot.liveness.hung_for:.0f} s and was killed. If the env is only slow, "
            "raise `step_timeout`"
        )
    lines = itertools.filterfalse(_NOT_THE_USERS.search, ending.last_output.splitlines())
    output = f" Its last output:\n\n{tail}" if (tail := "\n".join(lines)) else ""
    return Failure(f"Actor {slot.number} {how}.{output}", bool(ending.lost_because))
