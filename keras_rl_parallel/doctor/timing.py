"""Times an agent's update on made-up data, with no env and no actors."""

import contextlib
import time
from typing import Any

import numpy as np

from keras_rl_parallel.agents.agent import Agent, run_of
from keras_rl_parallel.envs.observations import split_leaves
from keras_rl_parallel.learner.keras_learner import KerasLearner
from keras_rl_parallel.networks.translation import probe_observations
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.storage import Transitions


def made_up_sample(agent: Agent[Any], learner: KerasLearner) -> Sample:
    spaces, rng = run_of(agent).algorithm.spaces, np.random.default_rng(0)
    shape = (learner.block_capacity, learner.batch_size)
    observations = probe_observations(spaces.observation, shape[0] * shape[1])
    leaves = [
        np.ascontiguousarray(leaf).reshape(*shape, *leaf.shape[1:])
        for leaf in split_leaves(observations)
    ]
    actions = np.zeros((*shape, *spaces.action.stored_shape), spaces.action.stored_dtype)
    ones = np.ones(shape, np.float32)
    steps = Transitions(leaves, actions, rng.random(shape, np.float32), 0.9 * ones, leaves)
    noise = rng.standard_normal((*shape, learner.noise_size), np.float32)
    statistics = learner.weights()[: learner.statistics_size]
    return Sample(steps, ones, ones, 0, noise, statistics)


def seconds_per_update(agent: Agent[Any], seconds: float = 1.0) -> float:
    """It trains the agent's learner on noise, so pass an agent made for the purpose."""
    learner = run_of(agent).prepare_learner()
    sample = made_up_sample(agent, learner)
    with contextlib.closing(learner.new_feed()) as feed:
        feed.put(sample)
        ends: list[float] = []  # The first block compiles, and is not counted.
        while len(ends) < 3 or ends[-1] - ends[0] < seconds:
            feed.put(sample)
            learner.run_block(feed, sample)()
            ends.append(time.perf_counter())
    return float(np.median(np.diff(ends))) / learner.block_capacity
