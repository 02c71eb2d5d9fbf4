"""Trains on the browser example while its Chromium is killed again and again.

Exits with 1 unless the task is learned and no browser is left.
"""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

import psutil

import keras_rl_parallel as krp

ENV = f"{Path(__file__).resolve().parents[2] / 'examples/browser_env.py'}:BrowserEnv"
BEST_RETURN = 5


def browsers(scratch: str) -> list[psutil.Process]:
    """This run's browsers and drivers, wherever they ended up. Its TMPDIR marks them."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_live = "chrom" in process.name() and process.status() != psutil.STATUS_ZOMBIE
            if is_live and scratch in [process.environ().get("TMPDIR"), *process.cmdline()]:
                found.append(process)
    return found


class BrowserKiller(krp.callbacks.Callback):
    def __init__(self, scratch: str, every: int) -> None:
        self.scratch, self.every, self.kills = scratch, every, 0

    def on_episode_end(self, episode: int, logs: dict) -> None:
        if (episode + 1) % self.every:
            return
        with contextlib.suppress(psutil.Error, IndexError):
            drivers = [p for p in browsers(self.scratch) if p.name() == "chromedriver"]
            random.choice(drivers).children()[0].kill()
            self.kills += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--kill-every", type=int, default=12, help="Episodes between kills.")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "(?s).*The actor is restarted")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["TMPDIR"] = scratch  # A killed browser cannot remove its profile.
        agent, killer = krp.D3QN(ENV), BrowserKiller(scratch, arguments.kill_every)
        history = agent.fit(
            arguments.steps, actors=arguments.actors, run_dir=f"{scratch}/run", callbacks=[killer]
        )
        score = agent.restore_best().evaluate(5, actors=1).mean
        left = browsers(scratch)
    print(f"kills {killer.kills}, restarts {history.restarts}, score {score}, left {len(left)}")
    return int(bool(left) or score < BEST_RETURN or not (killer.kills and history.restarts))


if __name__ == "__main__":
    sys.exit(main())
