"""The tasks of the learning benchmark, their envs, and the mark that each has to reach."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks.learning import memory_envs, untidy_envs

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
own_envs = importlib.import_module("own_envs")

# Apart from the seeds that training and model selection use.
FRESH_SEED, FRESH_EPISODES = 2_000_000_000, 100
_SHARE_OF_CONTROLLER = 0.8


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    mark: float | None  # None: four fifths of the way from a random policy to the env's controller.
    units: str = "usual"
    seeds: int = 3
    recurrent: str | None = None


GYMNASIUM = [
    Task("D3QN", "CartPole-v1", 100_000, 475, seeds=10),
    Task("D3QN", "Acrobot-v1", 100_000, -90, seeds=5),
    Task("D3QN", "LunarLander-v3", 300_000, 200, seeds=5),
    Task("D3QN", "MinAtar/Breakout-v1", 500_000, 8, seeds=1),
    *(Task(name, "Pendulum-v1", 20_000, -170, seeds=5) for name in ("DDPG", "TD3", "SAC")),
    *(Task(name, "LunarLanderContinuous-v3", 150_000, 200) for name in ("TD3", "SAC")),
    Task("SAC", "InvertedPendulum-v5", 50_000, 950),
]
PPO = [
    Task("PPO", "CartPole-v1", 100_000, 475),
    Task("PPO", "Pendulum-v1", 200_000, -200),
    *(Task("PPO", env, 1_000_000, 240) for env in ("LunarLander-v3", "LunarLanderContinuous-v3")),
    Task("PPO", "Robot", 300_000, 0.95),
    Task("PPO", "Inventory", 300_000, -150_000),
]
MEMORY = [
    Task(name, env, 300_000, mark, recurrent=cell)
    for cell in ("lstm", "gru")
    for name in ("PPO", "D3QN")
    for env, mark in (("cartpole_without_velocities", 450), ("Cue", 0.95))
]
ODD_UNITS = ("odd observations", "rewards x 1e4", "rewards x 1e-4")
UNTIDY = [
    *(Task(name, "Robot", 15_000, 0.95) for name in ("DDPG", "TD3", "SAC")),
    Task("D3QN", "Inventory", 60_000, -150_000),
    *(Task("D3QN", "CartPole-v1", 50_000, 475, units) for units in ODD_UNITS),
    *(Task("SAC", "Pendulum-v1", 12_000, -200, units) for units in ODD_UNITS),
    Task("D3QN", "MountainCar-v0", 120_000, -110),
    *(Task(name, "MountainCarContinuous-v0", 50_000, 90) for name in ("TD3", "SAC")),
    Task("SAC", "Greenhouse", 10_000, None),
    Task("D3QN", "Courier", 40_000, None),
    Task("D3QN", "Trader", 30_000, None),
    Task("D3QN", "Maintenance", 40_000, None),
    Task("SAC", "Ferry", 20_000, None),
]
_SCALES_AND_SHIFTS = {
    "CartPole-v1": ((1000, 100, 0.05, 1), (5000, 0, 0, 300)),
    "Pendulum-v1": ((500, 500, 0.01), (1000, 1000, 0)),
}


def maker(name: str, units: str = "usual") -> str | Callable[[], gym.Env]:
    if name.startswith("MinAtar"):
        importlib.import_module("minatar.gym").register_envs()
    if units != "usual":
        return functools.partial(in_other_units, name, units)
    modules = own_envs, untidy_envs, memory_envs
    return next((getattr(module, name) for module in modules if hasattr(module, name)), name)


def in_other_units(name: str, units: str) -> gym.Env:
    env = gym.make(name)
    if units != "odd observations":
        return gym.wrappers.TransformReward(env, lambda reward: reward * _reward_factor(units))
    scale, shift = np.float32(_SCALES_AND_SHIFTS[name])
    space = gym.spaces.Box(-np.inf, np.inf, scale.shape)
    return gym.wrappers.TransformObservation(env, lambda values: values * scale + shift, space)


def score_of(name: str, units: str, returns: list[float], infos: list[dict[str, Any]]) -> float:
    """The mean return in the env's usual units, or for the robot the share of arrivals."""
    if name == "Robot":
        return float(np.mean([info["success"] for info in infos]))
    return float(np.mean(returns)) / _reward_factor(units)


def play(name: str, act: Callable[[Any], Any], first_seed: int) -> float:
    """The score of a function from observation to action, on fresh episodes."""
    env, returns, infos = maker(name)(), [], []
    for seed in range(first_seed, first_seed + FRESH_EPISODES):
        (observation, _), total, is_over = env.reset(seed=seed), 0.0, False
        while not is_over:
            observation, reward, terminated, truncated, info = env.step(act(observation))
            total, is_over = total + reward, terminated or truncated
        returns.append(total)
        infos.append(info)
    return score_of(name, "usual", returns, infos)


def mark_of(task: Task) -> float:
    if task.mark is not None:
        return task.mark
    (actions := maker(task.env).action_space).seed(0)
    random = play(task.env, lambda _: actions.sample(), FRESH_SEED)
    controller = play(task.env, getattr(untidy_envs, f"{task.env.lower()}_controller"), FRESH_SEED)
    return random + _SHARE_OF_CONTROLLER * (controller - random)


def _reward_factor(units: str) -> float:
    return float(units.removeprefix("rewards x ")) if units.startswith("rewards") else 1.0
