"""Ctrl-C, SIGTERM and SIGHUP, raised only where the run's state is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from keras_rl_parallel.common.output import forgiving_output


class Terminated(BaseException):
    """SIGTERM or SIGHUP. Not SystemExit yet, which would pass for an env's own call of `exit`."""


_EXCEPTIONS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: Terminated}
if hasattr(signal, "SIGHUP"):  # A closed terminal. Under `nohup` it is ignored, and stays so.
    _EXCEPTIONS[signal.SIGHUP] = Terminated


class Interrupts:
    """A first signal waits for the next `with interrupts:` block; a second is raised at once."""

    def __init__(self) -> None:
        self.count = 0
        self._number = 0
        self._pending: type[BaseException] | None = None
        self._is_allowed = False

    def __enter__(self) -> None:
        self._raise_pending()
        self._is_allowed = True

    def __exit__(self, *exception: object) -> None:
        self._is_allowed = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        earlier = {}
        if threading.current_thread() is threading.main_thread():
            for number in _EXCEPTIONS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    earlier[number] = signal.signal(number, self._handle)
        try:
            with forgiving_output():
                yield
            self._raise_pending()
        except Terminated:
            raise SystemExit(128 + self._number) from None
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: Any) -> None:
        # Schedulers often send SIGTERM more than once, and do not mean "skip the checkpoint".
        if number != signal.SIGINT and self.count:
            return
        self.count, self._number = self.count + 1, number
        self._pending = _EXCEPTIONS[signal.Signals(number)]
        if self._is_allowed or self.count > 1:
            self._is_allowed = False
            self._raise_pending()

    def _raise_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            raise pending
