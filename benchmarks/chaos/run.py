"""One start of the chaos run: resume CartPole in the given folder, on an env full of faults."""

import ctypes
import json
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import gymnasium

FAULT_CHANCE = 1 / 1200


def _raise() -> None:
    raise ConnectionError("the simulator went away")


FAULTS = {
    "exception": _raise,
    "exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "hang in Python": lambda: time.sleep(1000),
    "hang in C": lambda: [ctypes.PyDLL(None).sleep(1000) for _ in range(2)],
    "nan": lambda: None,
}


class Chaotic(gymnasium.Wrapper):
    def __init__(self, tally: Path) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._tally = tally
        self._dice = random.Random()
        self._child: subprocess.Popen | None = None

    def step(self, action: int) -> tuple:
        self._child = self._child or subprocess.Popen(["sleep", "1000"], start_new_session=True)
        observation, *rest = super().step(action)
        if self._dice.random() < FAULT_CHANCE:
            kind = self._dice.choice(list(FAULTS))
            with self._tally.open("a") as file:
                file.write(kind + "\n")
            FAULTS[kind]()
            observation = observation * float("nan")
        return observation, *rest


if __name__ == "__main__":
    import keras_rl_parallel as krp

    given = json.loads(sys.argv[1])
    folder = Path(given["folder"])
    warnings.simplefilter("ignore")
    agent = krp.D3QN(lambda: Chaotic(folder / "faults.txt"), buffer_size=given["buffer_size"])
    agent.fit(
        given["steps"],
        actors=3,
        envs_per_actor=1,
        run_dir=folder / "run",
        resume=True,
        checkpoint_every=0.1,
        step_timeout=1,
        eval_env="CartPole-v1",
        verbose=0,
    )
