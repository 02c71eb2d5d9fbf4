"""The part that measures the time and the env steps that a task takes to solve."""

from pathlib import Path

from benchmarks.common import peers
from benchmarks.common.comparison import Entry, Line, compare, interleaved, median
from benchmarks.common.rows import Rows
from benchmarks.speed.zoo_settings import TASKS

TIME_TARGETS = {"sbx": 0.5, "stable_baselines3": 0.25}


def solve(env: str, rows: Rows, root: Path) -> list[Line]:
    entries = {
        name: Entry("speed/our_solving_row.py", {"env": env, "settings": settings})
        for name, settings in {"ours": {}, "preset": {"preset": "sample_efficient"}}.items()
    }
    for library in TIME_TARGETS:
        inputs = {"env": env, "library": library}
        entries[library] = Entry(
            "speed/peer_solving_row.py", inputs, peers.python_for(library, root)
        )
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
