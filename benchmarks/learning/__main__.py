"""Does each algorithm learn with its default settings? Exits with 1 if a seed misses its mark."""

import argparse
import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import peers
from benchmarks.common.comparison import Entry, compare, interleaved
from benchmarks.common.release import release_in
from benchmarks.common.rows import BENCHMARKS, ROOT, Row, Rows, add_row_flags, print_table
from benchmarks.learning.tasks import GYMNASIUM, MEMORY, PPO, UNTIDY, Task, mark_of
from keras_rl_parallel.common.text import number

TABLES = {"untidy": UNTIDY, "gymnasium": GYMNASIUM, "ppo": PPO, "memory": MEMORY}
PARTS = (*TABLES, "peer", "release")
PEER_TASKS = [
    Task("SAC", "Robot", 15_000, None),
    *(Task(name, "Inventory", 60_000, None) for name in ("DQN", "PPO")),
]
MOST_TIME_BESIDE_RELEASE, SOLVING_SEEDS = 1.3, 9
LEAST_SPEED, SPEED_SEEDS = 0.95, 5


def learn(tasks: list[Task], rows: Rows, arguments: argparse.Namespace) -> bool:
    inputs = [
        {"algorithm": task.algorithm, "env": task.env, "units": task.units, "steps": task.steps}
        | {
            "settings": arguments.settings
            | ({"recurrent": task.recurrent} if task.recurrent else {})
        }
        for task in tasks
    ]
    lines, all_met = [], True
    for task, results in zip(
        tasks, measure("learning/our_row.py", tasks, inputs, rows, arguments), strict=True
    ):
        mark = mark_of(task)
        reached = sum(result["score"] >= mark for result in results)
        all_met &= reached == len(results)
        env = task.env if task.units == "usual" else f"{task.env}, {task.units}"
        cells = [
            env,
            f"{task.algorithm}, {task.recurrent}" if task.recurrent else task.algorithm,
            f"{task.steps:,}",
            number(mark),
            f"{reached} of {len(results)}",
        ]
        lines.append([*cells, *scores_and_seconds(results)])
    print_table(["Env", "Algorithm", "Steps", "Mark", "Reached", "Score by seed", "Seconds"], lines)
    return all_met


def learn_with_peer(tasks: list[Task], rows: Rows, arguments: argparse.Namespace) -> None:
    inputs = [
        {
            "algorithm": task.algorithm,
            "env": task.env,
            "steps": task.steps,
            "normalizes": normalizes,
        }
        for task in tasks
        for normalizes in (False, True)
    ]
    python, twice = (
        peers.python_for("stable_baselines3", arguments.peers),
        [task for task in tasks for _ in range(2)],
    )
    lines = [
        [
            row["env"],
            row["algorithm"],
            "Yes" if row["normalizes"] else "No",
            *scores_and_seconds(results),
        ]
        for row, results in zip(
            inputs,
            measure("learning/peer_row.py", twice, inputs, rows, arguments, python),
            strict=True,
        )
    ]
    print_table(["Env", "Stable-Baselines3", "VecNormalize", "Score by seed", "Seconds"], lines)


def time_beside_release(rows: Rows, root: Path) -> bool:
    """One run at a time, as these are timed."""
    checkout = release_in(root)
    versions = {"now": {}, "release": {"checkout": str(checkout)}}
    small = {
        name: Entry("speed/our_row.py", {"workload": "small"} | where)
        for name, where in versions.items()
    }
    runs = interleaved(rows, small, SPEED_SEEDS).values()
    lines = [compare("small, steps a second", "steps_per_second", *runs, LEAST_SPEED)]
    for env in ("CartPole-v1", "Pendulum-v1"):
        entries = {
            name: Entry("speed/our_solving_row.py", {"env": env, "settings": {}} | where)
            for name, where in versions.items()
        }
        runs = interleaved(rows, entries, SOLVING_SEEDS)
        for field, target in [("seconds", MOST_TIME_BESIDE_RELEASE), ("steps", None)]:
            lines.append(
                compare(f"{env}, {field} to solve", field, *runs.values(), target, most=True)
            )
    print_table(["Measure", "Now", "Release", "Ratio", "Target", "Met"], [x.cells() for x in lines])
    return all(line.is_met for line in lines)


def measure(
    script: str,
    tasks: list[Task],
    inputs: list[Row],
    rows: Rows,
    arguments: argparse.Namespace,
    python: Path | str = sys.executable,
) -> list[list[Row]]:
    """For each task, its results by seed."""
    with ThreadPoolExecutor(arguments.jobs) as pool:
        futures = [
            [
                pool.submit(rows.measure, BENCHMARKS / script, row | {"seed": seed}, python)
                for seed in arguments.seeds or range(task.seeds)
            ]
            for task, row in zip(tasks, inputs, strict=True)
        ]
    return [[future.result() for future in seeds] for seeds in futures]


def scores_and_seconds(results: list[Row]) -> list[str]:
    seconds = statistics.median(result["seconds"] for result in results)
    return ["; ".join(number(result["score"]) for result in results), f"{seconds:.0f}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    envs = sorted({task.env for tasks in TABLES.values() for task in tasks})
    parser.add_argument("--envs", nargs="+", choices=envs, default=envs)
    parser.add_argument("--seeds", nargs="+", type=int, help="By default, each task's own.")
    parser.add_argument("--settings", type=json.loads, default={}, help="Overrides, as JSON.")
    parser.add_argument("--jobs", type=int, default=2, help="Runs at once, where none is timed.")
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers")
    add_row_flags(parser, "learning")
    arguments = parser.parse_args()
    rows, all_met = Rows(arguments.results, fresh=arguments.fresh), True

    def chosen(part: str, tasks: list[Task]) -> list[Task]:
        return [task for task in tasks if task.env in arguments.envs and part in arguments.parts]

    for tasks in filter(None, [chosen(*table) for table in TABLES.items()]):
        all_met &= learn(tasks, rows, arguments)
    if tasks := chosen("peer", PEER_TASKS):
        learn_with_peer(tasks, rows, arguments)
    if "release" in arguments.parts:
        all_met &= time_beside_release(rows, arguments.peers)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
