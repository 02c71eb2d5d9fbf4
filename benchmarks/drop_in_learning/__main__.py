"""Do the drop-in classes learn as well as plain loops of the same algorithms?

Exits with 1 if a class is worse than its reference beyond chance, or DDPG does not learn.
"""

import argparse
import math
import statistics
import sys

from benchmarks.common.rows import BENCHMARKS, Rows, add_row_flags, print_table

STEPS = {"pylessons": 20_000, "keon": 15_000, "keras-rl": 20_000}
DDPG_STEPS, DDPG_TARGET = 50_000, -250


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    add_row_flags(parser, "drop_in_learning")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)

    def scores(process_tree: str, steps: int, seeds: int, side: str = "ours") -> list[float]:
        row = {"family": process_tree, "side": side, "steps": steps}
        script = BENCHMARKS / "drop_in_learning/row.py"
        return [rows.measure(script, row | {"seed": seed})["score"] for seed in range(seeds)]

    def shown(values: list[float]) -> str:
        return f"{statistics.fmean(values):.0f} ({', '.join(f'{value:.0f}' for value in values)})"

    lines, all_met = [], True
    for process_tree, steps in STEPS.items():
        ours, theirs = (
            scores(process_tree, steps, arguments.seeds, s) for s in ("ours", "reference")
        )
        error = math.sqrt((statistics.variance(ours) + statistics.variance(theirs)) / len(ours))
        all_met &= statistics.fmean(ours) >= statistics.fmean(theirs) - 2 * error
        lines.append([f"{process_tree}, CartPole-v1", f"{steps:,}", shown(ours), shown(theirs)])
    ddpg = scores("ddpg", DDPG_STEPS, 3)
    lines.append(["keras-rl DDPG, Pendulum-v1", f"{DDPG_STEPS:,}", shown(ddpg), ""])
    print_table(["Class", "Steps", "Ours: mean (by seed)", "Reference loop"], lines)
    return 0 if all_met and statistics.median(ddpg) >= DDPG_TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
