"""`krp.compare`, and the result that it returns."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_rl_parallel.agents.evaluation import evaluate
from keras_rl_parallel.callbacks.plots import mean_curve, shown_figure
from keras_rl_parallel.common import pages
from keras_rl_parallel.common.settings import PATHS, as_path
from keras_rl_parallel.common.text import Html, duration, printable, show_score, tag
from keras_rl_parallel.comparison.stored_run import StoredRun
from keras_rl_parallel.io.files import replacing
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.training.evaluations import FIRST_FRESH_SEED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".html", ".png", ".svg", ".pdf")
_HEADINGS = ("Run", "Algorithm", "Env", "Steps", "Time", "Best score (95%)", "Episodes", "At step")
_EVEN_STEPS = 0.95


def compare(
    run_dirs: Iterable[str | os.PathLike[str]],
    env: Any = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    episodes: int = 30,
) -> Comparison:
    """Set several runs side by side. Returns a `Comparison`, which prints as a table.

    Args:
        run_dirs: Their folders.
        env: With one, each run's best model is scored on it, on the same fresh episodes. Otherwise
            the scores are those of the runs' own evaluations.
        env_kwargs: Arguments with which each copy of that env is made.
        episodes: How many episodes each model plays on it.
    """
    folders = dict.fromkeys(
        RunFolder(as_path(p).resolve()) for p in PATHS.check("run_dirs", run_dirs)
    )
    if not folders:
        raise ValueError("`run_dirs` is empty. Give it the folders of the runs to compare.")
    if env is None and env_kwargs:
        raise ValueError("`env_kwargs` are for making an env. Pass `env` too.")
    runs = [StoredRun.read(folder) for folder in folders]
    scores = [dict(run.best) for run in runs]
    for run, score in zip(runs, scores, strict=True) if env is not None else ():
        result = evaluate(
            run.folder.path, env, episodes, env_kwargs=env_kwargs, seed=FIRST_FRESH_SEED, verbose=0
        )
        score |= {"mean": result.mean, "ci95": result.ci95, "returns": result.returns}
    return Comparison(runs, scores, is_fresh=env is not None)


def check_output(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise ValueError(f"Expected a file that ends in {', '.join(_FORMATS)}. Received: {file}")


class Comparison:
    """Several runs, best first. Only `compare` makes one."""

    def __init__(
        self, runs: list[StoredRun], scores: list[dict[str, Any]], *, is_fresh: bool
    ) -> None:
        names = _short_names([run.folder.path for run in runs])
        entries = zip(names, runs, scores, strict=True)
        self._entries = sorted(entries, key=lambda entry: -entry[2].get("mean", -math.inf))
        self._is_fresh = is_fresh

    @property
    def table(self) -> list[dict[str, Any]]:
        """A dict for each run.

        Keys:
            run, run_dir, algorithm, env: Its short name, its folder, and what it trained.
            steps, seconds: How long it trained.
            score, ci95, episodes, best_step: The best model's mean return, half the width of its
                95% interval, the episodes that those rest on, and the model's step, or None.
            settings: Those in which the runs differ.
        """
        return [
            {"run": name, "run_dir": run.folder.path, "algorithm": run.algorithm, "env": run.env}
            | {"steps": run.steps, "seconds": run.seconds}
            | {"score": score.get("mean"), "ci95": score.get("ci95")}
            | {"episodes": len(score.get("returns", ())) or None, "best_step": score.get("step")}
            | {"settings": _differing(run, self._runs)}
            for name, run, score in self._entries
        ]

    @property
    def notes(self) -> list[str]:
        """What the table allows one to say, and what it does not."""
        scored, runs = [row for row in self.table if row["score"] is not None], self._runs
        found = []
        if not self._is_fresh and len({run.env for run in runs}) > 1:
            found.append("The runs are of different envs, so their scores do not compare.")
        elif not self._is_fresh and len({run.terms for run in runs if run.best}) > 1:
            found.append("The env differed between the runs, so their scores may not compare.")
        elif scored[1:]:
            found.append(_verdict(*scored[:2]))
        if min(steps := [run.steps for run in runs]) < _EVEN_STEPS * max(steps):
            found.append(
                f"They trained for different lengths: {min(steps):,} to {max(steps):,} steps."
            )
        if self._is_fresh:
            return [*found, "Every best model has played the same fresh episodes."]
        return [
            *found,
            "A best score is the highest of a run's evaluations, which flatters it. To score the "
            "models on the same fresh episodes, pass `env` (`--env`).",
        ]

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the scores and the learning curves, and write them to `path` if one is given."""
        figure = self._draw(shown_figure())
        if path is not None:
            with replacing(file := as_path(path)) as temporary:
                pages.save_figure(figure, temporary, format=file.suffix[1:].lower() or "png")
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table and the plot as an .html page, or the plot as .png, .svg or .pdf."""
        check_output(file := as_path(path))
        with replacing(file) as temporary:
            if file.suffix.lower() == ".html":
                page = pages.document("Comparison of runs", self._parts())
                temporary.write_bytes(page.encode(errors="replace"))
            else:
                figure = self._draw(pages.new_figure())
                pages.save_figure(figure, temporary, format=file.suffix[1:].lower())

    def __repr__(self) -> str:
        rows = [[*map(printable, row)] for row in self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([*lines, "", *map(printable, self.notes)])

    def _repr_html_(self) -> str:
        return tag("div", *self._parts())

    @property
    def _runs(self) -> list[StoredRun]:
        return [run for _, run, _ in self._entries]

    def _cells(self) -> list[list[str]]:
        """With the headings first."""
        rows = [[*_HEADINGS, "Settings that differ"]]
        for row in self.table:
            steps, episodes, best_step = (
                "" if row[name] is None else f"{row[name]:,}"
                for name in ("steps", "episodes", "best_step")
            )
            time = "" if row["seconds"] is None else duration(row["seconds"])
            score = show_score(row["score"], row["ci95"]) or "not evaluated"
            settings = ", ".join(f"{name}={value!s:.40}" for name, value in row["settings"].items())
            described = row["run"], row["algorithm"], row["env"]
            rows.append([*described, steps, time, score, episodes, best_step, settings])
        return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]

    def _parts(self) -> list[Html]:
        headings, *cells = self._cells()
        rows = (pages.table_row(*c[:3], *map(pages.number_cell, c[3:8]), *c[8:]) for c in cells)
        picture = pages.picture(self._draw(pages.new_figure()), "Scores and learning curves")
        return [
            pages.table(headings, rows),
            *(tag("p", *pages.with_code(note)) for note in self.notes),
            picture,
        ]

    def _draw(self, figure: Figure) -> Figure:
        figure.set_size_inches(12, max(3.6, 1 + 0.25 * len(self._entries)))
        left, right = figure.subplots(1, 2, width_ratios=(2, 3))
        for place, (name, run, score) in enumerate(self._entries):
            style = {"color": f"C{place}", "linestyle": ("-", "--", ":")[place // 10 % 3]}
            if "mean" in score:
                left.errorbar(
                    score["mean"],
                    place,
                    xerr=_width(score),
                    fmt="o",
                    capsize=2,
                    color=style["color"],
                )
            at, means, widths = _curve(run)
            right.plot(at, means, marker=".", label=pages.plot_label(name), **style)
            low, high = (
                [m + sign * w for m, w in zip(means, widths, strict=True)] for sign in (-1, 1)
            )
            right.fill_between(at, low, high, color=style["color"], alpha=0.15, linewidth=0)
        names = [pages.plot_label(name) for name, _, _ in self._entries]
        left.set_yticks(range(len(names)), names)
        left.set(
            ylim=(len(names) - 0.5, -0.5),
            title="Best models",
            xlabel="return, with its 95% interval",
        )
        kinds = {
            "Evaluations, with their 95% intervals" if run.evaluations else "Training episodes"
            for run in self._runs
        }
        title = (
            kinds.pop()
            if len(kinds) == 1
            else "Evaluations (with bands), or else training episodes"
        )
        right.set(xlabel="env steps", ylabel="return", title=title, xlim=(0, None))
        right.xaxis.set_major_formatter("{x:,.0f}")
        right.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
        left.locator_params(axis="x", nbins=4)
        left.grid(axis="x", alpha=0.3)
        right.grid(alpha=0.3)
        return figure


def _short_names(paths: list[Path]) -> list[str]:
    """The fewest last parts that tell them apart."""
    for parts in range(1, max(len(path.parts) for path in paths)):
        if len({*(names := [Path(*path.parts[-parts:]).as_posix() for path in paths])}) == len(
            paths
        ):
            return names
    return [str(path) for path in paths]


def _differing(run: StoredRun, runs: list[StoredRun]) -> dict[str, Any]:
    """Its settings that another run of the same algorithm has otherwise."""
    rivals = [other.settings for other in runs if other.algorithm == run.algorithm]
    settings = run.settings.items()
    return {name: it for name, it in settings if any(other.get(name) != it for other in rivals)}


def _verdict(first: dict[str, Any], second: dict[str, Any]) -> str:
    widths = [math.inf if row["ci95"] is None else row["ci95"] for row in (first, second)]
    if first["score"] - second["score"] <= math.hypot(*widths):
        return f"The best models of {first['run']} and {second['run']} cannot be told apart."
    return (
        f"The best model of {first['run']} is clearly ahead of that of {second['run']}. Another "
        "training seed may turn that round; `krp.sweep` compares over several."
    )


def _width(logs: dict[str, Any]) -> float:
    return logs["ci95"] if logs["ci95"] is not None and math.isfinite(logs["ci95"]) else 0.0


def _curve(run: StoredRun) -> tuple[list[float], list[float], list[float]]:
    """Steps, mean returns, and half the widths of their intervals."""
    if logs := run.evaluations:
        return (
            [each["step"] for each in logs],
            [each["mean"] for each in logs],
            [*map(_width, logs)],
        )
    at, means = mean_curve(*run.episodes.T)
    return at, means, [0.0] * len(at)
