"""Does each algorithm learn with its default settings? Exits with 1 if a task misses its target."""

import argparse
import json
import statistics
import sys
from typing import NamedTuple

from rows import HERE, Rows, add_row_flags, print_table


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    score: float
    seeds: int
    seeds_to_pass: int


TASKS = [
    Task("D3QN", "CartPole-v1", 100_000, 475, 10, 9),
    Task("D3QN", "Acrobot-v1", 100_000, -90, 5, 4),
    Task("D3QN", "LunarLander-v3", 300_000, 200, 5, 4),
    Task("D3QN", "MinAtar/Breakout-v1", 500_000, 8, 1, 1),
    *(Task(name, "Pendulum-v1", 20_000, -170, 5, 4) for name in ("DDPG", "TD3", "SAC")),
    *(Task(name, "LunarLanderContinuous-v3", 150_000, 200, 3, 2) for name in ("TD3", "SAC")),
    Task("SAC", "InvertedPendulum-v5", 50_000, 950, 3, 2),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    envs, algorithms = (sorted({task[field] for task in TASKS}) for field in (1, 0))
    parser.add_argument("--envs", nargs="+", choices=envs, default=envs)
    parser.add_argument("--algorithms", nargs="+", choices=algorithms, default=algorithms)
    parser.add_argument("--seeds", nargs="+", type=int, help="By default, each task's own.")
    parser.add_argument("--settings", type=json.loads, default={}, help="Overrides, as JSON.")
    add_row_flags(parser, "learning")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)

    lines, all_met = [], True
    for task in TASKS:
        if task.env not in arguments.envs or task.algorithm not in arguments.algorithms:
            continue
        row = {
            "algorithm": task.algorithm,
            "env": task.env,
            "steps": task.steps,
            "settings": arguments.settings,
        }
        results = [
            rows.measure(HERE / "learning_row.py", {**row, "seed": seed})
            for seed in arguments.seeds or range(task.seeds)
        ]
        solved = sum(result["score"] >= task.score for result in results)
        all_met &= solved * task.seeds >= task.seeds_to_pass * len(results)
        lines.append(
            [
                task.env,
                task.algorithm,
                f"{task.steps:,}",
                f"{task.score:g}",
                f"{solved} of {len(results)}",
                ", ".join(f"{result['score']:g}" for result in results),
                f"{statistics.median(result['seconds'] for result in results):.0f}",
            ]
        )
    header = ["Env", "Algorithm", "Steps", "Target", "Reached", "Score by seed", "Seconds a run"]
    print_table(header, lines)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
