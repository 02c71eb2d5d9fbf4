"""Shares a run's steps and evaluation episodes out among its actors."""

import collections
import dataclasses
from typing import Any

from keras_rl_parallel.actors.messages import EvaluationJob, Request, Result
from keras_rl_parallel.actors.pool import ActorPool

# One to work on and one in hand, so that an actor never waits for a round trip.
_REQUESTS_PER_ACTOR = 2


class Dispatcher:
    """Chooses the actor for each piece of work. Evaluations leave with the next steps."""

    def __init__(self, pool: ActorPool) -> None:
        self._pool = pool
        self._free: collections.deque[int] = collections.deque()  # Once for each free request.
        self._known_actors = 0
        self._jobs: dict[int, list[EvaluationJob]] = collections.defaultdict(list)
        self._jobs_given = 0
        self._is_finishing = False
        self._returned: set[int] = set()

    @property
    def have_all_returned(self) -> bool:
        """Whether every actor's program has come to its own end."""
        return len(self._returned) == len(self._pool)

    def has_free_actor(self) -> bool:
        newcomers = range(self._known_actors, len(self._pool))
        self._free.extend([*newcomers] * _REQUESTS_PER_ACTOR)
        self._known_actors = len(self._pool)
        for _ in range(len(self._free)):
            if self._pool.is_up(self._free[0]) and self._free[0] not in self._returned:
                return True
            self._free.rotate(-1)
        return False

    def collect(self, request: Request, context: Any) -> None:
        """Send a request for steps to the actor that has been free the longest."""
        actor = self._free.popleft()
        jobs = tuple(self._jobs.pop(actor, ()))
        self._pool.send(actor, dataclasses.replace(request, evaluations=jobs), context)

    def complete(self, result: Result, *, was_collecting: bool) -> None:
        """Take note of a delivered result. `was_collecting` says that `collect` asked for it."""
        if result.has_returned:
            self._returned.add(result.actor)
        if result.done and was_collecting:
            self._free.append(result.actor)

    def evaluate(self, job: EvaluationJob) -> None:
        """Spread a job's episodes over the actors."""
        everyone = range(len(self._pool))
        actors = [actor for actor in everyone if self._pool.is_up(actor)] or list(everyone)
        shares = min(len(actors), len(job.seeds))
        for share in range(shares):
            actor = actors[self._jobs_given % len(actors)]
            self._jobs[actor].append(job.with_seeds(job.seeds[share::shares]))
            self._jobs_given += 1
        if self._is_finishing:
            self.finish_evaluations()

    def reassign_evaluations(self) -> None:
        """Take the jobs of actors that are down, as one whose node is lost may never be back."""
        is_up = self._pool.is_up
        stranded = [actor for actor in self._jobs if self._is_finishing or not is_up(actor)]
        if stranded and any(map(is_up, range(len(self._pool)))):
            for job in [job for actor in stranded for job in self._jobs.pop(actor)]:
                self.evaluate(job)

    def finish_evaluations(self) -> None:
        """Have all evaluations played now, as no more steps will be asked for."""
        self._is_finishing = True
        for actor in filter(self._pool.is_up, range(len(self._pool))):
            jobs = tuple(self._jobs.pop(actor, ()))
            self._pool.send(actor, Request(evaluations=jobs, finish_evaluations=True))
