"""The errors that a run raises, and how a user's own traceback is shown."""

import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


class EnvError(RuntimeError):
    """An env failed or broke its contract. The message holds the env's own traceback."""


class DivergenceError(RuntimeError):
    """A loss or a weight is no longer finite."""


class RunError(RuntimeError):
    """A run folder or a file cannot be used."""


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
