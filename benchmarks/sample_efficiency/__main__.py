"""How far a few steps get, with the preset or with a teacher. Exits with 1 if a median misses."""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.release import release_in
from benchmarks.common.rows import BENCHMARKS, ROOT, Row, Rows, add_row_flags, print_table
from keras_rl_parallel.common.text import number

ROW = BENCHMARKS / "sample_efficiency/row.py"
LOWEST_SHARE_OF_ARRIVALS = 0.7


class Task(NamedTuple):
    algorithm: str
    steps: int
    mark: float | None  # None: the teacher's score on the same episodes.
    teacher: str | None = None  # Without one, the agent has the preset.
    seeds: int = 3


TASKS = {
    "Robot": Task("SAC", 2000, 0.95, "robot_controller"),
    "Inventory": Task("D3QN", 60_000, None, "reorder_rule"),
    "Pendulum-v1": Task("SAC", 3000, -200),
    "LunarLander-v3": Task("D3QN", 40_000, 200),
    "HalfCheetah-v5": Task("SAC", 50_000, 6400),
    "Hopper-v5": Task("SAC", 100_000, 2850, seeds=1),
}


def median(results: list[Row], field: str) -> float:
    return statistics.median(result[field] for result in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--release", action="store_true", help="Run its preset on HalfCheetah too.")
    parser.add_argument("--jobs", type=int, default=2, help="Runs at once.")
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers")
    add_row_flags(parser, "sample_efficiency")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)
    tasks = {env: TASKS[env]._asdict() | {"env": env} for env in arguments.envs}
    if arguments.release:
        earlier = {"seeds": 1, "checkout": str(release_in(arguments.peers))}
        tasks = {"release": tasks["HalfCheetah-v5"] | earlier} | tasks
    with ThreadPoolExecutor(arguments.jobs) as pool:
        futures = {
            name: [pool.submit(rows.measure, ROW, task | {"seed": n}) for n in range(task["seeds"])]
            for name, task in tasks.items()
        }
    results = {name: [each.result() for each in seeds] for name, seeds in futures.items()}
    lines, all_met = [], True
    for name, found in results.items():
        mark = tasks[name]["mark"] or median(found, "teachers_score")
        is_met = median(found, "score") >= mark
        if name == "Robot":
            is_met &= min(min(each["evaluations"]) for each in found) >= LOWEST_SHARE_OF_ARRIVALS
        if name == "HalfCheetah-v5" and arguments.release:
            is_met &= median(found, "seconds") <= median(results["release"], "seconds")
        all_met &= is_met or name == "release"
        scores, seconds = (
            "; ".join(number(each["score"]) for each in found),
            median(found, "seconds"),
        )
        cells = f"{tasks[name]['steps']:,}", number(mark), scores, f"{seconds:.0f}"
        lines.append([name, *cells, "Yes" if is_met else "No"])
    print_table(["Env", "Steps", "Mark", "Score by seed", "Seconds", "Met"], lines)
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
