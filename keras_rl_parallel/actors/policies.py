"""Policies: how a model's outputs become actions. They run in actors, in NumPy alone."""

import abc
import dataclasses
import functools
import math
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.programs import Forward
from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.settings import NOT_NEGATIVE, one_of
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions
from keras_rl_parallel.envs.observations import split_leaves

LOG_STD_RANGE = (-20.0, 2.0)
# The nearest to 1 that a squashed action is taken to be, so that it can be unsquashed.
LARGEST_SQUASHED = 1 - 1e-6
LEAST_PROBABILITY = 1e-30
NOISE_KIND = one_of("correlated", "gaussian", "ou")
_OU_PULL = 0.15
_NOISE_CORRELATION = 0.9  # From one step to the next.


# A field of a policy's state, as NumPy takes it: a name, a dtype, and perhaps a shape.
Field = tuple[Any, ...]


class Policy(abc.ABC):
    """Chooses an action for each of a batch of envs. Make it a frozen dataclass.

    It may keep a state for each env, in the fields that `state_fields` names. They are zeros when
    an episode begins. The field "reward" is always there, and holds the last step's reward.
    """

    @property
    def recorded(self) -> Sequence[str]:
        """Fields of the state that are stored with each step, and reach the update as `extras`."""
        return ()

    def state_fields(self, actions: ActionSpec) -> list[Field]:
        """What it remembers of an episode, such as `[("noise", float, (3,))]`."""
        return []

    def initial_state(self, actions: ActionSpec, envs: int) -> Array:
        """The state of so many envs at the start of their episodes."""
        fields = dict.fromkeys([("reward", np.float64), *self.state_fields(actions)])
        return np.zeros(envs, np.dtype([*fields], align=True))

    def act(
        self,
        forward: Forward,
        observations: Array,
        masked: Array | None,
        state: Array,
        rng: np.random.Generator,
    ) -> Any:
        """Run the model on the observations, and choose from its outputs."""
        return self.choose(forward(observations), rng, masked, state)

    @abc.abstractmethod
    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> Any:
        """An action for each row of `outputs`: an index, or a flat vector in [-1, 1].

        `masked` is True for each action that is not allowed. `state` may be changed in place.
        """

    @abc.abstractmethod
    def greedy(self) -> "Policy":
        """The same way of acting, without chance."""

    @property
    def is_uniform(self) -> bool:
        """Whether each step's action is drawn anew and evenly, as a random policy's is."""
        return False

    def scalars(self) -> dict[str, float]:
        """What TensorBoard shows of it."""
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        """An extension's class may be defined in a script, which an actor cannot import."""
        return _rebuild_policy, (_pickled_class(type(self)), vars(self))


_pickled_class = functools.cache(pickling.dumps)
_unpickled_class = functools.cache(pickle.loads)


def _rebuild_policy(pickled_class: bytes, fields: dict[str, Any]) -> Policy:
    vars(policy := object.__new__(_unpickled_class(pickled_class))).update(fields)
    return policy


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy(Policy):
    """Takes the action with the highest output, or with the chance `epsilon` a random one."""

    epsilon: float = 0.0

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> list[int]:
        if masked is not None:
            explores = rng.random((len(outputs), 1)) < self.epsilon
            scores = np.where(explores, rng.random(outputs.shape), outputs)
            return np.where(masked, -np.inf, scores).argmax(axis=1).tolist()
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


class _Continuous(Policy):
    """A policy for Box actions, whose noise may last over steps."""

    def state_fields(self, actions: ActionSpec) -> list[Field]:
        return [("noise", np.float64, actions.stored_shape), ("has_noise", bool)]


