"""Envs that cannot be solved from one observation alone."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


def cartpole_without_velocities() -> gymnasium.Env[Any, Any]:
    positions = Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda observation: observation[::2], positions
    )


class Cue(gymnasium.Env[Any, Any]):
    """Shows a cue, then `delay` steps of noise, and pays 1 if the action after those recalls it."""

    observation_space = Box(-1, 1, (3,))  # The cue, noise, and whether to answer now.
    action_space = Discrete(2)

    def __init__(self, delay: int = 30) -> None:
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        is_over = self.time > self.delay
        self.time += 1
        recalls = is_over and action == self.cue
        return self._observation(), float(recalls), is_over, False, {"success": recalls}

    def _observation(self) -> Any:
        cue = (2 * self.cue - 1) * (self.time == 0)
        return np.array([cue, self.np_random.uniform(-1, 1), self.time > self.delay], np.float32)
