"""One row: three agents on four slow envs, of which one crashes now and then."""

import functools
import os
import random
import time

import gymnasium
import numpy as np

import keras_rl_parallel as krp
from benchmarks.common import rows


class SlowAim(gymnasium.Env):
    """Pays for an action near its observation. Episodes take 20 steps."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, step_seconds: float, reset_seconds: float, crashes: float = 0) -> None:
        self._step_seconds, self._reset_seconds = step_seconds, reset_seconds
        self._crashes = crashes

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        time.sleep(self._reset_seconds)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple:
        time.sleep(self.np_random.exponential(self._step_seconds))
        if random.SystemRandom().random() < self._crashes:
            os._exit(1)
        self._steps += 1
        reward = -float(np.abs(action - self._mark).sum())
        return self._observe(), reward, self._steps == 20, False, {}

    def _observe(self) -> np.ndarray:
        self._mark = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self._mark


given = rows.inputs()
envs = {
    "20 ms": functools.partial(SlowAim, 0.02, 0.1),
    "50 ms": functools.partial(SlowAim, 0.05, 0.25),
    "100 ms": functools.partial(SlowAim, 0.1, 0.5),
    "50 ms, crashing": functools.partial(SlowAim, 0.05, 0.25, crashes=0.005),
}
result = krp.sweep([krp.DDPG, krp.TD3, krp.SAC], envs, seconds=given["seconds"], verbose=2)
rows.report(
    {
        "seconds": round(time.time() - given["launched_at"], 1),
        "scored": sum(len(row["seed_scores"]) == 3 for row in result.leaderboard),
        "restarts": sum(row["restarts"] for row in result.leaderboard),
    }
)