@dataclasses.dataclass(frozen=True)
class ActionNoise(_Continuous):
    """Adds noise that is "gaussian", "correlated" over steps, or "ou" (Ornstein-Uhlenbeck)."""

    std: float = 0.0
    kind: str = "gaussian"

    def __post_init__(self) -> None:
        NOT_NEGATIVE.check("std", self.std)
        NOISE_KIND.check("kind", self.kind)

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> Array:
        if self.kind == "ou":
            noise = state["noise"]
            noise[...] = (1 - _OU_PULL) * noise + self.std * rng.standard_normal(noise.shape)
        else:
            noise = self.std * _normal_noise(rng, state, self.kind == "correlated")
        return np.clip(outputs + noise, -1, 1)

    def greedy(self) -> "ActionNoise":
        return ActionNoise()

    def scalars(self) -> dict[str, float]:
        return {"noise_std": self.std}


@dataclasses.dataclass(frozen=True)
class SquashedGaussian(_Continuous):
    """Draws from outputs that are means, perhaps through tanh already, and log deviations."""

    means_are_squashed: bool
    is_correlated: bool = False
    samples: bool = True

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> Array:
        size = outputs.shape[1] // 2
        mean, log_std = outputs[:, :size], outputs[:, size:]
        if self.means_are_squashed:
            mean = np.arctanh(np.clip(mean, -LARGEST_SQUASHED, LARGEST_SQUASHED))
        if self.samples:
            noise = _normal_noise(rng, state, self.is_correlated)
            mean = mean + np.exp(np.clip(log_std, *LOG_STD_RANGE)) * noise
        return np.tanh(mean)

    def greedy(self) -> "SquashedGaussian":
        return dataclasses.replace(self, samples=False)


