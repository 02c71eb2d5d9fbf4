"""One call of `fit` or `sweep`: its signals, its lock on the folder, and how it ends."""

import contextlib
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from keras_rl_parallel.common.console import ignoring_output_errors
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.io.run_lock import RunLock
from keras_rl_parallel.runtime import process_tree
from keras_rl_parallel.runtime.process_tree import await_process_tree


class Terminated(BaseException):
    """SIGTERM or SIGHUP. Not SystemExit yet, which would pass for an env's own call of `exit`."""


_EXCEPTIONS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: Terminated}
if hasattr(signal, "SIGHUP"):  # A closed terminal. Under `nohup` it is ignored, and stays so.
    _EXCEPTIONS[signal.SIGHUP] = Terminated
if sys.platform == "win32":  # Ctrl-Break, which is also how a program there asks another to end.
    _EXCEPTIONS[signal.SIGBREAK] = Terminated


class Interrupts:
    """Raises Ctrl-C, SIGTERM and SIGHUP only where the run's state is whole.

    A first signal waits for the next `with interrupts:` block; a second is raised at once.
    """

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
            with ignoring_output_errors():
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


class Stopped(Exception):
    """`krp stop` or a sweep's callback has ended the session. The message is the reason."""


class Session:
    """Holds a folder while a run or a sweep works in it, and records why that work ended.

    Attributes:
        marker: Is inherited by every process that the session starts, by which those are found.
    """

    def __init__(self) -> None:
        self.interrupts = Interrupts()
        self.marker = uuid.uuid4().hex
        self.stop_reason: str | None = None
        self.error: BaseException | None = None
        self._lock: RunLock | None = None
        self._was_cut_short = False

    @contextlib.contextmanager
    def locked(
        self,
        folder: RunFolder,
        status: Callable[[], dict[str, Any]],
        marker_variable: str = process_tree.MARKER,
        seconds_for_leftovers: float = 0.0,
    ) -> Iterator[None]:
        """Lock the folder. A dead session's processes get so long to end, as they hold ports."""
        self._lock = lock = RunLock(folder, self.marker, status)
        try:
            with self.recording_end():
                marker = str(lock.predecessor.get("marker"))
                if lock.predecessor.get("state") == "dead" and len(marker) == len(self.marker):
                    with self.interrupts:
                        await_process_tree(marker_variable, marker, seconds_for_leftovers)
                yield
        finally:
            if isinstance(error := self.error, Exception):
                lock.release("failed", f"{type(error).__name__}: {error}")
            else:
                lock.release("stopped" if self._was_cut_short else "finished", None)

    @contextlib.contextmanager
    def recording_end(self) -> Iterator[None]:
        """Set `stop_reason` and `error` from whatever ends the block. `Stopped` goes no further."""
        try:
            yield
        except Stopped as stop:
            self.stop_reason, self._was_cut_short = str(stop), True
        except BaseException as raised:
            reasons = {KeyboardInterrupt: "interrupted", Terminated: "terminated"}
            self.stop_reason, self._was_cut_short = reasons.get(type(raised), "error"), True
            self.error = raised if self.stop_reason == "error" else None
            raise

    def check_for_stop(self) -> None:
        if self._lock and self._lock.stop_requested:
            raise Stopped("stopped")
