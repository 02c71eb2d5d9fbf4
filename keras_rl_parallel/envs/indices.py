"""Hands each live copy of an env a number of its own, for ports and profiles."""

import itertools
import threading
from collections.abc import Callable, Sequence

_lock = threading.Lock()
_taken: set[int] = set()
_granted: list[int] = []
_ask: Callable[[int], Sequence[int]] | None = None


def draw_from(ask: Callable[[int], Sequence[int]]) -> None:
    """Use only numbers that another process grants, so that its other workers get others."""
    global _ask
    _ask = ask


class IndexLease:
    """The numbers that one pool or probe holds. They are the lowest that nobody else does."""

    def __init__(self) -> None:
        self._held: list[int] = []

    def take(self, count: int) -> tuple[int, ...]:
        with _lock:
            if _ask and (lacking := len(_taken) + count - len(_granted)) > 0:
                _granted.extend(_ask(lacking))
            numbers = sorted(_granted) if _ask else itertools.count()
            indices = tuple(itertools.islice((n for n in numbers if n not in _taken), count))
            _taken.update(indices)
        self._held.extend(indices)
        return indices

    def release(self) -> None:
        # No lock: the garbage collector may call this in the middle of `take`.
        _taken.difference_update(self._held)
        self._held.clear()
