"""Takes batches from the env's units to those that the learner works in."""

import dataclasses
import math
from typing import Protocol

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.replay.chunk import Chunk
from keras_rl_parallel.replay.standardization import ObservationStatistics
from keras_rl_parallel.replay.statistics import FeatureStatistics, Moments
from keras_rl_parallel.replay.storage import Transitions

_UPDATES_AVERAGED = 500
_SHARE_OF_SPREAD = 0.3  # The learner's unit, as a share of the targets' spread.
_MOST_SPREADS_IN_A_REWARD = 10
_LONGEST_HORIZON = 10_000
_LEAST_CHANGE = 0.1  # Of the scale, or in deviations. Each change costs a rewrite of layers.


@dataclasses.dataclass
class ValueScale:
    """The shift and scale of `reward_scale="auto"`, which bring values near to 0 and 1.

    They follow the mean and the spread of the TD targets, as in Pop-Art (van Hasselt et al., 2016).
    A value in the env's units is `shift + scale * value` in the learner's.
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


@dataclasses.dataclass(frozen=True, eq=False)
class Units:
    """The units of the learner's networks. The defaults are the env's own.

    A network's output stands for `shift + scale * output`. The first layers of a user's networks
    take `(input - inputs[0]) * inputs[1]`.
    """

    shift: float = 0.0
    scale: float = 1.0
    scales_values: bool = False
    inputs: Array | None = None  # [2, features]

    def values(self, outputs: Array) -> Array:
        return self.shift + self.scale * outputs.astype(np.float64)


ENV_UNITS = Units()


class LayerInputs(Protocol):
    """What the first layers of a user's networks get."""

    @property
    def is_centred(self) -> list[Array]:
        """For each layer, whether each feature may be shifted as well as scaled."""

    def __call__(self, observations: Array) -> list[Array]:
        """For each layer, [rows, features]."""


class Scaling:
    """A run's statistics of observations and rewards. With none, it changes nothing."""

    def __init__(
        self,
        observations: Moments | ObservationStatistics | None = None,
        layer_inputs: LayerInputs | None = None,
        values: ValueScale | None = None,
    ) -> None:
        self.observations = observations
        self._layer_inputs = layer_inputs
        centred = layer_inputs.is_centred if layer_inputs else []
        self._layers = [FeatureStatistics(len(each), clips=False) for each in centred]
        self.values = values
        self._units = Units()

    def add(self, chunk: Chunk) -> None:
        if self.observations:
            self.observations.add(chunk.observations)
        if self._layer_inputs and self._layers:
            # Nothing clips these, so every observation that a batch can hold must count.
            seen = np.concatenate([chunk.observations, chunk.final_observations])
            for statistics, rows in zip(self._layers, self._layer_inputs(seen), strict=True):
                statistics.add(rows)
        if self.values:
            self.values.add_rewards(chunk.rewards)

    def apply(self, steps: Transitions) -> tuple[Transitions, Array | None, Units]:
        """The steps for the learner, the observations' statistics, and the units of both."""
        statistics = self.observations.statistics() if self.observations else None
        if isinstance(self.observations, ObservationStatistics):
            standardize = self.observations.standardize
            first, following = (
                standardize(leaves) if isinstance(leaves, list) else standardize([leaves])[0]
                for leaves in (steps.observation, steps.next_observation)
            )
            steps = steps._replace(observation=first, next_observation=following)
        self._revise_inputs()
        if self.values and self.values.revise():
            self._use_values(self.values)
        if (units := self._units).scales_values:
            # The target is reward + discount * value, and that value lacks the shift.
            reward = steps.reward - (1 - steps.discount.astype(np.float64)) * units.shift
            steps = steps._replace(reward=(reward / units.scale).astype(np.float32))
        return steps, statistics, units

    def add_targets(self, units: Units, q: Array, td_errors: Array, weights: Array) -> None:
        """Take in a block's results. `q` is of its last batch."""
        if self.values and units.scales_values:
            errors = units.scale * td_errors[-1].astype(np.float64)
            self.values.add_targets(units.values(q), errors, weights[-1], len(td_errors))

    def get_state(self) -> dict[str, Array]:
        arrays = {f"layer_inputs_{n}": each.get_state() for n, each in enumerate(self._layers)}
        if self._units.inputs is not None:
            arrays["input_units"] = self._units.inputs
        if self.observations:
            arrays["moments"] = self.observations.get_state()
        if self.values:
            arrays["value_scale"] = np.array(dataclasses.astuple(self.values), np.float64)
        return arrays

    def set_state(self, arrays: dict[str, Array]) -> None:
        """A part that the stored run lacked starts afresh."""
        self._units = Units(inputs=arrays.get("input_units") if self._layers else None)
        for number, statistics in enumerate(self._layers):
            stored = arrays.get(f"layer_inputs_{number}", np.zeros(0))
            if stored.shape == statistics.get_state().shape:
                statistics.set_state(stored)
            else:
                self._units = Units()
        if self.observations:
            self.observations.set_state(arrays["moments"])
        if self.values and "value_scale" in arrays:
            values = ValueScale(*arrays["value_scale"].tolist())
            self.values = dataclasses.replace(values, gamma=self.values.gamma)
            self._use_values(self.values)

    def _use_values(self, values: ValueScale) -> None:
        if values.scale:
            self._units = Units(values.shift, values.scale, True, self._units.inputs)

    def _revise_inputs(self) -> None:
        if not (self._layer_inputs and any(each.is_stale for each in self._layers)):
            return
        _, _, mean, deviation = np.hstack([each.summary() for each in self._layers])
        # If nothing moves, centring would leave only zeros, where a ReLU has no gradient.
        centre = mean * np.concatenate(self._layer_inputs.is_centred) * deviation.any()
        size = np.hypot(deviation, mean - centre)
        gain = np.divide(1, size, np.zeros_like(size), where=size > 1e-30)
        if (old := self._units.inputs) is not None:
            change = np.maximum(np.abs(centre - old[0]) * gain, np.abs(size * old[1] - (gain > 0)))
            if change.max() < _LEAST_CHANGE:
                return
        # As the learner's variables will hold them.
        inputs = np.array([centre, gain], np.float32).astype(np.float64)
        self._units = dataclasses.replace(self._units, inputs=inputs)
