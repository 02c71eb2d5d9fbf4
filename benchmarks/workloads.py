"""The "small" workload, which every library runs: plain DQN, 64-64, on CartPole."""

import numpy as np

ENV = "CartPole-v1"
HIDDEN = [64, 64]
BATCH_SIZE = 64
UPDATES_PER_STEP = 0.25
LEARNING_RATE = 1e-3
# With values near 100, plain DQN's Huber loss all but ignores the rare falls, and learning stalls.
REWARD_SCALE = 0.1
BUFFER_SIZE = 100_000
WARMUP_STEPS = 1_000
TARGET_INTERVAL_UPDATES = 250
EPSILON_END = 0.02
EPSILON_DECAY_SHARE = 0.2
# Timing starts after this share of the steps, when imports and compilation are long over.
UNTIMED_SHARE = 0.2


def peak_return(returns: list[float]) -> int:
    """The best mean of 100 training episodes in a row."""
    return round(float(np.convolve(returns, np.ones(100) / 100, "valid").max()))
