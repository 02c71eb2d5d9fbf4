"""The "slow" workload's env, and the memory of a process tree."""

import contextlib
import time

import gymnasium
import numpy as np
import psutil

STEP_SECONDS, RESET_SECONDS, EPISODE_STEPS = 0.05, 0.25, 20
STEPS_PER_ENV_AND_SECOND = EPISODE_STEPS / (EPISODE_STEPS * STEP_SECONDS + RESET_SECONDS)


class Slow(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (4,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        time.sleep(RESET_SECONDS)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple:
        time.sleep(self.np_random.exponential(STEP_SECONDS))
        self._steps += 1
        return self._observe(), float(action), self._steps == EPISODE_STEPS, False, {}

    def _observe(self) -> np.ndarray:
        return self.np_random.uniform(-1, 1, 4).astype(np.float32)


def summed_pss_megabytes() -> int:
    total, me = 0, psutil.Process()
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return round(total / 1e6)
