"""Does D3QN learn with its default settings? Exits with 1 if a task misses its target."""

import argparse
import json
import statistics
import sys
from typing import NamedTuple

from rows import HERE, Rows, add_row_flags, print_table


class Task(NamedTuple):
    steps: int
    score: float
    seeds: int
    share_to_pass: float


TASKS = {
    "CartPole-v1": Task(100_000, 475, 10, 0.9),
    "Acrobot-v1": Task(100_000, -90, 5, 0.8),
    "LunarLander-v3": Task(300_000, 200, 5, 0.8),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, help="By default, each task's own.")
    parser.add_argument("--settings", type=json.loads, default={}, help="Overrides, as JSON.")
    add_row_flags(parser, "learning")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)

    lines, all_met = [], True
    for env in arguments.envs:
        task = TASKS[env]
        row = {"env": env, "steps": task.steps, "settings": arguments.settings}
        results = [
            rows.measure(HERE / "learning_row.py", {**row, "seed": seed})
            for seed in arguments.seeds or range(task.seeds)
        ]
        solved = sum(result["score"] >= task.score for result in results)
        all_met &= solved >= task.share_to_pass * len(results)
        lines.append(
            [
                env,
                f"{task.steps:,}",
                f"{task.score:g}",
                f"{solved} of {len(results)}",
                ", ".join(f"{result['score']:g}" for result in results),
                f"{statistics.median(result['seconds'] for result in results):.0f}",
            ]
        )
    print_table(["Env", "Steps", "Target", "Reached", "Score by seed", "Seconds a run"], lines)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
