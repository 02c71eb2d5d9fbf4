"""One actor's place in the pool, which outlasts the processes that fill it."""

import dataclasses
import math
import threading
import time

from keras_rl_parallel.actors.local import LocalActor
from keras_rl_parallel.actors.messages import (
    Command,
    EvaluationJob,
    Fault,
    Halt,
    Order,
    Report,
    Staffing,
)
from keras_rl_parallel.actors.policy import Policy
from keras_rl_parallel.actors.process import ProcessActor
from keras_rl_parallel.actors.watchdog import Silence
from keras_rl_parallel.replay.chunk import OPEN

_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 30.0
# A fault breaks the episodes of all of an actor's envs, so fewer steps each than this is too few.
_STEPS_PER_ENV_AND_LIFE = 1000


class Seat:
    """Remembers what its actor was told and still owes, so that a new one can take over."""

    def __init__(self, number: int, *, may_shed_envs: bool, share: int | None = None) -> None:
        self.number = number
        self.lacks_room = False  # On a cluster.
        self.actor: ProcessActor | LocalActor | None = None
        self.life = 0
        self.share = share  # The episodes that its script has yet to play.
        self.has_returned = False
        self.barren_lives = 0  # In a row, each ending before it made progress.
        self.staffing = Staffing(())
        self.most_envs: float = math.inf
        self.silence = Silence()
        self._may_shed_envs = may_shed_envs
        self._policy: Policy | None = None
        self._has_policy = False
        self._is_halted = False
        self._waiting: list[Command] = []
        self._tickets: dict[int, None] = {}
        self._jobs: list[EvaluationJob] = []
        self._open_episodes: set[int] = set()
        self._steps = 0
        self._has_progressed = False
        self._restart_at = 0.0
        self._retiring: threading.Thread | None = None

    @property
    def may_restart(self) -> bool:
        """Only once the old actor and its children are gone: they hold the envs' ports."""
        is_wanted = self.actor is None and not self.has_returned
        return is_wanted and self.is_clear and time.monotonic() >= self._restart_at

    @property
    def is_clear(self) -> bool:
        return self._retiring is None or not self._retiring.is_alive()

    @property
    def is_done(self) -> bool:
        """Whether its script is over, and it owes nothing."""
        return self.has_returned and not self._tickets

    def fill(self, actor: ProcessActor | LocalActor) -> None:
        self.actor, self.silence, self._steps, self._has_policy = actor, Silence(), 0, False
        self._has_progressed = False
        waiting, self._waiting = self._waiting, []
        for command in [self.staffing, *[Halt()] * self._is_halted, *waiting]:
            self.send(command)

    def send(self, command: Command) -> None:
        if isinstance(command, Staffing):
            self.staffing = command
        self._is_halted |= isinstance(command, Halt)
        if self.actor is None:
            self._waiting += [command] if isinstance(command, Order) else []
            return
        if isinstance(command, Order):
            self._policy = command.policy or self._policy
            if not self._has_policy and self._policy:
                command, self._has_policy = dataclasses.replace(command, policy=self._policy), True
            self._tickets[command.ticket] = None
            self._jobs += command.evaluations
        self.actor.send(command)

    def is_progress(self, report: Report) -> bool:
        """A script with a share must get from one episode to the next, or it has a bug."""
        if self.share is None:
            return bool(report.chunk)
        return bool(report.episodes) and not report.precedes_failure

    def book(self, report: Report) -> None:
        self.has_returned |= report.has_returned
        if self.share is not None:
            self.share = max(0, self.share - len(report.episodes))
        if self.is_progress(report):
            self._has_progressed, self.barren_lives = True, 0
        if report.done and report.ticket is not None:
            del self._tickets[report.ticket]
        if chunk := report.chunk:
            self._steps += len(chunk)
            self._open_episodes.difference_update(chunk.streams.tolist())
            self._open_episodes.update(chunk.streams[chunk.endings == OPEN].tolist())
        for episode in report.evaluated:
            jobs = [job.without(episode.evaluation, episode.seed) for job in self._jobs]
            self._jobs = [job for job in jobs if job.seeds]

    def vacate(self, message: str, *, is_lost: bool = False) -> list[Report | Fault]:
        """Retire the failed actor. Return the ends of its open orders, and then the fault."""
        self.retire()
        # Evaluation bounds its own retries, and its faults must not end a healthy training.
        self.barren_lives += not (self._has_progressed or self._jobs or is_lost)
        backoff = _FIRST_BACKOFF_SECONDS * 2 ** min(self.barren_lives - 1, 16)
        delay = min(backoff, _LONGEST_BACKOFF_SECONDS) if self.barren_lives else 0
        self._restart_at = time.monotonic() + delay
        if not is_lost:
            self._shed_envs()

        broken = max(len(self._open_episodes), int(bool(self._steps) and not self._jobs))
        events: list[Report | Fault] = [Report(self.number, t, done=True) for t in self._tickets]
        events.append(Fault(self.number, message, broken, tuple(self._jobs), is_lost))
        self._tickets, self._jobs, self._open_episodes = {}, [], set()
        return events

    def retire(self) -> None:
        assert self.actor is not None
        if isinstance(self.actor, LocalActor):
            self.actor.close()
        else:
            self._retiring = threading.Thread(target=self.actor.retire, daemon=True)
            self._retiring.start()
        self.actor = None
        self.life += 1

    def await_retirement(self) -> None:
        if self._retiring:
            self._retiring.join()

    def _shed_envs(self) -> None:
        envs = len(self.staffing.training)
        if self._may_shed_envs and envs > 1 and self._steps < envs * _STEPS_PER_ENV_AND_LIFE:
            self.most_envs = kept = max(1, min(envs // 2, self._steps // _STEPS_PER_ENV_AND_LIFE))
            training, evaluation = self.staffing.training[:kept], self.staffing.evaluation[:kept]
            self.staffing = dataclasses.replace(
                self.staffing, training=training, evaluation=evaluation
            )
