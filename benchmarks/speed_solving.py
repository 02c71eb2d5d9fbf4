"""The part of speed.py that measures the time and the env steps that a task takes to solve."""

from pathlib import Path

import peers
from rows import Rows
from speed_table import Entry, Line, compare, interleaved, median
from tasks import TASKS

TIME_TARGETS = {"sbx": 0.5, "stable_baselines3": 0.25}


def solve(env: str, rows: Rows, root: Path) -> list[Line]:
    entries = {
        name: Entry("solve_row_ours.py", {"env": env, "settings": settings})
        for name, settings in {"ours": {}, "preset": {"preset": "sample_efficient"}}.items()
    }
    for library in TIME_TARGETS:
        inputs = {"env": env, "library": library}
        entries[library] = Entry("solve_row_peer.py", inputs, peers.python_for(library, root))
    runs = interleaved(rows, entries, TASKS[env].seeds)
    lines = [
        compare(
            f"{env}, seconds to solve: {peers.NAMES[name]}",
            "seconds",
            runs["ours"],
            runs[name],
            share,
            most=True,
        )
        for name, share in TIME_TARGETS.items()
    ]
    better = min(TIME_TARGETS, key=lambda name: median(runs[name], "steps"))
    measure = f"{env}, the preset's steps to solve: {peers.NAMES[better]}"
    return [*lines, compare(measure, "steps", runs["preset"], runs[better], 0.5, most=True)]
