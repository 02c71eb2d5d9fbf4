"""Ten million steps with a million stored: what checkpoints cost, and whether memory stays flat.

Exits with 1 if checkpoints take 2% of the run, or memory grows by 5% once the replay is full.
"""

import argparse
import sys
import tempfile
import time

import keras_rl_parallel as krp
from benchmarks.common.workloads import SMALL
from benchmarks.slow_envs.env import summed_pss_megabytes
from keras_rl_parallel.training.trainer import Trainer

BUFFER_SIZE = 1_000_000


class Memory(krp.callbacks.Callback):
    """Reads the memory at each million steps once the replay is full, and near the end."""

    def __init__(self, steps: int) -> None:
        self.marks = [*range(BUFFER_SIZE + 100_000, steps, BUFFER_SIZE), steps - 20_000]
        self.megabytes: list[int] = []

    def on_episode_end(self, episode: int, logs: dict) -> None:
        if self.marks and logs["step"] >= self.marks[0]:
            del self.marks[0]
            self.megabytes.append(summed_pss_megabytes())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    steps = parser.parse_args().steps

    pauses, checkpoint_if_due = [], Trainer._checkpoint_if_due

    def timed(run: Trainer) -> None:
        earlier, started = run._checkpointed_at, time.monotonic()
        checkpoint_if_due(run)
        if run._checkpointed_at != earlier:
            pauses.append(time.monotonic() - started)

    Trainer._checkpoint_if_due = timed
    agent = krp.D3QN(
        SMALL.env,
        hidden=SMALL.hidden,
        batch_size=SMALL.batch_size,
        updates_per_step=SMALL.updates_per_step,
        buffer_size=BUFFER_SIZE,
    )
    memory = Memory(steps)
    with tempfile.TemporaryDirectory() as folder:
        history = agent.fit(steps, run_dir=folder, callbacks=[memory], verbose=0)
    cost, growth = sum(pauses) / history.seconds, memory.megabytes[-1] / memory.megabytes[0] - 1
    print(
        f"{len(pauses)} checkpoints took {sum(pauses):.2f} of {history.seconds:.0f} s: {cost:.2%}"
    )
    print(f"Summed PSS in MB: {memory.megabytes}, a growth of {growth:.1%}")
    return int(cost >= 0.02 or growth >= 0.05)


if __name__ == "__main__":
    sys.exit(main())
