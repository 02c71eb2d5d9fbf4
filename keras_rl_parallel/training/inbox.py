"""Delivers the replies of actors and the learner: as they come, or in a fixed order."""

import collections
import itertools

from keras_rl_parallel.actors.messages import Fault, Report
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.learner.thread import BlockDone

Reply = Report | BlockDone | Fault


class Inbox:
    """Every order and block takes a ticket, which its replies carry.

    A run decides only from what it has been delivered. So delivering whole tickets in the order
    of issue is all it takes to make a run repeat, while actors and learner still overlap.
    """

    def __init__(self, pool: ActorPool, *, ordered: bool) -> None:
        self._pool = pool
        self._ordered = ordered
        self._tickets = itertools.count()
        self._next_due = 0
        self._held: dict[int | None, list[Reply]] = collections.defaultdict(list)

    def new_ticket(self) -> int:
        return next(self._tickets)

    def take(self) -> list[Reply]:
        """The next replies, or none if the wait is long."""
        if due := self._take_due():
            return due
        event = self._pool.receive()
        if isinstance(event, Exception):
            raise event
        if not isinstance(event, Reply):
            return []
        if not self._ordered:
            return [event]
        # A fault queues up too, or it would overtake the steps that came before it.
        ticket = self.new_ticket() if isinstance(event, Fault) else event.ticket
        self._held[ticket].append(event)
        return self._take_due()

    def _take_due(self) -> list[Reply]:
        replies = self._held.get(self._next_due)
        if not replies or not (isinstance(replies[-1], Fault) or replies[-1].done):
            return []
        self._next_due += 1
        return self._held.pop(self._next_due - 1)
