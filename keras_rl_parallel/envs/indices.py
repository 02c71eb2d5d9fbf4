"""Hands each live copy of an env a number of its own, for ports and profiles."""

import itertools
import threading

_lock = threading.Lock()
_taken: set[int] = set()


class IndexLease:
    """The numbers that one pool or probe holds. They are the lowest that nobody else does."""

    def __init__(self) -> None:
        self._held: list[int] = []

    def take(self, count: int) -> tuple[int, ...]:
        with _lock:
            free = (index for index in itertools.count() if index not in _taken)
            indices = tuple(itertools.islice(free, count))
            _taken.update(indices)
        self._held.extend(indices)
        return indices

    def release(self) -> None:
        with _lock:
            _taken.difference_update(self._held)
        self._held.clear()
