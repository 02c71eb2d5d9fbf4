"""Hands work to actors, and keeps track of what each still owes."""

import collections
import dataclasses

from keras_rl_parallel.actors.exploration import EpsilonGreedy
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


class Orders:
    def __init__(self, pool: ActorPool, inbox: Inbox, program: Program) -> None:
        self.steps_in_flight = 0
        self._pool = pool
        self._inbox = inbox
        self._program = program
        self._open: dict[int, _OpenOrder] = {}
        self._free: collections.deque[int] = collections.deque()
        self._known_actors = 0
        self._weights_sent: dict[int, Snapshot] = {}
        self._jobs: dict[int, list[EvaluationJob]] = collections.defaultdict(list)
        self._next_evaluator = 0

    def has_free_actor(self) -> bool:
        newcomers = range(self._known_actors, len(self._pool))
        self._free.extend([*newcomers] * _ORDERS_PER_ACTOR)
        self._known_actors = len(self._pool)
        return bool(self._free)

    def collect(self, steps: int, weights: Snapshot, exploration: EpsilonGreedy) -> None:
        """Give an order to the actor that has been free the longest."""
        actor = self._free.popleft()
        is_new = self._weights_sent.get(actor) is not weights
        self._weights_sent[actor] = weights
        ticket = self._inbox.new_ticket()
        self._open[ticket] = _OpenOrder(steps, weights)
        self.steps_in_flight += steps
        policy = self._policy(weights) if is_new else None
        jobs = tuple(self._jobs.pop(actor, ()))
        self._pool.send(actor, Order(ticket, steps, policy, exploration, jobs))

    def evaluate(self, number: int, weights: Snapshot, seeds: range, cap: int) -> None:
        """Spread an evaluation's episodes over the actors. They leave with the next orders."""
        shares = min(len(self._pool), len(seeds))
        for share in range(shares):
            own = tuple(seeds[share::shares])
            job = EvaluationJob(number, self._policy(weights), EpsilonGreedy(), own, cap)
            self._jobs[self._next_evaluator].append(job)
            self._next_evaluator = (self._next_evaluator + 1) % len(self._pool)

    def finish_evaluations(self) -> None:
        for actor in range(len(self._pool)):
            jobs = tuple(self._jobs.pop(actor, ()))
            order = Order(self._inbox.new_ticket(), evaluations=jobs, finish_evaluations=True)
            self._pool.send(actor, order)

    def halt(self) -> None:
        for actor in range(len(self._pool)):
            self._pool.send(actor, Halt())

    def settle(self, report: Report) -> Snapshot | None:
        """Book a report. Return the weights that its steps were taken with."""
        if report.ticket not in self._open:
            return None
        order = self._open[report.ticket]
        settled = order.steps_left if report.done else len(report.chunk or ())
        order.steps_left -= settled
        self.steps_in_flight -= settled
        if report.done:
            del self._open[report.ticket]
            self._free.append(report.actor)
        return order.weights

    def _policy(self, weights: Snapshot) -> Policy:
        return Policy(self._program, weights.weights[: self._program.weight_count])
