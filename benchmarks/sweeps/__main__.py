"""Halving beside the full sweep and Stable-Baselines3, and a sweep of slow envs on a clock.

Keep the machine otherwise idle for `time` and `clock`. Exits with 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.common.peers import python_for
from benchmarks.common.rows import BENCHMARKS, ROOT, Rows, add_row_flags, print_table

OURS, PEER, CLOCK = (BENCHMARKS / f"sweeps/{name}_row.py" for name in ("our", "peer", "clock"))
REPEATS, SEEDS = 5, 3
CLOCK_SECONDS = 300


def compare_methods(rows: Rows, arguments: argparse.Namespace) -> bool:
    lines, shares, ties, agreements, same_choices = [], [], [], 0, 0
    for repeat in range(REPEATS):
        seeds = list(range(SEEDS * repeat, SEEDS * (repeat + 1)))
        full, halving = (
            rows.measure(OURS, {"method": method, "seeds": seeds}) for method in ("full", "halving")
        )
        best, found = full["leaderboard"][0], halving["leaderboard"][0]
        least = best["score"] - best["ci95"]
        in_full = next(row for row in full["leaderboard"] if row["settings"] == found["settings"])
        shares.append(halving["steps"] / full["steps"])
        ties.append(sum(row["score"] >= least for row in full["leaderboard"][1:]))
        agreements += found["score"] >= least
        same_choices += in_full["score"] >= least
        lines.append(
            [
                f"{shares[-1]:.3f}",
                f"{best['settings']}: {best['score']:.0f} ± {best['ci95']:.0f}",
                str(ties[-1]),
                f"{found['settings']}: {found['score']:.0f}",
                f"{in_full['score']:.0f}",
            ]
        )
    header = ["Halving's share of the steps", "Full winner", "Others in its interval"]
    print_table([*header, "Halving's winner", "The same settings in the full sweep"], lines)
    print(
        f"Within the full winner's interval, of {REPEATS}: {agreements} by halving's own score, "
        f"and {same_choices} by its settings' score in the full sweep.\n"
    )
    return max(shares) <= 1 / 3 and max(ties) <= 4 and agreements >= 4


def compare_time(rows: Rows, arguments: argparse.Namespace) -> bool:
    python = python_for("stable_baselines3", arguments.peers)
    ours = rows.measure(OURS, {"method": "halving", "seeds": [0]})["seconds"]
    theirs = rows.measure(PEER, {"seed": 0}, python)["seconds"]
    print(
        f"One seed each: {ours:.0f} s, and Stable-Baselines3 {theirs:.0f} s: {theirs / ours:.1f}x."
    )
    return theirs / ours >= 5


def keep_the_clock(rows: Rows, arguments: argparse.Namespace) -> bool:
    result = rows.measure(CLOCK, {"seconds": CLOCK_SECONDS})
    print(
        f"{result['seconds']:.0f} s for a budget of {CLOCK_SECONDS}; {result['scored']} of 12 "
        f"pairs scored, with {result['restarts']} restarts."
    )
    return abs(result["seconds"] / CLOCK_SECONDS - 1) <= 0.1 and result["scored"] == 12


def main() -> int:
    parts = {"methods": compare_methods, "time": compare_time, "clock": keep_the_clock}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers")
    add_row_flags(parser, "sweeps")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)
    results = [parts[name](rows, arguments) for name in arguments.parts]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
