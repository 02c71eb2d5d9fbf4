"""One actor's slot in the pool, which outlasts the processes that fill it."""

import dataclasses
import math

from keras_rl_parallel.actors.messages import (
    Command,
    EnvAssignment,
    EvaluationJob,
    Failure,
    Fault,
    Halt,
    Probe,
    Request,
    Result,
)
from keras_rl_parallel.actors.programs import ActorModel
from keras_rl_parallel.actors.watchdog import Liveness
from keras_rl_parallel.actors.worker import LocalActor
from keras_rl_parallel.replay.chunk import OPEN
from keras_rl_parallel.runtime.process import ProcessHandle

_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 30.0
# A fault breaks the episodes of all of an actor's envs, so fewer steps each than this is too few.
_STEPS_PER_ENV_AND_RESTART = 1000


class ActorSlot:
    """Remembers what its actor was told and has yet to evaluate, so that another can take over.

    Attributes:
        episodes_left: Of this actor's share, if the run's episodes are shared out.
        has_returned: Whether the actor's program has come to its own end.
        most_envs: Falls when faults are frequent, as each breaks the episodes of all envs.
        failed_starts: Actors in a row that failed before they made any progress.
    """

    def __init__(self, number: int, *, may_shed_envs: bool, episodes_left: int | None) -> None:
        self.number = number
        self.actor: ProcessHandle | LocalActor | None = None
        self.lacks_room = False  # On a cluster.
        self.restarts = self.failed_starts = 0
        self.restart_at = 0.0
        self.episodes_left = episodes_left
        self.has_returned = False
        self.assignment = EnvAssignment(())
        self.most_envs: float = math.inf
        self.liveness = Liveness()
        self._may_shed_envs = may_shed_envs
        self._model: ActorModel | None = None  # The last that this actor was sent.
        self._is_halted = False
        self._waiting: list[Command] = []
        self._jobs: list[EvaluationJob] = []
        self._open_episodes: set[int] = set()
        self._steps = 0
        self._has_progressed = False

    def fill(self, actor: ProcessHandle | LocalActor) -> None:
        self.actor, self._steps, self._model, self._has_progressed = actor, 0, None, False
        waiting, self._waiting = self._waiting, []
        for command in [self.assignment, *[Halt()] * self._is_halted, *waiting]:
            self.send(command)

    def send(self, command: Command) -> None:
        if isinstance(command, EnvAssignment):
            self.assignment = command
        self._is_halted |= isinstance(command, Halt)
        if self.actor is None:
            self._waiting += [command] if isinstance(command, Request | Probe) else []
            return
        if isinstance(command, Request):
            self._jobs += command.evaluations
            if command.model is self._model:
                command = dataclasses.replace(command, model=None)
            self._model = command.model or self._model
        self.actor.send(command)

    def is_progress(self, result: Result) -> bool:
        """An actor with a share must get from one episode to the next, or its loop has a bug."""
        if self.episodes_left is None:
            return bool(result.chunk)
        return bool(result.episodes) and not result.precedes_failure

    def record(self, result: Result) -> None:
        self.has_returned |= result.has_returned
        if self.episodes_left is not None:
            self.episodes_left = max(0, self.episodes_left - len(result.episodes))
        if self.is_progress(result):
            self._has_progressed, self.failed_starts = True, 0
        if chunk := result.chunk:
            self._steps += len(chunk)
            self._open_episodes.difference_update(chunk.streams.tolist())
            self._open_episodes.update(chunk.streams[chunk.endings == OPEN].tolist())
        for episode in result.evaluated:
            jobs = [job.without(episode.evaluation, episode.seed) for job in self._jobs]
            self._jobs = [job for job in jobs if job.seeds]

    def record_failure(self, failure: Failure, request_id: int, now: float) -> Fault:
        """Set the terms of the next start, and say what was lost."""
        # Evaluation bounds its own retries, and its faults must not end a healthy training.
        self.failed_starts += not (self._has_progressed or self._jobs or failure.is_lost)
        backoff = _FIRST_BACKOFF_SECONDS * 2 ** min(self.failed_starts - 1, 16)
        self.restart_at = now + min(backoff, _LONGEST_BACKOFF_SECONDS) * bool(self.failed_starts)
        if not failure.is_lost:
            self._shed_envs()
        broken = max(len(self._open_episodes), int(bool(self._steps) and not self._jobs))
        jobs, self._jobs, self._open_episodes = tuple(self._jobs), [], set()
        return Fault(self.number, failure.message, broken, jobs, failure.is_lost, request_id)

    def _shed_envs(self) -> None:
        envs, affordable = len(self.assignment.training), self._steps // _STEPS_PER_ENV_AND_RESTART
        if self._may_shed_envs and envs > max(1, affordable):
            self.most_envs = kept = max(1, min(envs // 2, affordable))
            self.assignment = dataclasses.replace(
                self.assignment,
                training=self.assignment.training[:kept],
                evaluation=self.assignment.evaluation[:kept],
            )
