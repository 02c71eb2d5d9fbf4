"""The settings that change over a run's steps: the chance of a random action, and the discount."""

import math

from keras_rl_parallel.agents.config import AgentConfig
from keras_rl_parallel.training.state import RunState

_AUTO_DECAY_SHARE = 0.2
_PRESET_DECAY_SHARE, _PRESET_DECAY_STEPS = 0.05, 5000
_IDLE_UNTIL = 0.6  # Of the budget. Later, an idle policy is taken to be the best one.
_GAMMA_RISES_FROM, _GAMMA_RISES_UNTIL = 0.4, 0.8  # Shares of the budget.


def epsilon_at(config: AgentConfig, state: RunState, step: int) -> float:
    """An "auto" decay waits at its middle while all episodes are alike, as none is better.

    It also begins again, from 1 and twice as fast, when the policy has become idle. That happens
    where moving has a cost and the goal has not been found, as the agent learns to stand still.
    """
    start, end, variety = config.epsilon_start, config.epsilon_end, state.variety
    horizon = state.horizon or math.inf
    span, least = decay_steps(config, horizon), end
    if config.epsilon_decay_steps == "auto":
        if start and 0 < variety.idle_at <= min(step, _IDLE_UNTIL * horizon):
            least = max(end, 1 - 2 * (step - variety.idle_at) / span)
        step -= int(max(0, variety.alike_until - span / 2))
    epsilon = end if step >= span else start + (end - start) * step / span
    return max(epsilon, least) if least > end else epsilon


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
