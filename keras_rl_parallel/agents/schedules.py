"""The settings that change over a run's steps: the chance of a random action, and the discount."""

import math

from keras_rl_parallel.agents.config import AgentConfig
from keras_rl_parallel.training.state import RunState

_AUTO_DECAY_SHARE = 0.2
_PRESET_DECAY_SHARE, _PRESET_DECAY_STEPS = 0.05, 5000
_GAMMA_RISES_FROM, _GAMMA_RISES_UNTIL = 0.4, 0.8  # Shares of the budget.


def epsilon_at(config: AgentConfig, state: RunState, step: int) -> float:
    """An "auto" decay waits at its middle while all episodes are alike, as none is better."""
    start, end = config.epsilon_start, config.epsilon_end
    span = decay_steps(config, state.horizon or math.inf)
    if config.epsilon_decay_steps == "auto":
        step -= int(max(0, state.variety.alike_until - span / 2))
    return end if step >= span else start + (end - start) * step / span


def decay_steps(config: AgentConfig, horizon: float) -> float:
    if isinstance(given := config.epsilon_decay_steps, int):
        return given
    shorter = max(_PRESET_DECAY_SHARE * horizon, _PRESET_DECAY_STEPS)
    return min(_AUTO_DECAY_SHARE * horizon, shorter if config.preset else math.inf)


def gamma_at(config: AgentConfig, state: RunState, step: int) -> float:
    """Where episodes differ in return but not in length, the discount starts short and lengthens.

    Such a task has no goal or failure to look ahead to, and rewards from far ahead are mostly noise
    until the near ones are understood. The run's best model may come from any stage.
    """
    first, last = config.gamma_start, config.gamma
    awaits_a_goal = state.variety.alike_until and not state.variety.returns_vary
    if first is None or first >= last or state.variety.lengths_vary or awaits_a_goal:
        return last
    share = (step / (state.horizon or math.inf) - _GAMMA_RISES_FROM) / (
        _GAMMA_RISES_UNTIL - _GAMMA_RISES_FROM
    )
    return last if share >= 1 else first + (last - first) * max(0.0, share)
