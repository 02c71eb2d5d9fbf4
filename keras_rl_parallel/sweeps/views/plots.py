"""For each env, the ranking with its intervals and the learning curves with their bands."""

from __future__ import annotations

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.text import printable
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import Standing, standings, title
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURED, _MOST_SHOWN = 6, 24
_GREY = "0.65"
_POINTS = 40
_WIDTH, _HEIGHT, _HEIGHT_PER_ROW = 12.0, 3.4, 0.2


def draw(
    record: SweepRecord, folder: SweepFolder, figure: Figure, envs: list[str] | None = None
) -> Figure:
    ranked = {
        env: [each for each in standings(record, env) if each.score is not None][:_MOST_SHOWN]
        for env in envs or record.profiles
    }
    heights = [max(_HEIGHT, 1 + _HEIGHT_PER_ROW * len(shown)) for shown in ranked.values()]
    figure.set_size_inches(_WIDTH, sum(heights))
    grid = figure.subplots(
        len(ranked), 2, squeeze=False, width_ratios=(2, 3), height_ratios=heights
    )
    for (env, shown), (left, right) in zip(ranked.items(), grid, strict=True):
        _draw_ranking(left, record, env, shown)
        _draw_curves(right, record, folder, env, shown)
    return figure


def save(figure: Figure, file: Any, **options: Any) -> None:
    with _any_script():
        figure.savefig(file, **options)


def as_png(record: SweepRecord, folder: SweepFolder) -> bytes | None:
    if not any(candidate.scores for candidate in record.candidates):
        return None
    save(draw(record, folder, _new_figure()), image := io.BytesIO(), format="png")
    return image.getvalue()


def as_svg(record: SweepRecord, folder: SweepFolder, env: str) -> str:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):  # The browser has fonts for any script.
        save(draw(record, folder, _new_figure(), [env]), image := io.StringIO(), format="svg")
    return image.getvalue()


def _new_figure() -> Figure:
    from matplotlib.figure import Figure

    return Figure(layout="constrained")


@contextlib.contextmanager
def _any_script() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _label(text: str) -> str:
    """Matplotlib reads text between dollar signs as a formula."""
    text = printable(text)
    return (text if len(text) <= 40 else f"{text[:37]}...").replace("$", r"\$")


def _colour(place: int) -> str:
    return f"C{place}" if place < _COLOURED else _GREY


def _draw_ranking(axes: Any, record: SweepRecord, env: str, shown: list[Standing]) -> None:
    random = record.profiles[env].random_score
    seeds = [score.mean for each in shown for score in each.candidate.scores]
    for place, each in enumerate(shown):
        colour, scores = _colour(place), [score.mean for score in each.candidate.scores]
        width = each.ci95 if each.ci95 is not None and math.isfinite(each.ci95) else None
        face = "white" if each.candidate.status in ("dropped", "undecided", "failed") else colour
        axes.errorbar(each.score, place, xerr=width, fmt="o", color=colour, mfc=face, capsize=2)
        axes.plot(scores, [place] * len(scores), "|", color="0.2", markersize=6)
    if random is not None:
        axes.axvline(random, color="0.3", linestyle=":", label="random policy")
    if values := seeds + ([] if random is None else [random]):
        # One very wide interval must not squeeze all the rest.
        margin, (low, high) = np.ptp(values) / 2 or 1, axes.get_xlim()
        axes.set_xlim(max(low, min(values) - margin), min(high, max(values) + margin))
    axes.set_yticks(range(len(shown)), [_label(title(each.candidate)) for each in shown])
    axes.set_ylim(max(len(shown), 1) - 0.5, -0.5)
    scorer = _label(record.terms["score"] or "return")
    axes.set(title=_label(env), xlabel=f"{scorer}, with its 95% interval; ticks are seeds")
    axes.grid(axis="x", alpha=0.3)


def _draw_curves(
    axes: Any, record: SweepRecord, folder: SweepFolder, env: str, shown: list[Standing]
) -> None:
    longest = max((each.candidate.steps for each in shown), default=0)
    for place, each in enumerate(shown):
        if curve := _curve(each.candidate, folder, longest):
            steps, returns = curve
            is_coloured = place < _COLOURED
            label = _label(title(each.candidate)) if is_coloured else None
            style = {"color": _colour(place), "zorder": 2 - place / len(shown)}
            marker = "o" if len(steps) == 1 else None
            axes.plot(steps, returns.mean(axis=0), label=label, marker=marker, **style)
            if is_coloured:
                band = returns.min(axis=0), returns.max(axis=0)
                axes.fill_between(steps, *band, alpha=0.15, linewidth=0, **style)
    if (random := record.profiles[env].random_return) is not None:
        axes.axhline(random, color="0.3", linestyle=":", label="random policy")
    axes.set(xlabel="env steps", ylabel="training return", title="Mean and range over seeds")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _curve(candidate: Candidate, folder: SweepFolder, longest: int) -> tuple[Array, Array] | None:
    """Steps, and a row of returns for each seed."""
    runs = [_episodes(folder.trial(candidate, trial.seed)) for trial in candidate.trials]
    if not (runs := [run for run in runs if len(run)]):
        return None
    width = max(longest, max(run[-1, 0] for run in runs)) / _POINTS
    points = []
    for run in runs:
        bins = np.unique((run[:, 0] - 1) // width, return_inverse=True)[1]
        points.append([np.bincount(bins, column) / np.bincount(bins) for column in run.T])
    steps = max((each[0] for each in points), key=len)
    return steps, np.array([np.interp(steps, at, returns) for at, returns in points])


def _episodes(run: RunFolder) -> Array:
    """Each episode's step and return. The file may be growing, and end in half a line."""
    file: Path = run.episodes
    lines = file.read_text("utf-8").split("\n")[1:-1] if file.is_file() else []
    with contextlib.suppress(ValueError):
        if lines:
            return np.loadtxt(lines, delimiter=",", usecols=(1, 3), ndmin=2)
    return np.zeros((0, 2))
