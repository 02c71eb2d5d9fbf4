"""Output of a notebook's cell that changes in place. It needs no widgets."""

import importlib
import sys
import time
from collections.abc import Callable
from typing import Any

_LONGEST_SHARE = 0.05  # Of the run's time, for drawing.


def is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


class Panel:
    """It appears below what the cell has printed when it is first shown."""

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
