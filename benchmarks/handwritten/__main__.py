"""The agents of examples/tutorial_agents.py: plain, accelerated, and in eight actors.

Exits with 1 unless accelerated weights are the plain ones, the `predict` and `fit` loop is 80 times
faster, and on a slow env actors make the DQNs 7 times faster and no worse for each step.
"""

import argparse
import math
import statistics
import sys

from benchmarks.common.rows import BENCHMARKS, Rows, add_row_flags, print_table

ROW = BENCHMARKS / "handwritten/row.py"
AGENTS = ("fit_dqn", "sample_dqn", "batch_dqn", "image_dqn", "tape_ddpg", "a2c")
DQNS = AGENTS[:4]
SLOW_STEPS = {"serial": 500, "parallel": 3000}
LEARNING_STEPS = {"fit_dqn": 8000, "batch_dqn": 8000, "image_dqn": 3000, "a2c": 20_000}


def acceleration(rows: Rows) -> bool:
    lines, is_met = [], True
    for name in AGENTS:
        found = rows.measure(ROW, {"agent": name, "way": "both", "seed": 0})
        ratio = found["plain_seconds"] / found["fast_seconds"]
        is_met &= found["difference"] <= 1e-4 and (ratio >= 80 or name != "fit_dqn")
        times = (f"{1000 * found[key]:,.1f}" for key in ("plain_seconds", "fast_seconds"))
        lines.append([name, *times, f"{ratio:.1f}", f"{found['difference']:.1g}"])
    print_table(["Agent", "Keras, ms a step", "Accelerated", "Ratio", "Weights differ by"], lines)
    return is_met


def slow_env(rows: Rows) -> bool:
    lines, is_met = [], True
    for name in DQNS:
        serial, parallel = (
            rows.measure(
                ROW, {"agent": name, "way": way, "steps": steps, "is_slow": True, "seed": 0}
            )
            for way, steps in SLOW_STEPS.items()
        )
        is_met &= (ratio := parallel["rate"] / serial["rate"]) >= 7
        lines.append([name, f"{serial['rate']:.1f}", f"{parallel['rate']:.1f}", f"{ratio:.1f}"])
    print_table(["Agent", "Accelerated, steps a second", "In 8 actors", "Ratio"], lines)
    return is_met


def learning(rows: Rows, seeds: int = 5) -> bool:
    lines, is_met = [], True
    for name, steps in LEARNING_STEPS.items():
        both = serial, parallel = [
            [
                rows.measure(ROW, {"agent": name, "way": way, "steps": steps, "seed": seed})[
                    "score"
                ]
                for seed in range(seeds)
            ]
            for way in ("serial", "parallel")
        ]
        error = math.sqrt(sum(map(statistics.variance, both)) / seeds)
        is_met &= (
            statistics.fmean(parallel) >= statistics.fmean(serial) - 2 * error or name not in DQNS
        )
        shown = (f"{statistics.fmean(x):.3g} ({', '.join(f'{v:.3g}' for v in x)})" for x in both)
        lines.append([name, f"{steps:,}", *shown])
    print_table(["Agent", "Steps", "One loop: mean (by seed)", "8 actors"], lines)
    return is_met


def main() -> int:
    parts = {each.__name__: each for each in (acceleration, slow_env, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    add_row_flags(parser, "handwritten")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)
    return int(False in [parts[name](rows) for name in arguments.parts])


if __name__ == "__main__":
    sys.exit(main())
