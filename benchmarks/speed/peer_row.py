"""One row: Stable-Baselines3 or SBX on a workload, with no monitor and no logging."""

import functools
import importlib
import time

import gymnasium
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.common import rows, workloads

UNTIMED_ROUNDS = 2


class Stopwatch(BaseCallback):
    """Reads the clock between rounds, when all updates for the steps so far are done."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[float, int]] = []

    def _on_rollout_start(self) -> None:
        if self.model._n_updates:
            self.marks.append((time.time(), self.model.num_timesteps))

    def _on_step(self) -> bool:
        timed = self.marks[UNTIMED_ROUNDS - 1 :]
        return len(timed) < 2 or timed[-1][0] - timed[0][0] < given["seconds"]


class OneConvolution(BaseFeaturesExtractor):
    """Our default trunk for MinAtar."""

    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, 16 * (space.shape[0] - 2) * (space.shape[1] - 2))
        self.convolution = torch.nn.Conv2d(space.shape[2], 16, 3)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.convolution(frames.permute(0, 3, 1, 2)).relu().flatten(1)


given = rows.inputs()
work = workloads.WORKLOADS[given["workload"]]
torch.set_num_threads(given["threads"])
policy, options, settings = "MlpPolicy", {"net_arch": work.hidden}, {}
if work.env.startswith("MinAtar"):
    options["features_extractor_class"] = OneConvolution
if work.env.startswith("ALE"):
    policy, options = "CnnPolicy", {"net_arch": []}  # It ends in a layer of 512 already.
if work.algorithm == "DQN":
    settings = {
        "target_update_interval": int(workloads.TARGET_INTERVAL_UPDATES / work.updates_per_step),
        "exploration_final_eps": workloads.EPSILON_END,
        "exploration_fraction": workloads.EPSILON_DECAY_SHARE * work.steps / 10**9,
    }
model = getattr(importlib.import_module(given["library"]), work.algorithm)(
    policy,
    DummyVecEnv([functools.partial(workloads.make_env, work.env)] * given["envs"]),
    seed=given["seed"],
    policy_kwargs=options,
    batch_size=work.batch_size,
    train_freq=given["steps_per_round"] // given["envs"],
    gradient_steps=int(given["steps_per_round"] * work.updates_per_step),
    learning_rate=workloads.LEARNING_RATE,
    buffer_size=work.buffer_size,
    learning_starts=work.warmup_steps,
    **settings,
)
model.learn(10**9, callback=(watch := Stopwatch()))
(started_at, first), (ended_at, last) = watch.marks[UNTIMED_ROUNDS - 1], watch.marks[-1]
rows.report({"steps_per_second": round((last - first) / (ended_at - started_at), 1)})
