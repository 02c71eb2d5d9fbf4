"""TensorFlow and Keras, loaded quietly on first use.

Modules take `tf` and `keras` from here, so importing them costs nothing.
"""

import contextlib
import functools
import gc
import importlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from keras_rl_parallel.common.machine import OWN_PROCESS_GROUP, usable_cores

_is_forked = False


@contextlib.contextmanager
def suppressed_stderr() -> Iterator[None]:
    """Hide what C++ code prints, unless the block fails or aborts and the text may say why."""
    with contextlib.ExitStack() as undo:
        try:
            # Python writes to a Windows console by calls that fail on a redirected descriptor.
            if os.name == "nt" and os.isatty(2):
                raise OSError
            noise = undo.enter_context(tempfile.TemporaryFile())
            undo.callback(os.close, screen := os.dup(2))
            undo.enter_context(_shown_after_abort(noise))
        except OSError:  # Also with no descriptor 2, or no room for the file.
            noise = None
        if noise is None:
            yield
            return
        _flush_stderr()
        os.dup2(noise.fileno(), 2)
        undo.callback(os.dup2, screen, 2)
        undo.callback(_flush_stderr)
        try:
            yield
        except Exception:
            noise.seek(0)
            os.write(screen, noise.read())
            raise


@contextlib.contextmanager
def _shown_after_abort(file: IO[bytes]) -> Iterator[None]:
    """Starts a process that prints the file if this one dies first, which closes its input."""
    code = "from os import *; read(0, 1) or (lseek(1, 0, 0), write(2, read(1, 1 << 20)))"
    command = [sys.executable, "-I", "-S", "-c", code]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=file, **OWN_PROCESS_GROUP
    ) as child:
        try:
            yield
        finally:
            child.communicate(b"!")


def _flush_stderr() -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.flush()


@contextlib.contextmanager
def suppressed_logging() -> Iterator[None]:
    """Keras logs that .h5 is a legacy format at every save, and TensorFlow is as talkative."""
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, ("absl", "tensorflow")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold one Ctrl-C until the block ends. A half-imported TensorFlow never imports again."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def hold(*_: Any) -> None:
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, handler) is not hold
    if was_interrupted:
        handler(signal.SIGINT, None)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For importing and compiling, whose many objects Python would search again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()  # Both calls together move everything to the oldest generation.
            gc.unfreeze()
            gc.enable()


def check_backend() -> None:
    """Without importing Keras, which fails obscurely if the backend that is set is missing."""
    refuse_forked_tensorflow()
    if is_imported := "keras" in sys.modules:
        backend = sys.modules["keras"].backend.backend()
    else:
        backend = os.environ.get("KERAS_BACKEND") or _backend_in_file()
    if backend != "tensorflow":
        restart = " Keras is already imported, so restart Python or the kernel." * is_imported
        raise ValueError(
            f"Keras is set to use {backend}, but training needs its TensorFlow backend. Set the "
            "environment variable KERAS_BACKEND=tensorflow, or begin with `import os; "
            f'os.environ["KERAS_BACKEND"] = "tensorflow"`.{restart}'
        )


def _backend_in_file() -> str:
    file = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json")
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RuntimeError):
        return json.loads(file.expanduser().read_bytes())["backend"]
    return "tensorflow"


@functools.cache
def load() -> dict[str, Any]:
    check_backend()
    wants_logs = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") in ("0", "1")
    with (
        _uninterrupted(),
        uncollected(),
        contextlib.nullcontext() if wants_logs else suppressed_stderr(),
    ):
        modules = {name: importlib.import_module(name) for name in ("tensorflow", "keras")}
        _configure(modules["tensorflow"])
    return modules


def is_loaded() -> bool:
    return "tensorflow" in sys.modules


def _configure(tensorflow: Any) -> None:
    """Set what can be set only before TensorFlow starts, unless the user already has."""
    config = tensorflow.config
    threads_chosen = (
        config.threading.get_intra_op_parallelism_threads()
        or "TF_NUM_INTRAOP_THREADS" in os.environ
    )
    with contextlib.suppress(RuntimeError):
        if not threads_chosen:
            # TensorFlow ignores a container's limit.
            config.threading.set_intra_op_parallelism_threads(usable_cores())
    # Asked for GPUs by name, TensorFlow would warn every user on Windows that it has none.
    for gpu in (each for each in config.list_physical_devices() if each.device_type == "GPU"):
        with contextlib.suppress(RuntimeError, ValueError):
            config.experimental.set_memory_growth(gpu, True)


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        # Inspection by tools must not cost an import.
        if attribute.startswith("_") and attribute != "__internal__":
            raise AttributeError(attribute)
        return getattr(load()[self._name], attribute)


if TYPE_CHECKING:
    import keras
    import tensorflow as tf
else:
    tf = _LazyModule("tensorflow")
    keras = _LazyModule("keras")

__all__ = ["keras", "tf"]


def _note_fork() -> None:
    """Notice a fork of a process in which TensorFlow has started, as it would hang there."""
    global _is_forked
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    _is_forked |= getattr(context, "_initialized", False)


def refuse_forked_tensorflow() -> None:
    if _is_forked:
        raise RuntimeError(
            "This process is a fork of one that has used TensorFlow, which cannot run in a fork. "
            'Start processes with `multiprocessing.get_context("spawn")`, or use `krp.sweep` to '
            "train several seeds or settings at once."
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
