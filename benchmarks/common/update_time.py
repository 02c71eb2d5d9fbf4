"""Times an agent's update on made-up data, with no env and no actors."""

import contextlib
import time
from typing import Any

import numpy as np

from keras_rl_parallel.agents.agent import Agent, run_of


def seconds_per_update(agent: Agent[Any], seconds: float) -> float:
    """The median over full blocks. It trains the agent on noise."""
    learner = run_of(agent).prepare_learner()
    sample = learner.made_up_sample(learner.block_capacity)
    with contextlib.closing(learner.new_feed()) as feed:
        feed.put(sample)
        ends: list[float] = []  # The first block compiles, and is not counted.
        while len(ends) < 3 or ends[-1] - ends[0] < seconds:
            feed.put(sample)
            learner.run_block(feed, sample)()
            ends.append(time.perf_counter())
    return float(np.median(np.diff(ends))) / learner.block_capacity
