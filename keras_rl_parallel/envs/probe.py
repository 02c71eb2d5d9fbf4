"""Makes and closes the copy of an env from which the calling process reads its spaces.

It is made in the calling thread if that is the main one, as some envs work in no other, and a
signal ends a call that hangs. Other threads take no signals, so they leave both calls to a helper.
"""

import contextlib
import functools
import queue
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import psutil

from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.common.user_code import is_users_file
from keras_rl_parallel.envs.checked import CheckedEnv

# For each try: the seconds that it gets, and the pause after it has failed.
_TRIES = ((120.0, 0.1), (480.0, 0.5), (1800.0, 0.0))
_REPEAT_SECONDS = 0.1


class _TooSlow(BaseException):
    """Not an Exception, which the env's own handlers might swallow."""


@contextlib.contextmanager
def probe_of(make: Callable[[], CheckedEnv], name: str) -> Iterator[CheckedEnv]:
    """A flaky env gets three tries. A `close` that fails or hangs is only a warning."""
    children = set(psutil.Process().children())
    for seconds, pause in _TRIES:
        caller = (
            _MainThread() if threading.current_thread() is threading.main_thread() else _Helper()
        )
        on_hang = functools.partial(_warn_of_hang, name, seconds)
        try:
            env = caller.call(make, seconds, on_hang)
            break
        except BaseException as error:
            caller.end()
            if isinstance(error, _TooSlow):
                _kill_children(children)
                error = EnvError(f"Making the env {name} hung each time, last for {seconds:.0f} s.")
            if not (pause and isinstance(error, EnvError)):
                raise error from None
        time.sleep(pause)
    try:
        yield env
    finally:
        try:
            caller.call(env.close, CLOSE_SECONDS, lambda thread: None)
        except EnvError as error:
            warnings.warn(str(error), stacklevel=1)
        except _TooSlow:
            _kill_children(children)
            warnings.warn(
                f"The env's `close` had not returned after {CLOSE_SECONDS:.0f} s, so it was "
                "abandoned and the processes that the env started were killed.",
                stacklevel=1,
            )
        finally:
            caller.end()


class _MainThread:
    def call(self, function: Callable[[], Any], seconds: float, on_hang: Any) -> Any:
        number = getattr(signal, "SIGALRM", signal.SIGINT)  # Only Ctrl-C wakes a sleep on Windows.
        is_over, is_late, thread = threading.Event(), threading.Event(), threading.current_thread()

        def ring(*arguments: Any) -> None:
            if is_late.is_set() and not is_over.is_set():
                raise _TooSlow
            if callable(earlier) and not is_late.is_set():
                earlier(*arguments)

        def watch() -> None:
            if is_over.wait(seconds):
                return
            with contextlib.suppress(Warning):  # If the user has made warnings errors.
                on_hang(thread)
            is_late.set()
            while not is_over.wait(_REPEAT_SECONDS):
                if hasattr(signal, "pthread_kill"):
                    signal.pthread_kill(thread.ident or 0, number)
                else:
                    signal.raise_signal(number)

        earlier = signal.signal(number, ring)
        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            return function()
        finally:
            is_over.set()
            watcher.join()
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def end(self) -> None:
        pass


class _Helper:
    """A daemon thread, which is abandoned if it hangs."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], Any], seconds: float, on_hang: Any) -> Any:
        self._calls.put((function, result := Future[Any]()))
        try:
            result.exception(seconds)
        except TimeoutError:
            on_hang(self._thread)
            raise _TooSlow from None
        return result.result()

    def end(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for function, result in iter(self._calls.get, None):
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)


def _warn_of_hang(name: str, seconds: float, thread: threading.Thread) -> None:
    stack = traceback.extract_stack(sys._current_frames().get(thread.ident or 0))
    where = "".join(traceback.format_list([f for f in stack if is_users_file(f.filename)][-1:]))
    warnings.warn(
        f"Making the env {name} has not finished after {seconds:.0f} s, so that try is "
        f"abandoned. A further one gets longer. It was at:\n\n{where}",
        stacklevel=1,
    )


def _kill_children(earlier: set[psutil.Process]) -> None:
    for child in set(psutil.Process().children()) - earlier:
        with contextlib.suppress(psutil.Error):
            for process in [*child.children(recursive=True), child]:
                process.kill()
            child.wait(1)
