"""The table of speeds, beside SBX, RLtools and Stable-Baselines3 at their fastest.

It takes under an hour. The parts after LunarLander-v3 are run only if they are named.
Keep the machine otherwise idle. Exits with 1 if a target is missed.
"""

import argparse
import functools
import sys
from pathlib import Path

from benchmarks.common.rows import ROOT, Rows, add_row_flags, print_table
from benchmarks.speed import chart, learners, solving, throughput
from benchmarks.speed.zoo_settings import TASKS

MAIN_PARTS = {
    **{name: functools.partial(throughput.throughput, name) for name in throughput.TARGETS},
    "ppo": throughput.ppo,
    "learners": learners.learners,
    "bare": learners.bare,
    **{env: functools.partial(solving.seconds_to_solve, env) for env in TASKS},
}
_FURTHER = ("slower_peers", "all_of_d3qn", "computing", "startup", "scale")
PARTS = MAIN_PARTS | {name: getattr(throughput, name) for name in _FURTHER}
PARTS["steps_to_solve"] = solving.steps_to_solve


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(MAIN_PARTS))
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
