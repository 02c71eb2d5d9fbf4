"""`reward_scale="auto"`: the shift and scale that bring values near to 0 and 1 for the learner.

They follow the mean and the spread of the TD targets, as in Pop-Art (van Hasselt et al., 2016).
"""

import dataclasses
import math

import numpy as np

from keras_rl_parallel.common.arrays import Array

_UPDATES_AVERAGED = 500
_SHARE_OF_SPREAD = 0.3  # The learner's unit, as a share of the targets' spread.
_MOST_SPREADS_IN_A_REWARD = 10
_LONGEST_HORIZON = 10_000
_LEAST_CHANGE = 0.1  # Of the scale. Each change costs a rewrite of the last layers.


@dataclasses.dataclass
class ValueScale:
    """A value in the env's units is `shift + scale * value` in the learner's.

    The scale is 0 until there has been a reward other than 0, as nothing tells the units before.
    """

    gamma: float = 0.99
    may_shift: bool = True  # Not for a network with no bias in its last layer.
    shift: float = 0.0
    scale: float = 0.0
    rewards: int = 0
    reward_mean: float = 0.0
    reward_square: float = 0.0
    largest_reward: float = 0.0
    target_weight: float = 0.0  # Rises to 1, so that the averages below start unbiased.
    target_mean: float = 0.0
    target_variance: float = 0.0

    def add_rewards(self, rewards: Array) -> None:
        rewards = rewards.astype(np.float64)
        self.rewards += len(rewards)
        share = len(rewards) / self.rewards
        self.reward_mean += share * (float(rewards.mean()) - self.reward_mean)
        self.reward_square += share * (float(rewards @ rewards) / len(rewards) - self.reward_square)
        self.largest_reward = max(self.largest_reward, float(np.abs(rewards).max()))

    def add_targets(self, q: Array, td_errors: Array, weights: Array, updates: int) -> None:
        """Take in the last batch of a block of `updates`, in the env's units."""
        mean = float(np.average(q, weights=weights))
        variance = float(np.average(np.square(q - mean) + np.square(td_errors), weights=weights))
        rate = 1 - (1 - 1 / _UPDATES_AVERAGED) ** updates
        self.target_weight += rate * (1 - self.target_weight)
        share, change = rate / self.target_weight, mean - self.target_mean
        within = (1 - share) * self.target_variance + share * variance
        self.target_variance = within + share * (1 - share) * change**2
        self.target_mean += share * change

    def forget_targets(self) -> None:
        """For when the networks get other weights."""
        self.target_weight = self.target_mean = self.target_variance = 0.0

    def revise(self) -> bool:
        """Follow the statistics if they have moved far enough, and say whether they had."""
        mean = self.target_mean if self.target_weight else self.reward_mean
        # No return is beyond this, so values that have run away cannot take the units with them.
        bound = self.largest_reward / max(1 - self.gamma, 1 / _LONGEST_HORIZON)
        shift = min(max(mean, -bound), bound) if self.may_shift else 0.0
        # The rewards bound the spread from below, or sparse and constant ones would blow up.
        scale = _SHARE_OF_SPREAD * max(
            min(math.sqrt(self.target_variance + (mean - shift) ** 2), bound),
            math.sqrt(self.reward_square),
            self.largest_reward / _MOST_SPREADS_IN_A_REWARD,
        )
        change = max(abs(scale - self.scale), _SHARE_OF_SPREAD * abs(shift - self.shift))
        if has_moved := change > _LEAST_CHANGE * self.scale:
            self.shift, self.scale = shift, scale
        return has_moved
