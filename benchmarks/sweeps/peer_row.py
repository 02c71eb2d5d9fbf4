"""One row: the grid trained in full by Stable-Baselines3, a reused process a core."""

import concurrent.futures
import itertools
import os
import time

import gymnasium
import sweeps_grid as grid
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from benchmarks.common import rows

ENVS, STEPS_PER_ROUND = 16, 256


def train(learning_rate: float, gamma: float, seed: int) -> float:
    torch.set_num_threads(1)
    envs = DummyVecEnv([lambda: gymnasium.make(grid.ENV, disable_env_checker=True)] * ENVS)
    model = DQN(
        "MlpPolicy",
        envs,
        learning_rate=learning_rate,
        gamma=gamma,
        seed=seed,
        policy_kwargs={"net_arch": grid.HIDDEN},
        batch_size=grid.BATCH_SIZE,
        train_freq=STEPS_PER_ROUND // ENVS,
        gradient_steps=int(STEPS_PER_ROUND * grid.UPDATES_PER_STEP),
        buffer_size=100_000,
        learning_starts=1000,
        target_update_interval=500,
        exploration_fraction=0.2,
    )
    return float(evaluate_policy(model.learn(grid.STEPS), VecMonitor(envs), 20)[0])


if __name__ == "__main__":
    given = rows.inputs()
    settings = list(itertools.product(*grid.SPACE.values(), [given["seed"]]))
    with concurrent.futures.ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        scores = list(pool.map(train, *zip(*settings, strict=True)))
    rows.report({"seconds": round(time.time() - given["launched_at"], 1), "best": max(scores)})
