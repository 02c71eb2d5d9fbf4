"""Builds the replay and the limiter that an agent's settings describe."""

import numpy as np

from keras_rl_parallel.agents.config import AgentConfig
from keras_rl_parallel.common.machine import total_memory
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.replay.buffers import PrioritizedReplay, UniformReplay
from keras_rl_parallel.replay.limiter import Limiter
from keras_rl_parallel.replay.moments import Moments, is_normalized
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.training.budget import AUTO_WARMUP_SHARE, Budget
from keras_rl_parallel.training.options import given_or

_AUTO_BUFFER_SIZE = 100_000
_AUTO_WARMUP_STEPS, _PRESET_WARMUP_STEPS = 1000, 250
_PRIORITY_BYTES = 16
_MAX_ROWS = 2**31 - 1  # Rows link to each other by int32.


def replay_capacity(config: AgentConfig, spaces: Spaces) -> int:
    """Rows to allocate. Raises ValueError now, not when the replay has filled the memory."""
    row_bytes = Storage.row_bytes(spaces) + _PRIORITY_BYTES * config.prioritized
    memory = total_memory()
    capacity = given_or(config.buffer_size, min(_AUTO_BUFFER_SIZE, memory // 4 // row_bytes))
    if capacity * row_bytes > 0.8 * memory or capacity > _MAX_ROWS:
        raise ValueError(
            f"buffer_size={capacity:,} needs {capacity * row_bytes / 1e9:,.1f} GB, but there are "
            f"{memory / 1e9:,.1f} GB of memory. Try {min(_MAX_ROWS, memory // 2 // row_bytes):,}."
        )
    return capacity


def normalizes(config: AgentConfig, spaces: Spaces) -> bool:
    return config.normalize_observations and any(map(is_normalized, spaces.observation.leaves))


def new_experience(
    config: AgentConfig, spaces: Spaces, seed: int, budget: Budget
) -> tuple[UniformReplay, Limiter]:
    storage = Storage(
        spaces, replay_capacity(config, spaces), n_step=config.n_step, gamma=config.gamma
    )
    rng = np.random.default_rng(seed)
    moments = Moments(spaces.observation) if normalizes(config, spaces) else None
    replay = (
        PrioritizedReplay(
            storage, rng, moments, alpha=config.priority_exponent, beta=config.importance_exponent
        )
        if config.prioritized
        else UniformReplay(storage, rng, moments)
    )
    longest = _PRESET_WARMUP_STEPS if config.preset else _AUTO_WARMUP_STEPS
    automatic = int(min(longest, AUTO_WARMUP_SHARE * budget.steps_left))
    # A share of the episodes is not known in steps until the run gets there.
    may_end_early = config.warmup_steps == "auto" and budget.episodes is not None
    warmup = given_or(config.warmup_steps, automatic)
    return replay, Limiter(config.updates_per_step, warmup, may_end_early)
