"""A live table on a terminal or in a notebook, and plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from keras_rl_parallel.common.console import Panel, is_in_notebook, say
from keras_rl_parallel.common.text import counted, duration, gist, printable, short_path, show_score
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import Standing, standings, title
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord, Trial
from keras_rl_parallel.sweeps.space import describe_settings
from keras_rl_parallel.sweeps.views.leaderboard import notes, reason_of, summary, title_of
from keras_rl_parallel.sweeps.views.report import live_table

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

_REFRESH_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 60.0
_CLOSING_ROWS = 10
_WIDTH_IN_A_FILE = 160
_HEADINGS = ("env", "agent", "settings", "score", "random", "steps", "status")


class Screen:
    def __init__(self, verbose: int) -> None:
        self._verbose = verbose
        self._live: Live | None = None
        self._panel = Panel(1.0) if verbose == 1 and is_in_notebook() else None
        self._shown_at = time.monotonic()

    def begin(self, record: SweepRecord, folder: SweepFolder) -> None:
        self._record, self._folder = record, folder
        self._say(title_of(record), f"  folder: {short_path(folder.path)}")

    def announce(self, workers: int, gpus: int, nodes: int) -> None:
        place = f"on {counted(gpus, 'GPU')}" if gpus else "on the CPU"
        place += f" of {counted(nodes, 'node')}" if nodes else ""
        self._say(f"  {counted(workers, 'trial')} at once, {place}")
        if self._verbose == 1 and sys.stdout.isatty() and not self._panel:
            from rich.live import Live

            self._live = Live(
                auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()

    def update(self, running: list[list[int]]) -> None:
        waited = time.monotonic() - self._shown_at
        if self._panel:
            self._panel.show(lambda: self._as_media(running))
        elif self._live and waited >= _REFRESH_SECONDS:
            rows = (self._live.console.height - 9) // len(self._record.terms["envs"])
            self._live.update(table(self._record, running, max(1, rows)), refresh=True)
        elif not self._live and waited >= _SECONDS_BETWEEN_LINES:
            steps = ", ".join(f"#{number} at {steps:,}" for number, _, steps in running)
            self._say(f"{progress(self._record)}: {steps or 'starting'}")
        else:
            return
        self._shown_at = time.monotonic()

    def trial_ended(self, candidate: Candidate, trial: Trial) -> None:
        who = f"{title(candidate)} on {candidate.env}, seed {trial.seed}"
        if trial.error:
            self._say(
                f"{who}, {candidate.status.replace('training', 'failed')}: {gist(trial.error)}"
            )
        elif not (self._live or self._panel):
            score = show_score(trial.score.mean) if trial.score else "no score"
            self._say(f"{progress(self._record)}: {who}: {score} after {trial.steps:,} steps")
            self._shown_at = time.monotonic()

    def end(self, stop_reason: str | None) -> None:
        if self._live:
            self._live.stop()
        if self._verbose and self._record.rounds:
            if self._panel:
                self._panel.show(lambda: self._as_media([]), force=True)
                self._say(*_conclusions(self._record))
            else:
                show(self._record, [], _CLOSING_ROWS)
            endings = {"finished": "Finished", "stopped": "Stopped on request"}
            ending = endings.get(str(stop_reason), f"Stopped ({stop_reason})")
            seconds = duration(self._record.seconds)
            self._say(f"{ending} after {seconds}. Report: {short_path(self._folder.report)}")

    def _as_media(self, running: list[list[int]]) -> dict[str, str]:
        caption, rows = progress(self._record), _rows(self._record, running, _CLOSING_ROWS)
        return {"text/html": live_table(_HEADINGS, rows, caption), "text/plain": caption}

    def _say(self, *lines: str) -> None:
        for line in lines if self._verbose else ():
            say(printable(line))


def show(record: SweepRecord, running: list[list[int]], rows_per_env: int) -> None:
    from rich.console import Console

    width = None if sys.stdout.isatty() else _WIDTH_IN_A_FILE
    console = Console(width=width, force_jupyter=False)
    with console.capture() as captured:
        console.print(table(record, running, rows_per_env))
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))
    for line in _conclusions(record):
        say(printable(line))


def _conclusions(record: SweepRecord) -> list[str]:
    return [*summary(record), *(f"Note: {note}" for note in notes(record))]


def progress(record: SweepRecord) -> str:
    budget, words = record.terms["seconds"], duration(record.seconds)
    if not (round := record.open_round):
        return words
    trials = [t for c in record.candidates if c.status == "training" for t in c.trials]
    done = sum(trial.round == round.number or bool(trial.error) for trial in trials)
    stage = f"round {round.number + 1} of {max(len(record.shares), round.number + 1)}"
    words += f" of {duration(budget)}" if budget and not round.refinement else ""
    return f"{words}, {'refining' if round.refinement else stage}, {done}/{len(trials)} trials"


def table(record: SweepRecord, running: list[list[int]], rows_per_env: int) -> Table:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    caption = Text(progress(record)) if record.open_round else None
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=caption, collapse_padding=True)
    for heading in _HEADINGS:
        is_number = heading in ("score", "random", "steps")
        grid.add_column(heading, justify="right" if is_number else "left", no_wrap=is_number)
    for cells in _rows(record, running, rows_per_env):
        grid.add_row(*(Text(printable(cell)) for cell in cells))
    return grid


def _rows(record: SweepRecord, running: list[list[int]], rows_per_env: int) -> Iterator[list[str]]:
    live = {number: steps for number, _, steps in running}
    for env in record.terms["envs"]:
        ranked = standings(record, env)
        wanted = sorted(ranked, key=lambda each: each.candidate.number not in live)[:rows_per_env]
        for standing in (each for each in ranked if each in wanted):
            yield _cells(record, standing, live.get(standing.candidate.number))
        if len(ranked) > rows_per_env > 1:
            yield ["", f"{len(ranked) - rows_per_env} more"]


def _cells(record: SweepRecord, standing: Standing, live_steps: int | None) -> list[str]:
    candidate, profile = standing.candidate, record.profiles.get(standing.candidate.env)
    status = candidate.status.replace("training", "waiting" if live_steps is None else "training")
    if (reason := reason_of(candidate)) and (status != "dropped" or "failed" in reason):
        status += f": {gist(reason)[:120]}"
    return [
        candidate.env,
        title(candidate),
        describe_settings(candidate.latest_settings),
        show_score(standing.score, standing.ci95),
        show_score(profile.random_score if profile else None),
        f"{live_steps or candidate.steps:,}" if candidate.trials else "",
        status,
    ]
