"""How a model's outputs become actions."""

import abc
import dataclasses
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions

LOG_STD_RANGE = (-20.0, 2.0)
# The nearest to 1 that a squashed action is taken to be, so that it can be unsquashed.
LARGEST_SQUASHED = 1 - 1e-6
_OU_PULL = 0.15


class Exploration(abc.ABC):
    @abc.abstractmethod
    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, noise: Array
    ) -> Any:
        """An action for each row of `outputs`, as the replay holds it.

        `blocked` marks actions that are not allowed. `noise` has a row for each env, which lasts
        through its episode, starts at 0, and is the exploration's to change.
        """

    @abc.abstractmethod
    def greedy(self) -> "Exploration":
        """The same way of acting, without chance."""

    def scalars(self) -> dict[str, float]:
        """What TensorBoard shows of it."""
        return {}


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy(Exploration):
    epsilon: float = 0.0

    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, noise: Array
    ) -> list[int]:
        if blocked is not None:
            explores = rng.random((len(outputs), 1)) < self.epsilon
            scores = np.where(explores, rng.random(outputs.shape), outputs)
            return np.where(blocked, -np.inf, scores).argmax(axis=1).tolist()
        greedy: list[int] = outputs.argmax(axis=1).tolist()
        epsilon = self.epsilon
        if not epsilon:
            return greedy
        # A draw below epsilon is itself uniform there, so it also picks the action.
        count = outputs.shape[1]
        return [
            int(draw / epsilon * count) % count if draw < epsilon else best
            for draw, best in zip(rng.random(len(greedy)).tolist(), greedy, strict=True)
        ]

    def greedy(self) -> "EpsilonGreedy":
        return EpsilonGreedy()

    def scalars(self) -> dict[str, float]:
        return {"epsilon": self.epsilon}


@dataclasses.dataclass(frozen=True)
class ActionNoise(Exploration):
    """Gaussian noise, or with `is_correlated` an Ornstein-Uhlenbeck process."""

    std: float = 0.0
    is_correlated: bool = False

    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, noise: Array
    ) -> Array:
        noise *= 1 - _OU_PULL if self.is_correlated else 0
        noise += self.std * rng.standard_normal(noise.shape)
        return np.clip(outputs + noise, -1, 1)

    def greedy(self) -> "ActionNoise":
        return ActionNoise()

    def scalars(self) -> dict[str, float]:
        return {"noise_std": self.std}


@dataclasses.dataclass(frozen=True)
class SquashedGaussian(Exploration):
    """Outputs are means and then log standard deviations. The means may be through tanh already."""

    means_are_squashed: bool
    samples: bool = True

    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, noise: Array
    ) -> Array:
        mean, log_std = outputs[:, : noise.shape[1]], outputs[:, noise.shape[1] :]
        if self.means_are_squashed:
            mean = np.arctanh(np.clip(mean, -LARGEST_SQUASHED, LARGEST_SQUASHED))
        if self.samples:
            mean = mean + np.exp(np.clip(log_std, *LOG_STD_RANGE)) * rng.standard_normal(mean.shape)
        return np.tanh(mean)

    def greedy(self) -> "SquashedGaussian":
        return dataclasses.replace(self, samples=False)


@dataclasses.dataclass(frozen=True)
class UniformActions(Exploration):
    """For the warm-up, as noise around an untrained actor would cover little of the range."""

    afterwards: Exploration

    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, noise: Array
    ) -> Array:
        return rng.uniform(-1, 1, noise.shape)

    def greedy(self) -> Exploration:
        return self.afterwards.greedy()


def at_random(actions: ActionSpec) -> Exploration:
    return UniformActions(ActionNoise()) if isinstance(actions, BoxActions) else EpsilonGreedy(1.0)
