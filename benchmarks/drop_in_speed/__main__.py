"""A user's own loop: on our PyLessons class, on plain Keras, and in eight actors.

Exits with 1 unless it is 100 times plain Keras, and actors make it 7 times faster on a slow env.
"""

import argparse
import statistics
import sys

from benchmarks.common.rows import BENCHMARKS, Rows, add_row_flags, print_table

RUNS = {
    "Plain Keras: `predict` and `fit` at each step": {"way": "keras", "episodes": 8},
    "Ours, `run()`": {"way": "run", "episodes": 500},
    "Ours, `run()`, 20 ms a step": {"way": "run", "episodes": 96, "is_slow": True},
    "Ours, `run_parallel(actors=8)`, 20 ms a step": {
        "way": "parallel",
        "episodes": 400,
        "is_slow": True,
    },
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_flags(parser, "drop_in_speed")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)
    results: dict[str, list[dict]] = {name: [] for name in RUNS}
    for seed in range(3):
        for name, inputs in RUNS.items():
            results[name].append(
                rows.measure(BENCHMARKS / "drop_in_speed/row.py", inputs | {"seed": seed})
            )

    lines, medians = [], []
    for name, runs in results.items():
        rates, whole = ([run[key] for run in runs] for key in ("rate", "whole_rate"))
        medians.append(statistics.median(rates))
        spread = f"{medians[-1]:,.1f} ({min(rates):,.1f} to {max(rates):,.1f})"
        scores = ", ".join(f"{run['score']:.1f}" for run in runs if run["score"] is not None)
        lines.append([name, spread, f"{statistics.median(whole):,.1f}", scores])
    print_table(["Run", "Steps a second", "With start-up", "Score in the first 96 episodes"], lines)
    compiled, parallel = medians[1] / medians[0], medians[3] / medians[2]
    print(
        f"Ours is {compiled:.0f}x plain Keras (target 100); actors give {parallel:.1f}x (target 7)."
    )
    return int(compiled < 100 or parallel < 7)


if __name__ == "__main__":
    sys.exit(main())
