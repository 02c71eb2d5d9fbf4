"""Trains CartPole through hundreds of env faults, and 30 kills, hang-ups and full disks.

After each kill it checks that no process is left and that the checkpoint holds each of its
transitions exactly once. A full disk is a limit of 0 on the size of the run's files, which makes
every write fail. Run it again to go on. Exits with 1 if anything fails.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import psutil

import keras_rl_parallel as krp
from benchmarks.common.rows import BENCHMARKS
from keras_rl_parallel.agents.agent import run_of

STEPS, KILLS, LEAST_FAULTS, SOLVED = 300_000, 30, 200, 475
BUFFER_SIZE = 400_000  # Nothing is overwritten, so every step can be counted.
TAG = "KRP_CHAOS"
ENDINGS = ("kill -9 during a save", "kill -9", "SIGHUP", "kill -9", "a full disk, then kill -9")


def survivors(tag: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(TAG) == tag and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def newest_checkpoint(folder: Path) -> Path | None:
    return max(folder.glob("run/checkpoints/[0-9]*.json"), default=None)


def fill_disk(run: subprocess.Popen, folder: Path) -> None:
    """For three seconds, after which the run must write a checkpoint again."""
    limits = resource.prlimit(run.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(run.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    time.sleep(3)
    before = newest_checkpoint(folder)
    resource.prlimit(run.pid, resource.RLIMIT_FSIZE, limits)
    while newest_checkpoint(folder) == before and run.poll() is None:
        time.sleep(0.05)


def live(folder: Path, kill: str | None) -> bool:
    """Run once, until one of `ENDINGS` or to the end. Return whether a save is left half done."""
    tag, before = uuid.uuid4().hex, newest_checkpoint(folder)
    given = json.dumps({"folder": str(folder), "steps": STEPS, "buffer_size": BUFFER_SIZE})
    run = subprocess.Popen(
        [sys.executable, BENCHMARKS / "chaos/run.py", given], env=os.environ | {TAG: tag}
    )

    def is_saving() -> bool:
        return any(folder.glob("run/checkpoints/.*"))

    if kill:
        while newest_checkpoint(folder) == before and run.poll() is None:
            time.sleep(0.05)
        time.sleep(random.uniform(0, 1.5))
        if "full disk" in kill:
            fill_disk(run, folder)
        while "save" in kill and not is_saving() and run.poll() is None:
            time.sleep(0.0005)
        run.send_signal(signal.SIGHUP if kill == "SIGHUP" else signal.SIGKILL)
    if run.wait() != {None: 0, "SIGHUP": 128 + signal.SIGHUP}.get(kill, -signal.SIGKILL):
        sys.exit(f"The run ended with code {run.returncode}.")
    deadline = time.monotonic() + 10
    while left := survivors(tag):
        if time.monotonic() > deadline:
            sys.exit(f"Processes are left: {left}")
        time.sleep(0.1)
    return is_saving()


def stored_steps(folder: Path, earlier: np.ndarray) -> np.ndarray:
    """Load the checkpoint as a user would, and check its transitions against the one before."""
    agent = krp.load(folder / "run", env="CartPole-v1")
    storage = run_of(agent).buffer.storage
    steps = storage.gather(np.flatnonzero(storage.has_step))
    rows = np.ascontiguousarray(np.column_stack([steps.observation, steps.action]))
    keys = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    missing = len(np.setdiff1d(earlier, keys)) if len(earlier) else 0
    doubled = len(keys) - len(np.unique(keys))
    if missing or doubled or len(keys) != agent.history.steps:
        sys.exit(f"{len(keys)} of {agent.history.steps} stored, {missing} lost, {doubled} doubled")
    return keys


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=BENCHMARKS / "results/chaos")
    folder = parser.parse_args().folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    tally = folder / "faults.txt"
    tally.touch()

    keys = np.array([])
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under `nohup`, the run would ignore it too.
    while (kills := sum(line in ENDINGS for line in tally.read_text().splitlines())) < KILLS:
        in_save = live(folder, ending := ENDINGS[kills % len(ENDINGS)])
        with tally.open("a") as file:
            file.write(f"{'kill -9' if 'save' in ending and not in_save else ending}\n")
        keys = stored_steps(folder, keys)
        print(f"kill {kills + 1}: {len(keys):,} steps, each stored once", flush=True)
    live(folder, None)
    keys = stored_steps(folder, keys)

    faults = collections.Counter(tally.read_text().splitlines())
    best = krp.load(folder / "run/best.keras", env="CartPole-v1")
    score = best.evaluate(100, verbose=0).mean
    print(f"{faults.total()} faults: {dict(faults)}")
    print(f"{len(keys):,} steps stored. The best model scores {score:.1f} on 100 fresh episodes.")
    return int(score < SOLVED or faults.total() < LEAST_FAULTS)


if __name__ == "__main__":
    sys.exit(main())
