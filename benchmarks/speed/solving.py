"""The part that measures the time and the env steps that a task takes to solve."""

from pathlib import Path

from benchmarks.common import peers
from benchmarks.common.comparison import Entry, Line, compare, interleaved, median
from benchmarks.common.rows import Rows
from benchmarks.speed.zoo_settings import TASKS

TIME_TARGET = 0.2
STEPS_TARGET = 0.5
# A peer that is stopped here counts as if it had solved the task, which is in its favour.
PEER_SECONDS = 150


def _ours(env: str, **settings: object) -> Entry:
    return Entry("speed/our_solving_row.py", {"env": env, "settings": settings})


def _peer(env: str, library: str, root: Path, **inputs: object) -> Entry:
    inputs |= {"env": env, "library": library}
    return Entry("speed/peer_solving_row.py", inputs, peers.python_for(library, root))


def seconds_to_solve(env: str, rows: Rows, root: Path) -> list[Line]:
    entries = {"ours": _ours(env), "sbx": _peer(env, "sbx", root, most_seconds=PEER_SECONDS)}
    runs = interleaved(rows, entries).values()
    return [compare(f"{env}, seconds to solve: SBX", "seconds", *runs, TIME_TARGET, most=True)]


def steps_to_solve(rows: Rows, root: Path) -> list[Line]:
    lines = []
    for env, task in TASKS.items():
        rivals = {library: _peer(env, library, root) for library in ("sbx", "stable_baselines3")}
        runs = interleaved(
            rows, rivals | {"preset": _ours(env, preset="sample_efficient")}, task.seeds
        )
        better = min(rivals, key=lambda name: median(runs[name], "steps"))
        measure = f"{env}, the preset's steps to solve: {peers.NAMES[better]}"
        lines.append(
            compare(measure, "steps", runs["preset"], runs[better], STEPS_TARGET, most=True)
        )
    return lines
