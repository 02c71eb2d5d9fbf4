"""For each env, the ranking with its intervals and the learning curves with their bands."""

from __future__ import annotations

import io
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.pages import new_figure, plot_label, save_figure
from keras_rl_parallel.io.files import read_journal
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import Standing, standings, title
from keras_rl_parallel.sweeps.records import SCORES_FILE, Candidate, SweepRecord
from keras_rl_parallel.training.checkpoint import newest_description

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURED, _MOST_SHOWN = 6, 24
_GREY = "0.65"
_POINTS = 40
_WIDTH, _HEIGHT, _HEIGHT_PER_ROW = 12.0, 3.4, 0.2


def draw(
    record: SweepRecord, folder: SweepFolder, figure: Figure, envs: list[str] | None = None
) -> Figure:
    ranked = {env: _scored(record, env)[:_MOST_SHOWN] for env in envs or record.profiles}
    heights = [max(_HEIGHT, 1 + _HEIGHT_PER_ROW * len(shown)) for shown in ranked.values()]
    figure.set_size_inches(_WIDTH, sum(heights))
    grid = figure.subplots(
        len(ranked), 2, squeeze=False, width_ratios=(2, 3), height_ratios=heights
    )
    for (env, shown), (left, right) in zip(ranked.items(), grid, strict=True):
        colours = _colours(record, shown)
        _draw_ranking(left, record, env, shown, colours)
        _draw_curves(right, record, folder, env, shown, colours)
    return figure


def _colours(record: SweepRecord, shown: list[Standing]) -> list[Any]:
    """An agent with given settings has one colour on all envs. Only the leading ones have any."""
    from matplotlib import colormaps

    def key(candidate: Candidate) -> tuple[int, str]:
        return [*record.terms["agents"]].index(candidate.agent), repr(candidate.settings)

    leading = [each for env in record.profiles for each in _scored(record, env)[:_COLOURED]]
    keys, shades = sorted({key(each.candidate) for each in leading}), colormaps["tab20"]
    palette = {it: shades((2 * n + n // 10) % 20) for n, it in enumerate(keys)}
    return [
        palette[key(each.candidate)] if place < _COLOURED else _GREY
        for place, each in enumerate(shown)
    ]


def _scored(record: SweepRecord, env: str) -> list[Standing]:
    return [each for each in standings(record, env) if each.score is not None]


def as_png(record: SweepRecord, folder: SweepFolder) -> bytes | None:
    if not any(candidate.scores for candidate in record.candidates):
        return None
    save_figure(draw(record, folder, new_figure()), image := io.BytesIO(), format="png")
    return image.getvalue()


def _draw_ranking(
    axes: Any, record: SweepRecord, env: str, shown: list[Standing], colours: list[Any]
) -> None:
    random = record.profiles[env].random_score
    for place, each in enumerate(shown):
        colour, scores = colours[place], [score.mean for score in each.candidate.scores]
        width = each.ci95 if each.ci95 is not None and math.isfinite(each.ci95) else None
        face = "white" if each.candidate.status in ("dropped", "undecided", "failed") else colour
        axes.errorbar(each.score, place, xerr=width, fmt="o", color=colour, mfc=face, capsize=2)
        axes.plot(scores, [place] * len(scores), "|", color="0.2", markersize=6)
    if random is not None:
        axes.axvline(random, color="0.3", linestyle=":", label="random policy")
    axes.set_yticks(range(len(shown)), [plot_label(title(each.candidate)) for each in shown])
    axes.set_ylim(max(len(shown), 1) - 0.5, -0.5)
    scorer = plot_label(record.terms["score"] or "return")
    axes.set(title=plot_label(env), xlabel=f"{scorer}, with its 95% interval; ticks are seeds")
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="x", alpha=0.3)


def _draw_curves(
    axes: Any,
    record: SweepRecord,
    folder: SweepFolder,
    env: str,
    shown: list[Standing],
    colours: list[Any],
) -> None:
    scorer, profile = record.terms["score"], record.profiles[env]
    longest = max((each.candidate.steps for each in shown), default=0)
    for place, each in enumerate(shown):
        if curve := _curve(each.candidate, folder, longest, bool(scorer)):
            steps, returns = curve
            is_coloured = place < _COLOURED
            label = plot_label(title(each.candidate)) if is_coloured else None
            style = {"color": colours[place], "zorder": 2 - place / len(shown)}
            marker = "o" if len(steps) == 1 else None
            axes.plot(steps, returns.mean(axis=0), label=label, marker=marker, **style)
            if is_coloured:
                band = returns.min(axis=0), returns.max(axis=0)
                axes.fill_between(steps, *band, alpha=0.15, linewidth=0, **style)
    if (random := profile.random_score) is not None:
        axes.axhline(random, color="0.3", linestyle=":", label="random policy")
    axes.set(
        xlabel="env steps",
        ylabel=plot_label(scorer or "training return"),
        title="Mean and range over seeds",
    )
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _curve(
    candidate: Candidate, folder: SweepFolder, longest: int, by_score: bool
) -> tuple[Array, Array] | None:
    """Steps, and a row of values for each seed."""
    runs = [
        _measurements(folder.trial(candidate, trial.seed), by_score) for trial in candidate.trials
    ]
    if not (runs := [run for run in runs if len(run)]):
        return None
    width = max(longest, max(run[-1, 0] for run in runs)) / _POINTS
    points = []
    for run in runs:
        bins = np.unique((run[:, 0] - 1) // width, return_inverse=True)[1]
        points.append([np.bincount(bins, column) / np.bincount(bins) for column in run.T])
    steps = max((each[0] for each in points), key=len)
    return steps, np.array([np.interp(steps, at, returns) for at, returns in points])


def _measurements(run: RunFolder, by_score: bool) -> Array:
    """Steps with what the sweep ranks by. A score is that of evaluations, if there are any."""
    if by_score and (
        evaluations := (newest_description(run) or {}).get("history", {}).get("evaluations")
    ):
        return np.array([(logs["step"], np.mean(logs["scores"])) for logs in evaluations])
    episodes = run.read_returns()
    if not by_score:
        return episodes
    scored = {each["episode"]: each["score"] for each in read_journal(run.logs / SCORES_FILE)}
    found = [(step, scored[place]) for place, step in enumerate(episodes[:, 0]) if place in scored]
    return np.reshape(found, (-1, 2))
