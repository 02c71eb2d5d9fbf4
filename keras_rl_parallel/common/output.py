"""Standard output that may close, as with `| head` or a closed terminal, without ending a run."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any


class _Forgiving:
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
def forgiving_output() -> Iterator[None]:
    """Within the block, what cannot be printed is dropped, whoever prints it."""
    with contextlib.ExitStack() as undo:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is None or getattr(stream, "closed", False):
                setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
            elif not isinstance(stream, _Forgiving):
                setattr(sys, name, forgiving := _Forgiving(stream))
                undo.callback(_put_back, name, forgiving, stream)
        yield


def _put_back(name: str, ours: _Forgiving, stream: Any) -> None:
    ours.flush()
    if getattr(sys, name) is ours:
        setattr(sys, name, stream)
