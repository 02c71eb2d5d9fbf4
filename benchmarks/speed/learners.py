"""The parts that set the native learner beside TensorFlow's, and beside the machine's limits."""

from pathlib import Path

from benchmarks.common.comparison import Entry, Line, compare, interleaved
from benchmarks.common.rows import Rows
from benchmarks.common.workloads import DEFAULTS
from benchmarks.speed.throughput import RATE, TARGETS, ours

# What a row is run with, and the multiple of the TensorFlow learner's speed to reach.
CONDITIONS = {
    "": ({}, 2),
    " beside four busy processes": ({"busy_processes": 4, "share": 0.15}, 1),
    " on one core": ({"cores": 1, "share": 0.3}, 1),
}


def learners(rows: Rows, root: Path) -> list[Line]:
    lines, against = [], '`learner="tensorflow"`'
    for condition, (inputs, target) in CONDITIONS.items():
        for name in DEFAULTS:
            entries = {kind: ours(name, learner=kind, **inputs) for kind in ("auto", "tensorflow")}
            runs = interleaved(rows, entries).values()
            lines.append(
                compare(f"{name}{condition}, steps a second: {against}", RATE, *runs, target)
            )
            if not condition:
                field = "megabytes_beside_storage"
                lines.append(compare(f"{name}, MB: {against}", field, *runs, 1, most=True))
    return lines


def bare(rows: Rows, root: Path) -> list[Line]:
    entries = {"bare": Entry("speed/bare_row.py", {"workloads": list(TARGETS)})}
    alone, matrix = interleaved(
        rows, entries | {"matrix": Entry("speed/matrix_row.py", {})}
    ).values()
    lines = []
    for name in DEFAULTS:
        two, one = ([{"rate": run[f"{name} on {count}"]} for run in alone] for count in (2, 1))
        lines.append(compare(f"{name}, bare updates a second: one thread", "rate", two, one, 1.7))
    for name in TARGETS:
        (whole,), flops = (
            interleaved(rows, {name: ours(name)}).values(),
            alone[0][f"{name} flops a step"],
        )
        reached = {
            "the bare update": [run[f"{name} GFLOP/s"] for run in alone],
            "the whole run": [run[RATE] * flops / 1e9 for run in whole],
        }
        for what, rates in reached.items():
            runs = [{"GFLOP/s": rate} for rate in rates]
            lines.append(
                compare(f"{name}, GFLOP/s of {what}: large products", "GFLOP/s", runs, matrix, None)
            )
    return lines
