"""Hands work to actors, and keeps track of what each still owes."""

import collections
import dataclasses
from collections.abc import Iterable

from keras_rl_parallel.actors.exploration import Exploration
from keras_rl_parallel.actors.messages import EvaluationJob, Halt, Order, Report
from keras_rl_parallel.actors.policy import Policy, Program
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.training.inbox import Inbox

# One to work on and one in hand, so that an actor never waits for a round trip.
_ORDERS_PER_ACTOR = 2


@dataclasses.dataclass
class _OpenOrder:
    steps_left: int
    weights: Snapshot
    is_random: bool
    is_head_start: bool = False


class Orders:
    def __init__(
        self, pool: ActorPool, inbox: Inbox, program: Program, greedy: Exploration
    ) -> None:
        self.steps_in_flight = 0
        self._pool = pool
        self._inbox = inbox
        self._program = program
        self._greedy = greedy
        self._open: dict[int, _OpenOrder] = {}
        self._free: collections.deque[int] = collections.deque()
        self._known_actors = 0
        self._weights_sent: dict[int, Snapshot] = {}
        self._jobs: dict[int, list[EvaluationJob]] = collections.defaultdict(list)
        self._evaluations_given = 0
        self._is_finishing = False
        self._returned: set[int] = set()
        self._policies: collections.deque[tuple[Snapshot, Policy]] = collections.deque(maxlen=2)

    @property
    def have_all_returned(self) -> bool:
        """Whether every actor's script is over."""
        return len(self._returned) == len(self._pool)

    def has_free_actor(self) -> bool:
        newcomers = range(self._known_actors, len(self._pool))
        self._free.extend([*newcomers] * _ORDERS_PER_ACTOR)
        self._known_actors = len(self._pool)
        for _ in range(len(self._free)):
            if self._pool.is_up(self._free[0]) and self._free[0] not in self._returned:
                return True
            self._free.rotate(-1)
        return False

    def collect(
        self, steps: int, first_step: int, weights: Snapshot, exploration: Exploration
    ) -> None:
        """Give an order to the actor that has been free the longest."""
        actor = self._free.popleft()
        is_new = self._weights_sent.get(actor) is not weights
        self._weights_sent[actor] = weights
        ticket = self._inbox.new_ticket()
        self._open[ticket] = _OpenOrder(steps, weights, exploration.is_uniform)
        self.steps_in_flight += steps
        policy = self._policy(weights) if is_new else None
        jobs = tuple(self._jobs.pop(actor, ()))
        self._pool.send(
            actor, Order(ticket, steps, policy, exploration, jobs, first_step=first_step)
        )

    def adopt(self, head_start: Iterable[Order], weights: Snapshot) -> None:
        for order in head_start:
            self._open[order.ticket] = _OpenOrder(
                order.steps, weights, is_random=True, is_head_start=True
            )
            self.steps_in_flight += order.steps

    def is_head_start(self, report: Report) -> bool:
        return report.ticket in self._open and self._open[report.ticket].is_head_start

    def is_random(self, report: Report) -> bool:
        return report.ticket in self._open and self._open[report.ticket].is_random

    def evaluate(
        self,
        number: int,
        weights: Snapshot,
        seeds: range,
        cap: int,
        exploration: Exploration | None,
    ) -> None:
        """Spread an evaluation's episodes over the actors. They leave with the next orders."""
        policy = self._policy(weights)
        self.assign(EvaluationJob(number, policy, exploration or self._greedy, tuple(seeds), cap))

    def assign(self, job: EvaluationJob) -> None:
        everyone = range(len(self._pool))
        actors = [actor for actor in everyone if self._pool.is_up(actor)] or list(everyone)
        shares = min(len(actors), len(job.seeds))
        for share in range(shares):
            actor = actors[self._evaluations_given % len(actors)]
            self._jobs[actor].append(job.with_seeds(job.seeds[share::shares]))
            self._evaluations_given += 1
        if self._is_finishing:
            self.finish_evaluations()

    def pass_on_evaluations(self) -> None:
        """From actors that are down, as one whose node is lost may never be back."""
        is_up = self._pool.is_up
        stranded = [actor for actor in self._jobs if self._is_finishing or not is_up(actor)]
        if stranded and any(map(is_up, range(len(self._pool)))):
            for job in [job for actor in stranded for job in self._jobs.pop(actor)]:
                self.assign(job)

    def finish_evaluations(self) -> None:
        self._is_finishing = True
        for actor in filter(self._pool.is_up, range(len(self._pool))):
            jobs = tuple(self._jobs.pop(actor, ()))
            order = Order(self._inbox.new_ticket(), evaluations=jobs, finish_evaluations=True)
            self._pool.send(actor, order)

    def halt(self) -> None:
        for actor in range(len(self._pool)):
            self._pool.send(actor, Halt())

    def settle(self, report: Report) -> Snapshot | None:
        """Book a report. Return the weights that its steps were taken with."""
        if report.has_returned:
            self._returned.add(report.actor)
        if report.ticket not in self._open:
            return None
        order = self._open[report.ticket]
        settled = order.steps_left if report.done else len(report.chunk or ())
        order.steps_left -= settled
        self.steps_in_flight -= settled
        if report.done:
            del self._open[report.ticket]
            self._free += [] if order.is_head_start else [report.actor]
        return order.weights

    def _policy(self, weights: Snapshot) -> Policy:
        """The same object for the same weights, by which a cluster knows to send them once."""
        for snapshot, policy in self._policies:  # Those that act, and those being evaluated.
            if snapshot is weights:
                return policy
        policy = Policy(self._program, weights.weights[: self._program.weight_count])
        self._policies.append((weights, policy))
        return policy