@dataclasses.dataclass(frozen=True)
class UniformActions(_Continuous):
    """Draws evenly, for the warm-up. Noise around an untrained actor would cover little."""

    afterwards: Policy

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> Any:
        if state["noise"].ndim == 1:  # The actions are discrete.
            return EpsilonGreedy(1.0).choose(outputs, rng, masked, state)
        return rng.uniform(-1, 1, state["noise"].shape)

    def greedy(self) -> Policy:
        return self.afterwards.greedy()

    @property
    def is_uniform(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class RepeatedRandomActions(Policy):
    """Takes random actions in a share `epsilon` of the steps, and repeats each for a while.

    Jitter cancels itself out, and a repeated action gets somewhere (Dabney et al., 2021). One
    stretch in n lasts n steps or more, up to `max_repeat`. With `ends_on_feedback`, a stretch also
    ends when its reward changes: where rewards guide each step, repeating only spoils the data.
    """

    inner: Policy
    epsilon: float
    max_repeat: int
    ends_on_feedback: bool = False

    def state_fields(self, actions: ActionSpec) -> list[Field]:
        """A stretch is some steps that all repeat one random action, or all follow `inner`."""
        return [
            *self.inner.state_fields(actions),
            ("stretch_length", np.int64),
            ("stretch_steps", np.int64),
            ("stretch_reward", np.float64),
            ("is_random", bool),
            ("random_action", actions.stored_dtype, actions.stored_shape),
        ]

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> Any:
        steps, held, is_random = state["stretch_steps"], state["random_action"], state["is_random"]
        is_over = steps >= state["stretch_length"]
        if self.ends_on_feedback:
            is_over |= (state["reward"] != state["stretch_reward"]) & (steps > 1)
            state["stretch_reward"] = state["reward"]
        if masked is not None:
            is_over |= is_random & masked[np.arange(len(held)), held]
        for env in is_over.nonzero()[0].tolist():
            steps[env], is_random[env] = 0, rng.random() < self.epsilon
            state["stretch_length"][env] = min(1 / (1 - rng.random()), self.max_repeat)
            if is_random[env]:
                held[env] = _random_action(held[env], outputs.shape[1], rng, masked, env)
        steps += 1
        actions = np.array(self.inner.choose(outputs, rng, masked, state))
        actions[is_random] = held[is_random]
        return actions if held.ndim > 1 else actions.tolist()

    def greedy(self) -> Policy:
        return self.inner.greedy()

    def scalars(self) -> dict[str, float]:
        return self.inner.scalars() | {"epsilon": self.epsilon}


class _Stochastic(Policy):
    """A policy that draws from a distribution, and records each action's log-probability."""

    @property
    def recorded(self) -> Sequence[str]:
        return ("log_probability",)

    def state_fields(self, actions: ActionSpec) -> list[Field]:
        return [("log_probability", np.float32)]


@dataclasses.dataclass(frozen=True)
class Categorical(_Stochastic):
    """Draws from outputs that are logits, or else probabilities."""

    takes_probabilities: bool = False

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> list[int]:
        logits = np.log(outputs + LEAST_PROBABILITY) if self.takes_probabilities else outputs
        logits = logits if masked is None else np.where(masked, -np.inf, logits)
        actions = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        chosen = logits[np.arange(len(actions)), actions]
        state["log_probability"] = chosen - np.logaddexp.reduce(logits, axis=1)
        return actions.tolist()

    def greedy(self) -> Policy:
        return EpsilonGreedy()


@dataclasses.dataclass(frozen=True)
class Gaussian(_Stochastic):
    """Draws from outputs that are means and log deviations. Only the env gets the draw clipped."""

    samples: bool = True

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> Array:
        size = outputs.shape[1] // 2
        if not self.samples:
            return np.clip(outputs[:, :size], -1, 1)
        log_std = np.minimum(np.maximum(outputs[:, size:], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
        noise = rng.standard_normal(log_std.shape, np.float32)
        exponent = (0.5 * noise * noise + log_std).sum(axis=1)
        state["log_probability"] = -0.5 * size * math.log(2 * math.pi) - exponent
        return outputs[:, :size] + np.exp(log_std) * noise

    def greedy(self) -> "Gaussian":
        return Gaussian(samples=False)


@dataclasses.dataclass(frozen=True)
class Recurrent(Policy):
    """Carries a network's state from step to step, and records the one that each began with."""

    inner: Policy
    size: int

    @property
    def recorded(self) -> Sequence[str]:
        return (*self.inner.recorded, "memory")

    def state_fields(self, actions: ActionSpec) -> list[Field]:
        own = [(name, np.float32, (self.size,)) for name in ("memory", "next_memory")]
        return [*self.inner.state_fields(actions), *own]

    def act(
        self,
        forward: Forward,
        observations: Array,
        masked: Array | None,
        state: Array,
        rng: np.random.Generator,
    ) -> Any:
        state["memory"] = memory = state["next_memory"].copy()
        return self.choose(forward([*split_leaves(observations), memory]), rng, masked, state)

    def choose(
        self, outputs: Array, rng: np.random.Generator, masked: Array | None, state: Array
    ) -> Any:
        state["next_memory"] = outputs[:, -self.size :]
        return self.inner.choose(outputs[:, : -self.size], rng, masked, state)

    def greedy(self) -> "Recurrent":
        return Recurrent(self.inner.greedy(), self.size)

    @property
    def is_uniform(self) -> bool:
        return self.inner.is_uniform

    def scalars(self) -> dict[str, float]:
        return self.inner.scalars()


def random_policy(actions: ActionSpec) -> Policy:
    return UniformActions(ActionNoise()) if isinstance(actions, BoxActions) else EpsilonGreedy(1.0)


def _random_action(
    like: Array, choices: int, rng: np.random.Generator, masked: Array | None, env: int
) -> Any:
    if like.ndim:  # Half of the elements are at a bound, as full force explores furthest.
        return np.clip(rng.uniform(-2, 2, like.shape), -1, 1)
    return (
        int(rng.random() * choices) if masked is None else rng.choice((~masked[env]).nonzero()[0])
    )


def _normal_noise(rng: np.random.Generator, state: Array, is_correlated: bool) -> Array:
    """Standard normal at every step, the first too."""
    noise = rng.standard_normal(state["noise"].shape)
    if is_correlated:
        mixed = _NOISE_CORRELATION * state["noise"] + math.sqrt(1 - _NOISE_CORRELATION**2) * noise
        state["noise"] = noise = np.where(state["has_noise"][:, None], mixed, noise)
        state["has_noise"] = True
    return noise
