"""Averages what happens between two progress reports."""

import collections
import time

_RATE_SECONDS = 0.5


class Meter:
    def __init__(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: dict[str, int] = collections.defaultdict(int)
        self._events: dict[str, float] = collections.defaultdict(float)
        self._counting_since = time.monotonic()

    def average(self, name: str, total: float, count: int = 1) -> None:
        self._sums[name] += total
        self._counts[name] += count

    def count(self, name: str, events: float) -> None:
        self._events[name] += events

    def take(self, *, last: bool) -> dict[str, float]:
        """The averages since the last call, and the rates if they span enough time."""
        scalars = {name: total / self._counts[name] for name, total in self._sums.items()}
        self._sums.clear()
        self._counts.clear()
        seconds = time.monotonic() - self._counting_since
        if seconds >= _RATE_SECONDS or (last and seconds > 0):
            scalars |= {name: events / seconds for name, events in self._events.items()}
            self._events = collections.defaultdict(float, dict.fromkeys(self._events, 0))
            self._counting_since += seconds
        return scalars
