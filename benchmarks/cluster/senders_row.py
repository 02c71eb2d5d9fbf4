"""One row: a real `fit`, whose gateway only pretends to have a cluster behind it."""

import json
import sys
import time
from unittest import mock

import gymnasium
import numpy as np

import keras_rl_parallel as krp
from benchmarks.common import rows
from benchmarks.common.workloads import SMALL
from keras_rl_parallel.callbacks.base import BuiltInCallback, Progress

SETTLING_SECONDS, WINDOW_SECONDS = 4, 10


class Spaces(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, frames: bool) -> None:
        shape, dtype = ((84, 84, 4), np.uint8) if frames else ((4,), np.float32)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, dtype)


class Window(BuiltInCallback):
    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def on_progress(self, progress: Progress) -> None:
        now, history = time.monotonic(), self.agent.history
        wait = (0, SETTLING_SECONDS, WINDOW_SECONDS, np.inf)[len(self.marks)]
        if history.updates and (not self.marks or now - self.marks[-1][0] >= wait):
            self.marks.append((now, history.steps))
        self.agent.stop_training = len(self.marks) == 3


def main(given: rows.Row) -> None:
    agent = krp.D3QN(
        lambda: Spaces(given["frames"]),
        hidden=SMALL.hidden,
        batch_size=SMALL.batch_size,
        buffer_size=SMALL.buffer_size,
        updates_per_step=given["updates_per_step"],
        warmup_steps=100,
        double=False,
        dueling=False,
        prioritized=False,
        n_step=1,
    )
    command = [sys.executable, rows.BENCHMARKS / "cluster/senders.py", json.dumps(given)]
    window = Window()
    with (
        mock.patch("keras_rl_parallel.runtime.cluster.connection.reachable", str),
        mock.patch("keras_rl_parallel.runtime.local.python_command", return_value=command),
    ):
        options = {"actors": given["actors"], "envs_per_actor": 1, "eval_every": None, "verbose": 0}
        history = agent.fit(10**10, cluster="auto", callbacks=[window], **options)
    (start, first), (end, last) = window.marks[1:]
    rate = round((last - first) / (end - start))

    rows.report({"steps_per_second": rate, "bottleneck": history.bottleneck})


if __name__ == "__main__":
    main(rows.inputs())
