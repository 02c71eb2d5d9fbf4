"""The whole table of speeds, beside SBX, Stable-Baselines3 and TF-Agents at their fastest.

Keep the machine otherwise idle. Exits with 1 if a target is missed.
"""

import argparse
import functools
import sys
from pathlib import Path

from benchmarks.common.rows import ROOT, Rows, add_row_flags, print_table
from benchmarks.speed import chart, solving, throughput
from benchmarks.speed.zoo_settings import TASKS

PARTS = {
    **{name: functools.partial(throughput.throughput, name) for name in throughput.TARGETS},
    **{name: getattr(throughput, name) for name in ("computing", "startup", "scale")},
    **{env: functools.partial(solving.solve, env) for env in TASKS},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers")
    parser.add_argument("--chart", type=Path, help="Also draw the chart, into this file.")
    add_row_flags(parser, "speed")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)
    lines = [line for part in arguments.parts for line in PARTS[part](rows, arguments.peers)]
    header = ["Measure: against", "Ours", "The other", "Ratio", "Target", "Met"]
    print_table(header, [line.cells() for line in lines])
    if arguments.chart:
        chart.draw(lines, arguments.chart)
    missed = [line.measure for line in lines if not line.is_met]
    is_allowed = len(missed) == 1 and "the preset's" in missed[0]  # It is to win two of the three.
    return int(bool(missed) and not is_allowed)


if __name__ == "__main__":
    sys.exit(main())
