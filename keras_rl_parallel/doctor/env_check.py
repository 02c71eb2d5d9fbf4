"""Plays an env at random for a moment, to check its contract and time it."""

import contextlib
import dataclasses
import os
import statistics
import time

import numpy as np

from keras_rl_parallel.actors.policies import random_policy
from keras_rl_parallel.actors.programs import blank_model
from keras_rl_parallel.actors.vector_rollout import rollout_of
from keras_rl_parallel.common import machine
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.checked import CheckedEnv
from keras_rl_parallel.envs.copies import CannotCopy
from keras_rl_parallel.envs.observations import image_layout, split_leaves
from keras_rl_parallel.envs.source import InspectedEnv

_MOST_STEPS = 5000
_LEAST_STEPS = 3
_SECONDS = 3.0
_BARE_ACTOR_BYTES = 45 << 20
_FEWEST_LEVELS = 64  # Of float32, over an element's range.


@dataclasses.dataclass
class EnvReport:
    steps: int = 0
    episode_lengths: list[int] = dataclasses.field(default_factory=list)
    step_seconds: float = 0.0
    reset_seconds: float = 0.0
    busy_share: float = 1.0
    actor_bytes: int = 0
    can_copy: bool = True
    findings: list[str] = dataclasses.field(default_factory=list)


def check_env(inspected: InspectedEnv) -> EnvReport:
    """Play and time an env. A broken contract is an EnvError, and a lesser flaw a finding."""
    report, memory = EnvReport(), machine.tree_memory(os.getpid())
    try:
        inspected.source.portable()
    except CannotCopy as error:
        report.can_copy = False
        report.findings.append(f"It cannot be sent to actors ({error}), so only one copy can run.")
    env = inspected.source.make(0, limit=None, place="this process")
    with contextlib.closing(env):
        first = env.reset(0).copy()
        started = time.perf_counter()
        if env.reset(0).tobytes() != first.tobytes():
            report.findings.append(
                "The same seed gave two different first observations, so evaluations are noisier "
                'and mode="sync" cannot repeat. Seed the env\'s randomness in `reset`.'
            )
        report.reset_seconds = time.perf_counter() - started
        _play(env, report)
        report.actor_bytes = _BARE_ACTOR_BYTES + max(0, machine.tree_memory(os.getpid()) - memory)
    return report


def _play(env: CheckedEnv, report: EnvReport) -> None:
    rollout, actions = rollout_of(env, np.random.default_rng(0)), env.spaces.action
    forward, policy = blank_model(actions.size).compile(), random_policy(actions)
    rollout.reset(0, 0)
    seconds, rewards = list[float](), set[float]()
    extremes: dict[int, Array] = {}
    leaves = env.spaces.observation.leaves
    cpu, started = machine.tree_cpu_seconds(os.getpid()), time.perf_counter()
    while len(seconds) < _LEAST_STEPS or (
        len(seconds) < _MOST_STEPS and time.perf_counter() - started < _SECONDS
    ):
        turn = rollout.step(forward, policy)
        seconds.append(turn.seconds)
        rewards.update(turn.rewards)
        for index, (values,) in enumerate(split_leaves(rollout.observations.copy())):
            if leaves[index].dtype == "float32" and not image_layout(leaves[index])[0]:
                low, high = extremes.get(index, (values, values))
                extremes[index] = np.array([np.minimum(low, values), np.maximum(high, values)])
        if turn.ended:
            report.episode_lengths.append(env.episode_length)
            rollout.reset(0)
    share = (machine.tree_cpu_seconds(os.getpid()) - cpu) / (time.perf_counter() - started)
    report.steps, report.step_seconds = len(seconds), statistics.median(seconds)
    report.busy_share = min(1.0, share)

    if not report.episode_lengths and env.limit is None:
        report.findings.append(
            f"No episode ended in {report.steps:,} steps, and there is no time limit. "
            "If none ever does, set `max_episode_steps`."
        )
    if rewards == {0}:
        report.findings.append("Every reward was 0. Learning needs random play to find some.")
    for low, high in extremes.values():
        size = np.maximum(-low, high)
        if (is_coarse := (low < high) & (high - low < _FEWEST_LEVELS * np.spacing(size))).any():
            report.findings.append(
                f"An element near {np.max(size * is_coarse):.4g} changes by less than float32 can "
                "show well. Give its Box `dtype=np.float64`, and return it as that."
            )
