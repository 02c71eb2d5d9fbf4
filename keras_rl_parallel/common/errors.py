"""The errors that a run raises, and how a user's own traceback is shown.

A bad argument raises `ValueError` or `TypeError` before any process starts. A cluster that cannot
be joined, or is gone, raises `ConnectionError`, and a missing optional package `ImportError`.
"""

import importlib
import traceback
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent.parent


class EnvError(RuntimeError):
    """An env cannot be made, or keeps failing. The message holds the env's own traceback."""


class DivergenceError(RuntimeError):
    """A loss or a weight is no longer finite. The agent keeps its last finite weights."""


class RunError(RuntimeError):
    """A run folder or a file cannot be used, or a sweep's trials cannot run."""


def newer_format(path: object) -> RunError:
    return RunError(f"{path} was written by a newer keras_rl_parallel. Upgrade to use it.")


def users_traceback(error: BaseException) -> str:
    """Format `error` without this package's frames, which would only hide the cause."""
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [
            frame
            for frame in link.stack
            if _PACKAGE not in Path(frame.filename).parents
            and not frame.filename.startswith("<frozen importlib")
        ]
        link = link.__cause__ or link.__context__
    return "".join(report.format()).rstrip()


def require(module: str, purpose: str, packages: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{purpose} needs {error.name}, which is not installed. Run: pip install {packages}"
        ) from None
