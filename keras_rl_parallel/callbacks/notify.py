"""The callback that sends word of a run's end."""

import contextlib
import importlib.util
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, RunInfo, SweepInfo
from keras_rl_parallel.callbacks.display import closing_lines
from keras_rl_parallel.callbacks.plots import curve_as_png
from keras_rl_parallel.common.errors import users_traceback

_INSTALL = 'Install the `notify` extra: pip install "path/to/clone[notify]"'
_LONGEST_ERROR = 3000


class Notification(str):
    """The report's text. `curve` is the learning curve as a PNG, if it could be drawn."""

    failed: bool
    curve: bytes | None


class Notify(BuiltInCallback):
    """Reports the end or the failure of a run or a sweep. A failure to report is only a warning.

    Args:
        target: An Apprise URL, which is never shown, logged or stored, or a function that takes
            the report's text. That text also has `failed` and `curve`.
    """

    def __init__(self, target: str | Callable[[Notification], object]) -> None:
        if not (callable(target) or isinstance(target, str)):
            raise TypeError(
                "Expected `target` to be a function or an Apprise URL. "
                f"Received a {type(target).__name__}."
            )
        self._send = target if callable(target) else _apprise_sender(target)

    def on_train_end(self, logs: Logs) -> None:
        try:
            self._send(self._report(logs))
        except Exception as error:
            # Only its type: the message may quote the URL.
            warnings.warn(f"The notification was not sent ({type(error).__name__}).", stacklevel=1)

    @property
    def suits_sweeps(self) -> bool:
        return True

    def _report(self, logs: Logs) -> Notification:
        error, run = logs["error"], cast(RunInfo | SweepInfo, self.run_info)
        lines = [f"{run.title} {'failed' if error else 'ended'}"]
        if isinstance(run, SweepInfo):
            lines, curve = lines + run.summary(), run.picture()
        else:
            history, lines = self.agent.history, lines + closing_lines(run, logs)
            curve = (
                curve_as_png(history) if history.history["step"] or history.evaluations else None
            )
            if restarts := history.restarts:
                lines.append(f"Actors were restarted {restarts:,} times.")
        if error:
            lines += ["", users_traceback(error)[-_LONGEST_ERROR:]]
        report = Notification("\n".join(lines))
        report.failed, report.curve = error is not None, curve
        return report


def _apprise_sender(url: str) -> Callable[[Notification], None]:
    if importlib.util.find_spec("apprise") is None:
        raise ImportError(f"`Notify` needs Apprise to send to a URL. {_INSTALL}")
    import apprise

    with _apprise_muted():
        services = apprise.Apprise()
        if not services.add(url.strip()):
            raise ValueError(
                "Apprise does not recognise the URL given to `Notify` (not shown, as it may hold "
                "a password). Expected one like mailto://user:password@example.com."
            )

    def send(report: Notification) -> None:
        with tempfile.TemporaryDirectory() as folder, _apprise_muted():
            curve = Path(folder, "learning_curve.png")
            curve.write_bytes(report.curve or b"")
            was_sent = services.notify(
                title=report.partition("\n")[0],
                body=report.partition("\n")[2],
                body_format=apprise.NotifyFormat.TEXT,
                notify_type=apprise.NotifyType.FAILURE
                if report.failed
                else apprise.NotifyType.INFO,
                attach=str(curve) if report.curve else None,
            )
        if not was_sent:
            raise ConnectionError

    return send


@contextlib.contextmanager
def _apprise_muted() -> Iterator[None]:
    """Apprise and its HTTP client log URLs, whose paths may be tokens."""
    earlier = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(earlier)
