"""The lines of a table of ratios, and how a set of interleaved runs becomes one."""

import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.rows import BENCHMARKS, Row, Rows


class Entry(NamedTuple):
    script: str
    inputs: Row
    python: Path | str = sys.executable


class Line(NamedTuple):
    measure: str
    ours: str
    other: str
    ratio: float
    target: float | None
    is_ceiling: bool = False
    rivalry: tuple[str, ...] = ()  # The workload and the peer, if the chart shows this line.

    @property
    def is_met(self) -> bool:
        if self.target is None:
            return True
        return self.ratio <= self.target if self.is_ceiling else self.ratio >= self.target

    def cells(self) -> list[str]:
        if self.target is None:
            return [*self[:3], f"{self.ratio:.2f}", "", ""]
        target = f"{'at most' if self.is_ceiling else 'at least'} {self.target:g}"
        return [*self[:3], f"{self.ratio:.2f}", target, "yes" if self.is_met else "**no**"]


def interleaved(rows: Rows, entries: dict[str, Entry], seeds: int = 3) -> dict[str, list[Row]]:
    """In turns, so that a slow spell of the machine hits all alike."""
    results: dict[str, list[Row]] = {name: [] for name in entries}
    for seed in range(seeds):
        for name, (script, inputs, python) in entries.items():
            results[name].append(rows.measure(BENCHMARKS / script, inputs | {"seed": seed}, python))
    return results


def compare(
    measure: str,
    field: str,
    ours: list[Row],
    other: list[Row],
    target: float | None,
    *,
    most: bool = False,
) -> Line:
    ratio = median(ours, field) / median(other, field)
    return Line(measure, spread(ours, field), spread(other, field), ratio, target, most)


def median(runs: list[Row], field: str) -> float:
    return statistics.median(run[field] for run in runs)


def spread(runs: list[Row], field: str) -> str:
    values = [median(runs, field), *(pick(run[field] for run in runs) for pick in (min, max))]
    middle, low, high = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values)
    return f"{middle} ({low} to {high})"
