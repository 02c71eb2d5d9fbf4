"""Closes the copy of an env that the calling process makes to read its spaces."""

import contextlib
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import psutil

from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.envs.checked import CheckedEnv


class _TooSlow(BaseException):
    """Not an Exception, which the env's own handlers might swallow."""


def own_children() -> set[psutil.Process]:
    return set(psutil.Process().children())


def close_probe(env: CheckedEnv, earlier_children: set[psutil.Process]) -> None:
    """A `close` that fails or hangs is only a warning, as actors will survive it too."""
    try:
        with _alarm_after(CLOSE_SECONDS):
            env.close()
    except EnvError as error:
        warnings.warn(str(error), stacklevel=1)
    except _TooSlow:
        for child in own_children() - earlier_children:
            with contextlib.suppress(psutil.Error):
                for process in [*child.children(recursive=True), child]:
                    process.kill()
                child.wait(1)
        warnings.warn(
            f"The env's `close` had not returned after {CLOSE_SECONDS:.0f} s, so it was abandoned "
            "and the processes that the env started were killed.",
            stacklevel=1,
        )


@contextlib.contextmanager
def _alarm_after(seconds: float) -> Iterator[None]:
    """A signal, because many envs may be used only from the thread that made them."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGALRM"):
        yield
        return

    def ring(*_: Any) -> None:
        raise _TooSlow

    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
