"""Progress with time left: a bar on a terminal or in a notebook, and plain lines anywhere else."""

import collections
import functools
import sys
import threading
import time
from typing import Any

from keras_rl_parallel.common.markup import tag
from keras_rl_parallel.common.notebook import Panel, is_in_notebook

_SECONDS_BETWEEN_LINES = 5.0
_LONGEST_BETWEEN_LINES = 60.0
_RATE_WINDOW_SECONDS = 30.0


class ProgressLine:
    def __init__(self, *, bar: bool, unit: str = "steps") -> None:
        self._panel = Panel(0.4) if bar and is_in_notebook() else None
        self._shown: dict[str, str] = {}
        self._wants_bar = bar and bool(sys.stdout) and sys.stdout.isatty()
        self._unit = unit
        self._bar: Any = None
        self._started = self._printed_at = time.monotonic()
        self._unprinted = self._last_pace = ""
        self._is_complete = False
        self._marks = collections.deque[tuple[float, float, int]]()

    def say(self, text: str) -> None:
        """Print a lasting line."""
        encoding = sys.stdout.encoding or "utf-8"
        _tqdm().write(text.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)
        sys.stdout.flush()

    def update(self, fraction: float, count: int, text: str, note: str = "") -> None:
        """A `note` takes the place of the rate and the time left."""
        now = time.monotonic()
        if not self._is_complete:
            self._last_pace = self._pace(now, fraction, count)
        self._is_complete = fraction >= 1
        status = f"{text}, {note or self._last_pace}"
        if self._panel:
            bar = tag("progress", value=f"{fraction:.3f}", style="width: 16em; margin-right: 1em")
            words = f"{fraction:.0%} {status}"
            self._shown = {"text/html": tag("div", bar, words), "text/plain": words}
            self._panel.show(self._shown.copy)
            return
        if self._wants_bar:
            if self._bar is None:
                self._bar = _tqdm()(
                    total=1.0,
                    file=sys.stdout,
                    dynamic_ncols=True,
                    miniters=0,
                    bar_format="{percentage:3.0f}%|{bar}| {desc}",
                )
            self._bar.set_description_str(status, refresh=False)
            self._bar.n = fraction
            self._bar.update(0)
            return
        self._unprinted = f"{fraction:4.0%} {status}"
        # Lines grow rarer, so that a run of days leaves a log that can be read.
        gap = min(max(_SECONDS_BETWEEN_LINES, (now - self._started) / 10), _LONGEST_BETWEEN_LINES)
        if now - self._printed_at >= gap:
            self._print(now)

    def close(self) -> None:
        if self._panel and self._shown:
            self._panel.show(self._shown.copy, force=True)
        elif self._bar is not None:
            self._bar.close()
        elif self._unprinted:
            self._print(time.monotonic())

    def _print(self, now: float) -> None:
        self.say(self._unprinted)
        self._printed_at, self._unprinted = now, ""

    def _pace(self, now: float, fraction: float, count: int) -> str:
        marks = self._marks
        if not marks or fraction > marks[-1][1] or count > marks[-1][2]:
            marks.append((now, fraction, count))
        # Recent progress only: start-up says nothing about the time left.
        horizon = min(_RATE_WINDOW_SECONDS, (now - self._started) / 2)
        while len(marks) > 2 and now - marks[1][0] > horizon and marks[1][1] < fraction:
            marks.popleft()
        then, earlier_fraction, earlier_count = marks[0]
        seconds = max(now - then, 1e-9)
        rate = (count - earlier_count) / seconds
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        gained = fraction - earlier_fraction
        left = _tqdm().format_interval((1 - fraction) * seconds / gained) if gained else "?"
        return f"{speed} {self._unit}/s, {left} left"


@functools.cache
def _tqdm() -> Any:
    """On first use: a drop-in class imports this module on a cluster's nodes too, which lack it."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        pass

    # tqdm's own lock is multiprocessing's, which leaves a helper process behind wherever fork is
    # not the default: on macOS, and from Python 3.14.
    Bar.set_lock(threading.RLock())
    return Bar
