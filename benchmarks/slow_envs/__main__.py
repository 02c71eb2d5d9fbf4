"""Envs that only sleep: our rate against what the sleeps allow, and against SubprocVecEnv.

Keep the machine otherwise idle. Exits with 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.common.peers import python_for
from benchmarks.common.rows import BENCHMARKS, ROOT, Rows, add_row_flags, print_table
from benchmarks.slow_envs.env import STEPS_PER_ENV_AND_SECOND


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=ROOT / ".peers")
    add_row_flags(parser, "slow")
    arguments = parser.parse_args()
    rows, script = Rows(arguments.results, fresh=arguments.fresh), BENCHMARKS / "slow_envs/row.py"
    python = python_for("stable_baselines3", arguments.peers)
    few = rows.measure(script, {"library": "ours", "envs": 16})
    peer = rows.measure(script, {"library": "stable_baselines3", "envs": 16}, python)
    many = rows.measure(script, {"library": "ours", "envs": 64})
    ppo = rows.measure(script, {"library": "our PPO", "envs": 16})

    rate, most_rate = few["steps_per_second"], STEPS_PER_ENV_AND_SECOND
    at_least = {
        "16 actors, share of what the sleeps allow": (rate / (16 * most_rate), 0.9),
        "64 actors, the same": (many["steps_per_second"] / (64 * most_rate), 0.85),
        "PPO with 16 actors, the same": (ppo["steps_per_second"] / (16 * most_rate), 0.9),
        "16 actors, against SubprocVecEnv's rate": (rate / peer["steps_per_second"], 3.5),
    }
    memory = few["megabytes"] / peer["megabytes"]
    lines = [[name, f"{got:.2f}", f"at least {least}"] for name, (got, least) in at_least.items()]
    lines.append(["16 actors, against its summed PSS", f"{memory:.2f}", "at most 0.6"])
    print_table(["Measure", "Ratio", "Target"], lines)
    return int(memory > 0.6 or any(got < least for got, least in at_least.values()))


if __name__ == "__main__":
    sys.exit(main())
