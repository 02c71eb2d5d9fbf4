"""The table of all requests that a run has open, with its actors and with its learner."""

import collections
import dataclasses
import itertools
from typing import Any, NamedTuple


class Reply(NamedTuple):
    message: Any  # A `Result`, a `Fault`, or the learner's `BlockDone`.
    context: Any = None  # What its request was opened with.


@dataclasses.dataclass
class _Entry:
    actor: int | None
    steps_left: int
    context: Any
    held: list[Any] = dataclasses.field(default_factory=list)
    is_answered: bool = False


class RequestTable:
    """Gives each request an id, and delivers the replies as they come or in a fixed order.

    A run decides only from what it has been delivered. So delivering whole requests in the order
    of their ids is all that it takes to make a run repeat, while actors and learner still overlap.
    """

    def __init__(self, *, ordered: bool) -> None:
        self.steps_in_flight = 0  # Requested, and not delivered yet.
        self._ordered = ordered
        self._ids = itertools.count()
        self._open: dict[int, _Entry] = {}
        self._ready: collections.deque[Any] = collections.deque()

    def open(self, actor: int | None = None, steps: int = 0, context: Any = None) -> int:
        self._open[request_id := next(self._ids)] = _Entry(actor, steps, context)
        self.steps_in_flight += steps
        return request_id

    def unanswered(self, actor: int) -> list[int]:
        return [i for i, each in self._open.items() if each.actor == actor and not each.is_answered]

    def add(self, message: Any) -> None:
        """Take in a reply as it arrives."""
        if message.request_id is None:
            self._ready.append(message)
            return
        entry = self._open[message.request_id]
        entry.is_answered = message.done
        (entry.held if self._ordered else self._ready).append(message)

    def take(self) -> list[Reply]:
        """The replies that are due next, if any."""
        if self._ready:
            return [self._deliver(self._ready.popleft())]
        oldest = next(iter(self._open.values()), None)
        return [*map(self._deliver, oldest.held)] if oldest and oldest.is_answered else []

    def _deliver(self, message: Any) -> Reply:
        if (entry := self._open.get(message.request_id)) is None:
            return Reply(message)
        steps = entry.steps_left if message.done else len(message.chunk or ())
        entry.steps_left -= steps
        self.steps_in_flight -= steps
        if message.done:
            del self._open[message.request_id]
        return Reply(message, entry.context)
