"""Decides whether several actors' calls may be interleaved, and keeps them apart where not."""

import collections
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_rl_parallel.actors.messages import Call
from keras_rl_parallel.handwritten import nesting
from keras_rl_parallel.handwritten.code_reach import Reach
from keras_rl_parallel.handwritten.parts import attributes

LONGEST_WINDOW = 32  # A deque of no more items holds the latest steps, as for returns of n steps.
_DRAWS = {"sample", "choice", "choices", "randint", "integers", "randrange"}
_REMOVALS = {"pop", "popleft", "clear"}
_OF_UPDATES = re.compile("target|update|sync", re.IGNORECASE)
_IN_TURN = ("method", "save", "set", "counts", "begin", "end")


def may_ignore_order(agent: Any, reach: Reach) -> bool:
    """Whether the learner methods sample at random, with no sign of relating a step to the last.

    Such signs are a window of steps, a list or an index that starts again, a kept value, and an
    argument that is dropped, as the next state is by a replay that reads it from the next row.
    """
    used = [(place[-1], value) for place, value in attributes(agent) if place[-1] in reach.names]
    windows = (it.maxlen for _, it in used if isinstance(it, collections.deque) and it.maxlen)
    numbers = {name for name, it in used if isinstance(it, int | float | np.number)}
    kept = reach.attributes_set() - numbers
    restarts = [name for name in reach.attributes_set(to_zero=True) if not _OF_UPDATES.search(name)]
    removes = reach.names & _REMOVALS or any(
        x.opname == "DELETE_SUBSCR" for x in reach.instructions
    )
    has_window = min(windows, default=LONGEST_WINDOW + 1) <= LONGEST_WINDOW
    has_sign = kept or restarts or removes or has_window or reach.ignores_an_argument
    return bool(reach.names & _DRAWS) and not has_sign


def has_both_states(arguments: Any) -> bool:
    """Whether a call's largest array comes twice, as a state and the next one do."""
    leaves = nesting.flattened(arguments)
    leaves += [it for leaf in leaves for it in getattr(leaf, "__dict__", {}).values()]
    sizes = sorted(np.size(leaf) for leaf in leaves if getattr(leaf, "ndim", 0))
    return len(sizes) > 1 and sizes[-1] == sizes[-2]


class Turns:
    """Puts the actors' calls in an order in which no episode is interrupted.

    An actor that needs a result sends a part of its episode early, after a call "begin". The
    others' calls then wait for its "end".
    """

    def __init__(self) -> None:
        self._waiting: dict[int, collections.deque[Call]] = collections.defaultdict(
            collections.deque
        )
        self._holder: int | None = None

    def due(self, actor: int, calls: tuple[Call, ...]) -> Iterator[Call]:
        for call in calls:
            if call.name not in _IN_TURN:
                yield call
                continue
            self._waiting[actor].append(call)
            if self._holder in (None, actor):
                yield from self._take(actor, self._waiting[actor])
        while queue := self._next_queue():
            yield from self._take(*queue)

    def give_up(self, actor: int) -> None:
        """For an actor that has failed."""
        self._waiting[actor].append(Call("end", b""))

    def _next_queue(self) -> tuple[int, collections.deque[Call]] | None:
        free = ((n, calls) for n, calls in self._waiting.items() if self._holder in (None, n))
        return next((each for each in free if each[1]), None)

    def _take(self, actor: int, calls: collections.deque[Call]) -> Iterator[Call]:
        while calls:
            if (call := calls.popleft()).name in ("begin", "end"):
                self._holder = actor if call.name == "begin" else None
            else:
                yield call
