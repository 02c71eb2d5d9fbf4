"""How a model's outputs become actions."""

import abc
import dataclasses
import math
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions

LOG_STD_RANGE = (-20.0, 2.0)
# The nearest to 1 that a squashed action is taken to be, so that it can be unsquashed.
LARGEST_SQUASHED = 1 - 1e-6
_OU_PULL = 0.15
_NOISE_CORRELATION = 0.9  # From one step to the next.


def new_memory(actions: ActionSpec, envs: int) -> Array:
    """What exploration remembers of each env's episode. Set a row to 0 when its episode begins.

    Whoever steps the env writes each reward to "reward".
    """
    fields = [
        ("reward", np.float64),
        ("noise", np.float64, actions.stored_shape),
        ("has_noise", bool),
        # A stretch is some steps that all repeat one random action, or all follow the policy.
        ("stretch_length", np.int64),
        ("stretch_steps", np.int64),
        ("stretch_reward", np.float64),
        ("is_random", bool),
        ("random_action", actions.stored_dtype, actions.stored_shape),
    ]
    return np.zeros(envs, np.dtype(fields, align=True))


class Exploration(abc.ABC):
    @abc.abstractmethod
    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, memory: Array
    ) -> Any:
        """An action for each row of `outputs`, as the replay holds it.

        `blocked` marks actions that are not allowed. `memory` is from `new_memory`, and is the
        exploration's to change.
        """

    @abc.abstractmethod
    def greedy(self) -> "Exploration":
        """The same way of acting, without chance."""

    @property
    def is_uniform(self) -> bool:
        """Whether each step's action is drawn anew and evenly, as a random policy's is."""
        return False

    def scalars(self) -> dict[str, float]:
        """What TensorBoard shows of it."""
        return {}


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy(Exploration):
    epsilon: float = 0.0

    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, memory: Array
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

    @property
    def is_uniform(self) -> bool:
        return self.epsilon == 1

    def scalars(self) -> dict[str, float]:
        return {"epsilon": self.epsilon}


@dataclasses.dataclass(frozen=True)
class ActionNoise(Exploration):
    """Noise that is "gaussian", "correlated" over steps, or "ou" (Ornstein-Uhlenbeck)."""

    std: float = 0.0
    kind: str = "gaussian"

    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, memory: Array
    ) -> Array:
        if self.kind == "ou":
            noise = memory["noise"]
            noise[...] = (1 - _OU_PULL) * noise + self.std * rng.standard_normal(noise.shape)
        else:
            noise = self.std * _normal_noise(rng, memory, self.kind == "correlated")
        return np.clip(outputs + noise, -1, 1)

    def greedy(self) -> "ActionNoise":
        return ActionNoise()

    def scalars(self) -> dict[str, float]:
        return {"noise_std": self.std}


@dataclasses.dataclass(frozen=True)
class SquashedGaussian(Exploration):
    """Outputs are means and then log standard deviations. The means may be through tanh already."""

    means_are_squashed: bool
    is_correlated: bool = False
    samples: bool = True

    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, memory: Array
    ) -> Array:
        size = outputs.shape[1] // 2
        mean, log_std = outputs[:, :size], outputs[:, size:]
        if self.means_are_squashed:
            mean = np.arctanh(np.clip(mean, -LARGEST_SQUASHED, LARGEST_SQUASHED))
        if self.samples:
            noise = _normal_noise(rng, memory, self.is_correlated)
            mean = mean + np.exp(np.clip(log_std, *LOG_STD_RANGE)) * noise
        return np.tanh(mean)

    def greedy(self) -> "SquashedGaussian":
        return dataclasses.replace(self, samples=False)


@dataclasses.dataclass(frozen=True)
class UniformActions(Exploration):
    """For the warm-up, as noise around an untrained actor would cover little of the range."""

    afterwards: Exploration

    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, memory: Array
    ) -> Array:
        return rng.uniform(-1, 1, memory["noise"].shape)

    def greedy(self) -> Exploration:
        return self.afterwards.greedy()

    @property
    def is_uniform(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class RepeatedRandomActions(Exploration):
    """Takes random actions in a share `epsilon` of the steps, and repeats each for a while.

    Jitter cancels itself out, and a repeated action gets somewhere (Dabney et al., 2021). One
    stretch in n lasts n steps or more, up to `max_repeat`. With `ends_on_feedback`, a stretch also
    ends when its reward changes: where rewards guide each step, repeating only spoils the data.
    """

    policy: Exploration
    epsilon: float
    max_repeat: int
    ends_on_feedback: bool = False

    def choose(
        self, outputs: Array, rng: np.random.Generator, blocked: Array | None, memory: Array
    ) -> Any:
        steps, held, is_random = (
            memory["stretch_steps"],
            memory["random_action"],
            memory["is_random"],
        )
        is_over = steps >= memory["stretch_length"]
        if self.ends_on_feedback:
            is_over |= (memory["reward"] != memory["stretch_reward"]) & (steps > 1)
            memory["stretch_reward"] = memory["reward"]
        if blocked is not None:
            is_over |= is_random & blocked[np.arange(len(held)), held]
        for env in is_over.nonzero()[0].tolist():
            steps[env], is_random[env] = 0, rng.random() < self.epsilon
            memory["stretch_length"][env] = min(1 / (1 - rng.random()), self.max_repeat)
            if is_random[env]:
                held[env] = _random_action(held[env], outputs.shape[1], rng, blocked, env)
        steps += 1
        actions = np.array(self.policy.choose(outputs, rng, blocked, memory))
        actions[is_random] = held[is_random]
        return actions if held.ndim > 1 else actions.tolist()

    def greedy(self) -> Exploration:
        return self.policy.greedy()

    def scalars(self) -> dict[str, float]:
        return self.policy.scalars() | {"epsilon": self.epsilon}


def at_random(actions: ActionSpec) -> Exploration:
    return UniformActions(ActionNoise()) if isinstance(actions, BoxActions) else EpsilonGreedy(1.0)


def _random_action(
    like: Array, choices: int, rng: np.random.Generator, blocked: Array | None, env: int
) -> Any:
    if like.ndim:  # Half of the elements are at a bound, as full force explores furthest.
        return np.clip(rng.uniform(-2, 2, like.shape), -1, 1)
    return (
        int(rng.random() * choices) if blocked is None else rng.choice((~blocked[env]).nonzero()[0])
    )


def _normal_noise(rng: np.random.Generator, memory: Array, is_correlated: bool) -> Array:
    """Standard normal at every step, the first too."""
    noise = rng.standard_normal(memory["noise"].shape)
    if is_correlated:
        mixed = _NOISE_CORRELATION * memory["noise"] + math.sqrt(1 - _NOISE_CORRELATION**2) * noise
        memory["noise"] = noise = np.where(memory["has_noise"][:, None], mixed, noise)
        memory["has_noise"] = True
    return noise
