"""The settings that change over a run's steps: the chance of a random action, and the discount."""

import dataclasses
import math
from typing import Any, NamedTuple

from keras_rl_parallel.actors.policies import EpsilonGreedy, Policy, RepeatedRandomActions
from keras_rl_parallel.algorithms.config import AgentConfig, CommonConfig

_AUTO_DECAY_SHARE = 0.2
_PRESET_DECAY_SHARE, _PRESET_DECAY_STEPS = 0.05, 5000
_IDLE_UNTIL = 0.6  # Of the budget. Later, an idle policy is taken to be the best one.
_GAMMA_RISES_FROM, _GAMMA_RISES_UNTIL = 0.4, 0.8  # Shares of the budget.


@dataclasses.dataclass
class EpisodeVariation:
    """How the run's episodes have differed from its first, which steers the schedules."""

    first: list[float] | None = None  # Its return and its length.
    returns_vary: bool = False
    lengths_vary: bool = False
    alike_until: int = 0  # The last step at which there were several episodes, and all were alike.
    last_return: float | None = None
    best_return: float | None = None
    # The last step at which the policy was idle: no episode had ever ended early or gained
    # anything, and two in a row had paid the same, least cost.
    idle_at: int = 0

    @classmethod
    def from_stored(cls, stored: dict[str, Any] | None) -> "EpisodeVariation":
        """Format 1 has none, and its schedules took no notice of episodes."""
        return cls(**stored) if stored else cls(returns_vary=True, lengths_vary=True)

    def add(self, episode_return: float, length: int, step: int) -> None:
        is_repeat = episode_return == self.last_return == self.best_return
        self.last_return = episode_return
        if self.best_return is None or episode_return > self.best_return:
            self.best_return = episode_return
        if self.first is None:
            self.first = [episode_return, length]
            return
        self.returns_vary |= episode_return != self.first[0]
        self.lengths_vary |= length != self.first[1]
        if not (self.returns_vary or self.lengths_vary):
            self.alike_until = step
        elif is_repeat and episode_return <= 0 and not self.lengths_vary:
            self.idle_at = step


class RunProgress(NamedTuple):
    """Where a run stands, for whatever changes over its steps.

    Attributes:
        step: The run's count of env steps.
        schedule_steps: The steps that "auto" schedules are spread over, once a budget has set them.
        variation: How the episodes so far have differed.
        is_warming_up: Whether the first update is still to come at this step.
    """

    step: int
    schedule_steps: float | None
    variation: EpisodeVariation
    is_warming_up: bool


def epsilon_greedy(config: AgentConfig, progress: RunProgress) -> Policy:
    """The policy for discrete actions that the `epsilon` settings and `max_action_repeat` give."""
    epsilon, repeat = epsilon_at(config, progress), config.max_action_repeat
    if repeat == 1:
        return EpsilonGreedy(epsilon)
    return RepeatedRandomActions(EpsilonGreedy(), epsilon, repeat, ends_on_feedback=True)


def epsilon_at(config: AgentConfig, progress: RunProgress) -> float:
    """The chance of a random action.

    An "auto" decay waits at its middle while all episodes are alike, as none is better.
    It also begins again, from 1 and twice as fast, when the policy has become idle. That happens
    where moving has a cost and the goal has not been found, as the agent learns to stand still.
    """
    start, end, variation = config.epsilon_start, config.epsilon_end, progress.variation
    step, schedule_steps = progress.step, progress.schedule_steps or math.inf
    span, least = decay_steps(config, schedule_steps), end
    if config.epsilon_decay_steps == "auto":
        if start and 0 < variation.idle_at <= min(step, _IDLE_UNTIL * schedule_steps):
            least = max(end, 1 - 2 * (step - variation.idle_at) / span)
        step -= int(max(0, variation.alike_until - span / 2))
    epsilon = end if step >= span else start + (end - start) * step / span
    return max(epsilon, least) if least > end else epsilon


def decay_steps(config: AgentConfig, schedule_steps: float) -> float:
    if isinstance(given := config.epsilon_decay_steps, int):
        return given
    shorter = max(_PRESET_DECAY_SHARE * schedule_steps, _PRESET_DECAY_STEPS)
    return min(_AUTO_DECAY_SHARE * schedule_steps, shorter if config.preset else math.inf)


def gamma_at(config: CommonConfig, progress: RunProgress) -> float:
    """Where episodes differ in return but not in length, the discount starts short and lengthens.

    Such a task has no goal or failure to look ahead to, and rewards from far ahead are mostly noise
    until the near ones are understood. The run's best model may come from any stage.
    """
    first, last, variation = config.gamma_start, config.gamma, progress.variation
    awaits_a_goal = variation.alike_until and not variation.returns_vary
    if first is None or first >= last or variation.lengths_vary or awaits_a_goal:
        return last
    spent = progress.step / (progress.schedule_steps or math.inf)
    share = (spent - _GAMMA_RISES_FROM) / (_GAMMA_RISES_UNTIL - _GAMMA_RISES_FROM)
    return last if share >= 1 else first + (last - first) * max(0.0, share)
