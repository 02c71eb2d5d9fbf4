"""Ways to choose an action from its Q-values."""

from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array

__all__ = [
    "BoltzmannGumbelQPolicy",
    "BoltzmannQPolicy",
    "EpsGreedyQPolicy",
    "GreedyQPolicy",
    "LinearAnnealedPolicy",
    "MaxBoltzmannQPolicy",
    "Policy",
    "SoftmaxPolicy",
]


class Policy:
    """Override `select_action(q_values)`. The agent that uses it is `self.agent`."""

    agent: Any = None
    _settings: tuple[str, ...] = ()

    @property
    def metrics_names(self) -> list[str]:
        return []

    @property
    def metrics(self) -> list[float]:
        return []

    def select_action(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `select_action(q_values)`.")

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._settings}

    def _set_agent(self, agent: Any) -> None:
        self.agent = agent


class GreedyQPolicy(Policy):
    def select_action(self, q_values: Array) -> int:
        return int(_vector(q_values).argmax())


class EpsGreedyQPolicy(Policy):
    """A uniformly random action with probability `eps`, else the best."""

    _settings = ("eps",)

    def __init__(self, eps: float = 0.1) -> None:
        self.eps = eps

    def select_action(self, q_values: Array) -> int:
        q = _vector(q_values)
        return int(np.random.randint(len(q)) if np.random.random() < self.eps else q.argmax())


class BoltzmannQPolicy(Policy):
    """Samples from the softmax of `q / tau`, clipped to `clip`."""

    _settings = ("tau", "clip")

    def __init__(self, tau: float = 1.0, clip: tuple[float, float] = (-500.0, 500.0)) -> None:
        self.tau, self.clip = tau, clip

    def select_action(self, q_values: Array) -> int:
        return _sample_softmax(_vector(q_values), self.tau, self.clip)


class MaxBoltzmannQPolicy(Policy):
    """Boltzmann with probability `eps`, else the best (Wiering, 1999)."""

    _settings = ("eps", "tau", "clip")

    def __init__(
        self, eps: float = 0.1, tau: float = 1.0, clip: tuple[float, float] = (-500.0, 500.0)
    ) -> None:
        self.eps, self.tau, self.clip = eps, tau, clip

    def select_action(self, q_values: Array) -> int:
        q = _vector(q_values)
        explores = np.random.random() < self.eps
        return _sample_softmax(q, self.tau, self.clip) if explores else int(q.argmax())


class BoltzmannGumbelQPolicy(Policy):
    """Gumbel noise that shrinks as an action is tried (Cesa-Bianchi et al., 2017)."""

    _settings = ("C",)

    def __init__(self, C: float = 1.0) -> None:
        if not C > 0:
            raise ValueError(f"Expected `C` to be above 0. Received: C={C!r}")
        self.C = C
        self.action_counts: Array | None = None

    def select_action(self, q_values: Array) -> int:
        if self.agent is not None and not self.agent.training:
            raise ValueError(
                "BoltzmannGumbelQPolicy is for training. Choose another `test_policy`."
            )
        q = _vector(q_values)
        if self.action_counts is None or getattr(self.agent, "step", None) == 0:
            self.action_counts = np.ones(len(q))
        noise = np.random.gumbel(size=len(q)) * self.C / np.sqrt(self.action_counts)
        action = int((q + noise).argmax())
        self.action_counts[action] += 1
        return action


class SoftmaxPolicy(Policy):
    """Samples from given probabilities. It does not take Q-values."""

    def select_action(self, nb_actions: int, probs: Array) -> int:
        return int(np.random.choice(nb_actions, p=probs))


class LinearAnnealedPolicy(Policy):
    """Moves `inner_policy`'s `attr` from `value_max` to `value_min` over `nb_steps`."""

    _settings = ("attr", "value_max", "value_min", "value_test", "nb_steps")

    def __init__(
        self,
        inner_policy: Policy,
        attr: str,
        value_max: float,
        value_min: float,
        value_test: float,
        nb_steps: int,
    ) -> None:
        if not hasattr(inner_policy, attr):
            raise ValueError(f"{type(inner_policy).__name__} has no attribute {attr!r} to anneal.")
        self.inner_policy, self.attr, self.nb_steps = inner_policy, attr, nb_steps
        self.value_max, self.value_min, self.value_test = value_max, value_min, value_test

    @property
    def metrics_names(self) -> list[str]:
        return [f"mean_{self.attr}"]

    @property
    def metrics(self) -> list[float]:
        return [getattr(self.inner_policy, self.attr)]

    def get_current_value(self) -> float:
        if not self.agent.training:
            return self.value_test
        fallen = (self.value_max - self.value_min) * self.agent.step / self.nb_steps
        return max(self.value_min, self.value_max - fallen)

    def select_action(self, *arguments: Any, **keywords: Any) -> Any:
        setattr(self.inner_policy, self.attr, self.get_current_value())
        return self.inner_policy.select_action(*arguments, **keywords)

    def _set_agent(self, agent: Any) -> None:
        self.agent = self.inner_policy.agent = agent


def _vector(q_values: Array) -> Array:
    q = np.asarray(q_values, np.float64)
    if q.ndim != 1:
        raise ValueError(f"Expected one Q-value for each action. Received shape {q.shape}.")
    return q


def _sample_softmax(q: Array, tau: float, clip: tuple[float, float]) -> int:
    logits = np.clip(q / tau, *clip)
    return int((logits + np.random.gumbel(size=len(q))).argmax())
