"""One row of speed.py: Stable-Baselines3 or SBX on the small workload."""

import importlib
import time

import gymnasium
import numpy as np
import rows
import torch
import workloads as small
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv


class Stopwatch(BaseCallback):
    """Reads the clock between rounds, when all updates for the steps so far are done."""

    def __init__(self, untimed_steps: float) -> None:
        super().__init__()
        self.untimed_steps = untimed_steps
        self.first_update_at: float | None = None
        self.start: tuple[float, int, int] | None = None
        self.returns: list[float] = []
        self._running = np.zeros(given["envs"])

    def _on_rollout_start(self) -> None:
        if self.first_update_at is None:
            self.first_update_at = time.time() if self.model._n_updates else None
        elif self.start is None and self.model.num_timesteps >= self.untimed_steps:
            self.start = (time.time(), self.model.num_timesteps, self.model._n_updates)

    def _on_step(self) -> bool:
        rewards, dones = self.locals["rewards"], self.locals["dones"]
        self._running += rewards
        self.returns += self._running[dones].tolist()
        self._running[dones] = 0
        rewards *= small.REWARD_SCALE  # In place, before they are stored.
        return True


given = rows.inputs()
library = importlib.import_module(given["library"])
torch.set_num_threads(given["threads"])
# No Monitor, checker or logging: nothing that would slow the peer down.
envs = DummyVecEnv([lambda: gymnasium.make(small.ENV, disable_env_checker=True)] * given["envs"])
model = library.DQN(
    "MlpPolicy",
    envs,
    seed=given["seed"],
    policy_kwargs={"net_arch": small.HIDDEN},
    batch_size=small.BATCH_SIZE,
    train_freq=given["steps_per_round"] // given["envs"],
    gradient_steps=int(given["steps_per_round"] * small.UPDATES_PER_STEP),
    learning_rate=small.LEARNING_RATE,
    buffer_size=small.BUFFER_SIZE,
    learning_starts=small.WARMUP_STEPS,
    target_update_interval=int(small.TARGET_INTERVAL_UPDATES / small.UPDATES_PER_STEP),
    exploration_final_eps=small.EPSILON_END,
    exploration_fraction=small.EPSILON_DECAY_SHARE,
)
watch = Stopwatch(small.UNTIMED_SHARE * given["steps"])
model.learn(given["steps"], callback=watch)
started_at, steps, updates = watch.start
rows.report(
    {
        "steps_per_second": round((model.num_timesteps - steps) / (time.time() - started_at)),
        "updates_per_step": round((model._n_updates - updates) / (model.num_timesteps - steps), 4),
        "startup_seconds": round(watch.first_update_at - given["launched_at"], 2),
        "peak_return": small.peak_return(watch.returns),
    }
)
