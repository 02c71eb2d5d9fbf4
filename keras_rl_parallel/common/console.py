"""What a run prints: lasting lines, a progress line, and output that changes in a notebook."""

import collections
import contextlib
import errno
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from keras_rl_parallel.common.text import duration, tag

_SECONDS_BETWEEN_DRAWINGS = 0.1
_SECONDS_BETWEEN_LINES = 5.0
_LONGEST_BETWEEN_LINES = 60.0
_RATE_WINDOW_SECONDS = 30.0
_LONGEST_SHARE = 0.05  # Of the run's time, for drawing.


def say(text: str) -> None:
    print(_encodable(text), flush=True)


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class ProgressLine:
    """Progress with time left: a bar on a terminal or in a notebook, and else plain lines."""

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
        """Print a lasting line, above the bar."""
        if self._bar:
            self._bar.console.out(_encodable(text), highlight=False)
        else:
            say(text)

    def update(self, fraction: float, count: int, text: str, activity: str = "") -> None:
        """An `activity` takes the place of the rate and the time left."""
        now = time.monotonic()
        if not self._is_complete:
            self._last_pace = self._pace(now, fraction, count)
        self._is_complete = fraction >= 1
        status = f"{text}, {activity or self._last_pace}"
        if self._panel:
            bar = tag("progress", value=f"{fraction:.3f}", style="width: 16em; margin-right: 1em")
            words = f"{fraction:.0%} {status}"
            self._shown = {"text/html": tag("div", bar, words), "text/plain": words}
            self._panel.show(self._shown.copy)
            return
        if self._wants_bar:
            self._bar = self._bar or _new_bar()
            self._bar.update(self._bar.task_ids[0], completed=fraction, description=status)
            if now - self._printed_at >= _SECONDS_BETWEEN_DRAWINGS:
                self._printed_at = now
                self._bar.refresh()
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
            self._bar.stop()
            self._bar = None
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
        window = min(_RATE_WINDOW_SECONDS, (now - self._started) / 2)
        while len(marks) > 2 and now - marks[1][0] > window and marks[1][1] < fraction:
            marks.popleft()
        then, earlier_fraction, earlier_count = marks[0]
        seconds = max(now - then, 1e-9)
        rate = (count - earlier_count) / seconds
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        gained = fraction - earlier_fraction
        left = duration((1 - fraction) * seconds / gained) if gained else "?"
        return f"{speed} {self._unit}/s, {left} left"


def _new_bar() -> Any:
    """rich is imported on first use, as actors on a cluster's nodes import this module too."""
    from rich import progress, table

    share = progress.TaskProgressColumn(table_column=table.Column(min_width=4, no_wrap=True))
    words = progress.TextColumn("{task.description}", markup=False)
    # Redirected, what the user prints would be read as markup, and wrapped.
    plain = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    bar = progress.Progress(share, progress.BarColumn(None), words, **plain)  # type: ignore[arg-type]
    bar.add_task("", total=1.0)
    bar.start()
    bar.console.show_cursor()  # Or a killed run would leave it hidden.
    return bar


def is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


class Panel:
    """Output of a notebook's cell that changes in place, below what it has printed so far."""

    def __init__(self, seconds_apart: float) -> None:
        self._seconds_apart = seconds_apart
        self._handle: Any = None
        self._due_at = 0.0

    def show(self, draw: Callable[[], dict[str, str]], *, force: bool = False) -> None:
        """`draw` gives the content by media type, and is called only if an update is due."""
        if (started := time.monotonic()) < self._due_at and not force:
            return
        if self._handle is None:
            sys.stdout.flush()
            display = importlib.import_module("IPython.display").display
            self._handle = display(draw(), raw=True, display_id=True)
        else:
            self._handle.update(draw(), raw=True)
        cost = time.monotonic() - started
        self._due_at = started + max(self._seconds_apart, cost / _LONGEST_SHARE)


class _SafeStream:
    """A stream that may close, as with `| head` or a closed terminal, without ending a run."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._or_discard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._or_discard():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _or_discard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno != errno.ENOSPC:  # For good, or Python's own flush at exit would fail.
                with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def ignoring_output_errors() -> Iterator[None]:
    """Within the block, what cannot be printed is dropped, whoever prints it."""
    with contextlib.ExitStack() as undo:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is None or getattr(stream, "closed", False):
                setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
            elif not isinstance(stream, _SafeStream):
                setattr(sys, name, safe := _SafeStream(stream))
                undo.callback(_put_back, name, safe, stream)
        yield


def _put_back(name: str, ours: _SafeStream, stream: Any) -> None:
    ours.flush()
    if getattr(sys, name) is ours:
        setattr(sys, name, stream)
