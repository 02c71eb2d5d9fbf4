"""Steps a second on the small workload, beside Stable-Baselines3 and SBX at their fastest.

Keep the machine otherwise idle. Exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import venv
from pathlib import Path

from rows import HERE, Row, Rows, add_row_flags, print_table

PEER_PACKAGES = ["torch==2.13.0", "stable-baselines3==2.9.*", "sbx-rl==0.28.*"]
OURS, PEER = HERE / "speed_row_ours.py", HERE / "speed_row_peer.py"
STEPS = 300_000
REPEATS = 3
MOST_ACTOR_MEGABYTES = 80
# Per peer: its name, our target ratio, and the steps of a trial and of a timed run.
PEERS = {
    "sbx": ("SBX", 2.0, 80_000, STEPS),
    "stable_baselines3": ("Stable-Baselines3", 12.0, 16_000, 50_000),
}
# Envs, env steps between rounds of updates, and PyTorch threads.
PEER_SETTINGS = [
    (1, 256, 1),
    (16, 256, 1),
    (64, 256, 1),
    (64, 1024, 1),
    (64, 1024, 2),
    (256, 1024, 1),
    (256, 4096, 1),
]


def install_peers(folder: Path) -> Path:
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != PEER_PACKAGES:
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
        stamp.write_text("\n".join(PEER_PACKAGES))
    return python


def fastest_setting(rows: Rows, library: str, python: Path) -> Row:
    settings = [
        {"library": library, "envs": envs, "steps_per_round": steps, "threads": threads}
        for envs, steps, threads in PEER_SETTINGS
    ]
    trial = {"steps": PEERS[library][2], "seed": 0}
    return max(settings, key=lambda s: rows.measure(PEER, s | trial, python)["steps_per_second"])


def median(results: list[Row], name: str) -> float:
    return statistics.median(result[name] for result in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".peers")
    add_row_flags(parser, "speed")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)
    python = install_peers(arguments.peers.absolute())

    entries = {
        "ours": (OURS, {"steps": STEPS}, sys.executable),
        "ours, all of D3QN": (OURS, {"steps": STEPS, "all_of_d3qn": True}, sys.executable),
        "ours, evaluation on": (OURS, {"steps": STEPS, "eval_every": "auto"}, sys.executable),
        "ours, actors=0": (OURS, {"steps": STEPS, "actors": 0}, sys.executable),
    }
    targets = {"ours, actors=0": 1.0}
    for library, (title, target, _, steps) in PEERS.items():
        best = fastest_setting(rows, library, python)
        name = f"{title}, {best['envs']} envs, {best['steps_per_round']} steps a round"
        entries[name], targets[name] = (PEER, best | {"steps": steps}, python), target

    results: dict[str, list[Row]] = {name: [] for name in entries}
    for seed in range(REPEATS):  # Interleaved, so that a slow spell of the machine hits all alike.
        for name, (script, inputs, interpreter) in entries.items():
            results[name].append(rows.measure(script, inputs | {"seed": seed}, interpreter))

    lines, all_met = [], True
    for name, runs in results.items():
        rates = [run["steps_per_second"] for run in runs]
        ratio = median(results["ours"], "steps_per_second") / statistics.median(rates)
        all_met &= ratio >= targets.get(name, 0)
        lines.append(
            [
                name,
                f"{statistics.median(rates):,.0f} ({min(rates):,} to {max(rates):,})",
                f"{ratio:.2f}x" + (f" (target {targets[name]:g}x)" if name in targets else ""),
                f"{median(runs, 'updates_per_step'):.3f}",
                f"{median(runs, 'startup_seconds'):.1f}",
                *(
                    ", ".join(f"{run[name]:.0f}" for run in runs if name in run)
                    for name in ("peak_return", "score")
                ),
            ]
        )
    header = ["Run", "Steps a second", "Ours is", "Updates a step", "Start-up, s"]
    print_table([*header, "Peak training return", "Best model"], lines)
    megabytes = max(run["actor_megabytes"] for run in results["ours"])
    print(f"An actor takes {megabytes:.0f} MB resident (target: at most {MOST_ACTOR_MEGABYTES}).")
    return 0 if all_met and megabytes <= MOST_ACTOR_MEGABYTES else 1


if __name__ == "__main__":
    sys.exit(main())
