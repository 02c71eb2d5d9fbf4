"""A run's learning curve: training returns with their spread, and the evaluations."""

from __future__ import annotations

import io
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.notebook import is_in_notebook

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIZE = (8.0, 3.6)
_POINTS = 60
_LEAST_EPISODES_IN_A_POINT = 5


def draw_curve(axes: Any, history: Any) -> None:
    steps, returns = (np.array(history.history[name]) for name in ("step", "episode_return"))
    if len(steps) >= 2 * _LEAST_EPISODES_IN_A_POINT:
        groups = np.split(np.arange(len(steps)), _group_starts(steps))
        at, means = ([column[group].mean() for group in groups] for column in (steps, returns))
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


def shown_figure(size: tuple[float, float] | None = None) -> Figure:
    """One that `pyplot.show` shows, or that a notebook shows once when a cell ends with it."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=size, layout="constrained")
    if is_in_notebook():
        pyplot.close(figure)
    return figure


def curve_as_png(history: Any) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(SIZE, layout="constrained")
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
