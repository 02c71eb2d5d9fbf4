"""The chance of a random action over a run's steps."""

import math

from keras_rl_parallel.agents.config import AgentConfig

_AUTO_DECAY_SHARE = 0.2
_PRESET_DECAY_SHARE, _PRESET_DECAY_STEPS = 0.05, 5000


def epsilon_at(config: AgentConfig, step: int, horizon: float | None) -> float:
    """`horizon` is the run's budget in steps, if that is known yet."""
    start, end = config.epsilon_start, config.epsilon_end
    span = decay_steps(config, horizon or math.inf)
    return end if step >= span else start + (end - start) * step / span


def decay_steps(config: AgentConfig, horizon: float) -> float:
    if isinstance(given := config.epsilon_decay_steps, int):
        return given
    shorter = max(_PRESET_DECAY_SHARE * horizon, _PRESET_DECAY_STEPS)
    return min(_AUTO_DECAY_SHARE * horizon, shorter if config.preset else math.inf)
