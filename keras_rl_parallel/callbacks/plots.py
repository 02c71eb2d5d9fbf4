"""A run's learning curve: training returns with their spread, and the evaluations."""

from __future__ import annotations

import base64
import io
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.console import Panel, is_in_notebook
from keras_rl_parallel.common.settings import POSITIVE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CURVE_SIZE = (8.0, 3.6)
_POINTS = 60
_LEAST_EPISODES_IN_A_POINT = 5


class LivePlot(BuiltInCallback):
    """Draws the learning curve in a notebook's cell while the run goes on.

    Outside a notebook it does nothing.

    Args:
        seconds: The least time between drawings. They never take over a twentieth of the run's.
    """

    def __init__(self, seconds: float = 2) -> None:
        self.seconds = POSITIVE.check("seconds", seconds)

    def on_train_begin(self, logs: Logs) -> None:
        self._panel = Panel(self.seconds) if is_in_notebook() else None

    def on_train_end(self, logs: Logs) -> None:
        self._draw(force=True)

    def on_progress(self, progress: Progress) -> None:
        if progress.step:
            self._draw(force=False)

    def _draw(self, *, force: bool) -> None:
        if self._panel:
            self._panel.show(self._picture, force=force)

    def _picture(self) -> dict[str, str]:
        return {"image/png": base64.b64encode(curve_as_png(self.agent.history)).decode()}


def draw_curve(axes: Any, history: Any) -> None:
    steps, returns = (np.array(history.history[name]) for name in ("step", "episode_return"))
    if len(steps) >= 2 * _LEAST_EPISODES_IN_A_POINT:
        groups = np.split(np.arange(len(steps)), _group_starts(steps))
        at, means = mean_curve(steps, returns)
        low, high = np.array([np.percentile(returns[group], (10, 90)) for group in groups]).T
        axes.plot(at, means, color="C0", label="training: mean, and 80% of episodes")
        axes.fill_between(at, low, high, color="C0", alpha=0.2, linewidth=0)
    elif len(steps):
        axes.plot(steps, returns, ".-", color="C0", label="training episodes")
    if scores := history.evaluations:
        at, means = ([score[name] for score in scores] for name in ("step", "mean"))
        widths = [score["ci95"] if math.isfinite(score["ci95"]) else 0 for score in scores]
        label = "evaluation, with its 95% interval"
        axes.errorbar(at, means, widths, fmt="o", color="C1", markersize=4, capsize=2, label=label)
    if history.baseline is not None:
        axes.axhline(history.baseline, color="gray", linestyle="--", label="random policy")
    if len(steps) or scores:
        axes.legend(
            fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False
        )
    else:
        axes.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=axes.transAxes)
    axes.set(xlabel="env steps", ylabel="return", xlim=(0, 1.02 * max(history.steps, 1)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)


def mean_curve(steps: Array, returns: Array) -> tuple[list[float], list[float]]:
    """The mean step and return of each few episodes."""
    groups = np.split(np.arange(len(steps)), _group_starts(steps)) if len(steps) else []
    return [steps[each].mean() for each in groups], [returns[each].mean() for each in groups]


def shown_figure(size: tuple[float, float] | None = None) -> Figure:
    """One that `pyplot.show` shows, or that a notebook shows once when a cell ends with it."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=size, layout="constrained")
    if is_in_notebook():
        pyplot.close(figure)
    return figure


def curve_as_png(history: Any) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(CURVE_SIZE, layout="constrained")
    draw_curve(figure.subplots(), history)
    figure.savefig(image := io.BytesIO(), format="png", dpi=90)
    return image.getvalue()


def _group_starts(steps: Array) -> list[int]:
    """Spans of equal steps, joined until each has a few episodes."""
    starts, least = [0], _LEAST_EPISODES_IN_A_POINT
    for edge in np.linspace(steps[0], steps[-1], _POINTS + 1):
        start = int(np.searchsorted(steps, edge))
        if starts[-1] + least <= start <= len(steps) - least:
            starts.append(start)
    return starts[1:]
