"""Builds the replay and the limiter that an agent's settings describe."""

import numpy as np

from keras_rl_parallel.agents.config import AgentConfig
from keras_rl_parallel.common.machine import total_memory
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.replay.buffers import PrioritizedReplay, UniformReplay
from keras_rl_parallel.replay.limiter import Limiter
from keras_rl_parallel.replay.moments import Moments, is_normalized
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.standardization import ObservationStatistics, Standardization
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.training.budget import AUTO_WARMUP_SHARE, Budget
from keras_rl_parallel.training.options import given_or

_AUTO_BUFFER_SIZE = 100_000
_AUTO_WARMUP_STEPS, _PRESET_WARMUP_STEPS = 1000, 250
_AUTO_N_STEP = 3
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


def normalizer_for(
    config: AgentConfig, spaces: Spaces, *, has_own_networks: bool
) -> bool | Standardization:
    """What goes in front of the networks. With "auto", a user's own are scaled from within."""
    if config.normalize_observations != "auto":
        leaves = spaces.observation.leaves
        return bool(config.normalize_observations) and any(map(is_normalized, leaves))
    standardization = Standardization.of(spaces.observation)
    return standardization if standardization.leaves and not has_own_networks else False


def observation_statistics(
    normalizer: bool | Standardization, spaces: Spaces
) -> Moments | ObservationStatistics | None:
    if isinstance(normalizer, Standardization):
        return ObservationStatistics(normalizer)
    return Moments(spaces.observation) if normalizer else None


def new_experience(
    config: AgentConfig, spaces: Spaces, scaling: Scaling, seed: int, budget: Budget
) -> tuple[UniformReplay, Limiter]:
    n_step = given_or(config.n_step, _AUTO_N_STEP)
    storage = Storage(spaces, replay_capacity(config, spaces), n_step=n_step, gamma=config.gamma)
    parts = storage, np.random.default_rng(seed), scaling
    cuts_returns = config.n_step == "auto" and isinstance(spaces.action, DiscreteActions)
    alpha, beta = config.priority_exponent, config.importance_exponent
    replay = (
        PrioritizedReplay(*parts, alpha=alpha, beta=beta, cuts_returns=cuts_returns)
        if config.prioritized
        else UniformReplay(*parts, cuts_returns=cuts_returns)
    )
    longest = _PRESET_WARMUP_STEPS if config.preset else _AUTO_WARMUP_STEPS
    automatic = int(min(longest, AUTO_WARMUP_SHARE * budget.steps_left))
    # A share of the episodes is not known in steps until the run gets there.
    may_end_early = config.warmup_steps == "auto" and budget.episodes is not None
    warmup = given_or(config.warmup_steps, automatic)
    return replay, Limiter(config.updates_per_step, warmup, may_end_early)
