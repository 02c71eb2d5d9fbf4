"""What every library runs for the throughput table. DQN is plain unless a row says otherwise."""

import importlib
import time
from typing import NamedTuple

import gymnasium

LEARNING_RATE = 1e-3
# With values near 100, plain DQN's Huber loss all but ignores the rare falls, and learning stalls.
REWARD_SCALE = 0.1
TARGET_INTERVAL_UPDATES = 250
EPSILON_END = 0.02
EPSILON_DECAY_SHARE = 0.2
# Timing starts after this share of the steps, when imports and compilation are long over.
UNTIMED_SHARE = 0.2


class Workload(NamedTuple):
    algorithm: str
    env: str
    hidden: list[int]
    batch_size: int
    updates_per_step: float
    steps: int  # A run of about ten seconds, for us.
    warmup_steps: int = 1000
    buffer_size: int = 100_000


WORKLOADS = {
    "small": Workload("DQN", "CartPole-v1", [64, 64], 64, 0.25, 500_000),
    "wide": Workload("DQN", "CartPole-v1", [256, 256], 64, 0.5, 45_000),
    "td3": Workload("TD3", "Pendulum-v1", [256, 256], 256, 1, 3000, 256),
    "sac": Workload("SAC", "Pendulum-v1", [256, 256], 256, 1, 2400, 256),
    "sac64": Workload("SAC", "Pendulum-v1", [64, 64], 100, 1, 45_000, 100),
    "minatar": Workload("DQN", "MinAtar/Breakout-v1", [128], 64, 0.25, 30_000),
    "atari": Workload("DQN", "ALE/Breakout-v5", [512], 32, 0.25, 1600, 128, 10_000),
    "computing": Workload("DQN", "computing", [64, 64], 64, 0.05, 8000, 256),
}
# Agents with default settings: the algorithm, the env, and the steps.
DEFAULTS = {
    "default D3QN": ("D3QN", "CartPole-v1", 40_000),
    "default SAC": ("SAC", "Pendulum-v1", 8000),
}
# On CartPole, with two networks of 64-64. Every library has 32 envs.
PPO_ENVS, PPO_ROUND_STEPS, PPO_EPOCHS, PPO_BATCH_SIZE = 32, 2048, 4, 256
SMALL = WORKLOADS["small"]


class Computing(gymnasium.Wrapper):
    """Works for 2 ms of processor time at each step."""

    def step(self, action: int) -> tuple:
        end = time.thread_time() + 0.002
        while time.thread_time() < end:
            pass
        return super().step(action)


def make_env(name: str) -> gymnasium.Env:
    """With no checker, which would slow a peer down."""
    if name == "computing":
        return Computing(make_env("CartPole-v1"))
    if name.startswith("MinAtar") and name not in gymnasium.registry:
        importlib.import_module("minatar.gym").register_envs()
    if not name.startswith("ALE"):
        return gymnasium.make(name, disable_env_checker=True)
    ale = importlib.import_module("ale_py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    env = gymnasium.make(name, frameskip=1, disable_env_checker=True)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env), 4)
