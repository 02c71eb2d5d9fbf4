"""Actors over Ray against local ones, and how many transitions and actors one learner can take.

It makes network namespaces, so run it as root. Keep the machine otherwise idle. Exits with 1 if the
target is missed.
"""

import argparse
import statistics
import sys

from benchmarks.common.rows import BENCHMARKS, Row, Rows, add_row_flags, print_table

ACTORS, REPEATS, TARGET = 16, 3, 0.9
SENDER_STEP_SECONDS = 0.05
INTAKES = {
    "4 numbers, hardly any updates": {"frames": False, "updates_per_step": 0.0001},
    "4 numbers, the small workload's updates": {"frames": False, "updates_per_step": 0.25},
    "Atari frames, hardly any updates": {"frames": True, "updates_per_step": 0.0001},
}


def spread(results: list[Row], key: str, digits: int = 0) -> str:
    values = sorted(result[key] for result in results)
    low, middle, high = (f"{v:,.{digits}f}" for v in (values[0], median(results, key), values[-1]))
    return f"{middle} ({low} to {high})"


def median(results: list[Row], key: str) -> float:
    return statistics.median(result[key] for result in results)


def over_ray(rows: Rows) -> bool:
    here, there = [], []
    for repeat in range(REPEATS):
        inputs = {"envs": ACTORS, "repeat": repeat}
        here.append(rows.measure(BENCHMARKS / "slow_envs/row.py", inputs | {"library": "ours"}))
        there.append(rows.measure(BENCHMARKS / "cluster/ray_row.py", inputs | {"library": "ray"}))
    ratio = median(there, "steps_per_second") / median(here, "steps_per_second")
    lines = [
        ["Steps a second, local", spread(here, "steps_per_second", 1)],
        ["Steps a second, over Ray", spread(there, "steps_per_second", 1)],
        [f"Their ratio (target {TARGET})", f"{ratio:.2f}"],
        *([f"Cores: {part}", spread(there, part, 2)] for part in ("gateway", "relays", "ray")),
        ["Megabytes of a relay", spread(there, "relay_megabytes")],
    ]
    print_table([f"{ACTORS} actors of the slow workload", "Median (range)"], lines)
    return ratio >= TARGET


def senders(rows: Rows) -> None:
    script, lines = BENCHMARKS / "cluster/senders_row.py", []
    for name, inputs in INTAKES.items():
        inputs = inputs | {"actors": ACTORS, "step_seconds": 0}
        results = [rows.measure(script, inputs | {"repeat": repeat}) for repeat in range(REPEATS)]
        lines.append([name, spread(results, "steps_per_second")])
    print_table(["Senders that never wait", "Transitions a second"], lines)

    lines = []
    for updates in (0.25, 0.0001):
        for actors in (128 << doublings for doublings in range(7)):
            inputs = {"frames": False, "updates_per_step": updates, "actors": actors}
            result = rows.measure(script, inputs | {"step_seconds": SENDER_STEP_SECONDS})
            share = result["steps_per_second"] * SENDER_STEP_SECONDS / actors
            lines.append([f"{actors:,}", str(updates), f"{share:.2f}", result["bottleneck"]])
            if share < TARGET:
                break
    print_table(["Senders of 20 steps a second", "Updates a step", "Share", "Busiest"], lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_row_flags(parser, "cluster")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)
    is_met = over_ray(rows)
    senders(rows)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
