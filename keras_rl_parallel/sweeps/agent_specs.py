"""A value of `agents`, as the calling process sees it: what it takes, needs and costs."""

import abc
import contextlib
import functools
import inspect
import itertools
import math
import pickle
from pathlib import Path
from typing import Any

from keras_rl_parallel.agents.agent import Agent, run_of
from keras_rl_parallel.algorithms.base import Algorithm
from keras_rl_parallel.algorithms.d3qn import D3QNAlgorithm
from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.settings import refuse_unknown
from keras_rl_parallel.compat.pylessons import DQNAgent
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.io.model_file import read_metadata, read_snapshot
from keras_rl_parallel.learner.cost_model import UpdateSize
from keras_rl_parallel.learner.devices import HOST
from keras_rl_parallel.networks.defaults import image_side
from keras_rl_parallel.networks.validation import SpaceMismatch
from keras_rl_parallel.replay.storage import Storage

PLACEMENT_HINTS = dict.fromkeys(
    ("devices", "strategy"), "Each trial runs on one device. Pass `devices` to the sweep itself."
)
# Rough, as the first round has nothing better. Later ones go by measured speeds.
_WEIGHTS_PER_PIXEL = 300
_DROP_IN_SECONDS_PER_STEP = 2e-3
_DROP_IN_CHANGEABLE = ("EPISODES", "batch_size", "train_start", "gamma", "epsilon_min", "TAU")
_DROP_IN_REPLAY_ROWS = 10_000


class AgentSpec(abc.ABC):
    """An agent class and the arguments that the user has bound to it."""

    def __init__(self, kind: Any, keywords: dict[str, Any]) -> None:
        self.kind = kind
        self.keywords = keywords

    @property
    def parameters(self) -> list[str]:
        """The constructor's named ones, the env's first."""
        found = inspect.signature(self.kind.__init__).parameters.values()
        return [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][1:]

    @abc.abstractmethod
    def update_size(self, settings: dict[str, Any], spaces: Spaces) -> UpdateSize:
        """It may load TensorFlow, to build the user's own networks."""

    @abc.abstractmethod
    def setting_names(self, env: InspectedEnv) -> list[str]: ...

    @abc.abstractmethod
    def check_value(self, name: str, value: Any) -> None: ...

    @abc.abstractmethod
    def check_spaces(self, spaces: Spaces) -> None:
        """Raises `SpaceMismatch`."""

    @abc.abstractmethod
    def can_change(self, name: str, value: Any) -> bool:
        """Whether a run that has begun can take this value."""

    @abc.abstractmethod
    def warmup_steps(self, settings: dict[str, Any]) -> int:
        """0 if it follows the budget."""

    @abc.abstractmethod
    def costs(self, settings: dict[str, Any], spaces: Spaces) -> tuple[float, int]:
        """The learner's seconds for each env step, roughly, and the replay's bytes."""

    @abc.abstractmethod
    def load(self, model: Path, env: InspectedEnv, settings: dict[str, Any]) -> Any: ...


class NativeAgentSpec(AgentSpec):
    """An agent class of a registered algorithm."""

    @property
    def _config_type(self) -> Any:
        return self.kind.algorithm_type.config_type

    def setting_names(self, env: InspectedEnv) -> list[str]:
        own = [name for name in self.parameters[1:] if name not in ("seed", *PLACEMENT_HINTS)]
        return [*dict.fromkeys([*self._config_type.names(), *own, *self.kind.algorithm_type.roles])]

    def check_value(self, name: str, value: Any) -> None:
        if name in self._config_type.names():
            self._config_type(**{name: value})

    def check_spaces(self, spaces: Spaces) -> None:
        self.kind.algorithm_type.configured(spaces, {}, 0)

    def can_change(self, name: str, value: Any) -> bool:
        fixed = (*self.kind.algorithm_type.fixed_settings(), "optimizer", "preset")
        return name in self._config_type.names() and name not in fixed

    def warmup_steps(self, settings: dict[str, Any]) -> int:
        steps = (self.keywords | settings).get("warmup_steps", "auto")
        return 0 if steps == "auto" else int(steps)

    def costs(self, settings: dict[str, Any], spaces: Spaces) -> tuple[float, int]:
        algorithm = self._algorithm(settings, spaces)
        seconds = _default_size(algorithm).seconds_on_cores() * algorithm.updates_per_step
        return seconds, algorithm.buffer_size() * algorithm.row_bytes

    def update_size(self, settings: dict[str, Any], spaces: Spaces) -> UpdateSize:
        algorithm, given = self._algorithm(settings, spaces), self.keywords | settings
        size = _default_size(algorithm)
        if own := {role: given[role] for role in algorithm.roles if given.get(role) is not None}:
            with contextlib.suppress(Exception), tf.device(HOST):  # Its trial reports any fault.
                copies = pickle.loads(pickling.dumps(own))
                networks = [algorithm.bind_network(*pair) for pair in copies.items()]
                return UpdateSize.of(
                    (networks * algorithm.network_copies)[: algorithm.network_copies],
                    size.batch_size,
                )
        return size

    def _algorithm(self, settings: dict[str, Any], spaces: Spaces) -> Algorithm[Any]:
        given, names = self.keywords | settings, self._config_type.names()
        chosen = {name: given[name] for name in given.keys() & names}
        return self.kind.algorithm_type.configured(spaces, chosen, 0)

    def build(self, env: InspectedEnv, seed: int | None, settings: dict[str, Any]) -> Agent[Any]:
        is_ours = "algorithm_type" in vars(self.kind)
        # A subclass may want to look at the env, or wrap it.
        given = env if is_ours else env.source.for_users
        return self.kind(given, **self.keywords | settings | {"seed": seed})

    def load(self, model: Path, env: InspectedEnv, settings: dict[str, Any]) -> Agent[Any]:
        # Copies, or loading would overwrite the weights of the user's own model.
        agent_spec, settings = pickle.loads(pickling.dumps((self, settings)))
        agent: Agent[Any] = agent_spec.build(env, None, settings)
        run, metadata = run_of(agent), read_metadata(model) or {}
        run.keep_settings(metadata["settings"])
        for role in run.algorithm.roles:
            run.models.network(role)
        run.continue_from_model(read_snapshot(model), metadata)
        return agent


class DropInAgentSpec(AgentSpec):
    """A PyLessons agent. A setting is an argument of its constructor, or else an attribute."""

    def setting_names(self, env: InspectedEnv) -> list[str]:
        agent = self.build(env, {}, only_arguments=True)
        with contextlib.closing(agent.env):
            names = [name for name in dir(agent) if not name.startswith("_")]
        methods = {name for name in names if inspect.isfunction(getattr(self.kind, name, None))}
        own = [name for name in self.parameters[1:] if name not in PLACEMENT_HINTS]
        return [*own, *(name for name in names if name not in methods)]

    def check_value(self, name: str, value: Any) -> None:
        """Only the user's own code knows what its attributes may be."""

    def check_spaces(self, spaces: Spaces) -> None:
        if not isinstance(spaces.action, DiscreteActions):
            raise SpaceMismatch(f"{self.kind.__name__} cannot take the actions {spaces.action}.")

    def can_change(self, name: str, value: Any) -> bool:
        """A flag or a whole number of the user's own may shape the network."""
        return isinstance(value, float) or name in _DROP_IN_CHANGEABLE

    def warmup_steps(self, settings: dict[str, Any]) -> int:
        return int((self.keywords | settings).get("train_start", 0))

    def costs(self, settings: dict[str, Any], spaces: Spaces) -> tuple[float, int]:
        return _DROP_IN_SECONDS_PER_STEP, _DROP_IN_REPLAY_ROWS * Storage.row_bytes(spaces)

    def update_size(self, settings: dict[str, Any], spaces: Spaces) -> UpdateSize:
        """That of a default network, as only the user's constructor knows theirs."""
        return _default_size(D3QNAlgorithm.configured(spaces, {}, 0))

    def build(
        self, env: InspectedEnv, settings: dict[str, Any], *, only_arguments: bool = False
    ) -> DQNAgent:
        given, parameters = self.keywords | settings, self.parameters
        arguments = {name: given.pop(name) for name in parameters[1:] if name in given}
        attributes = {} if only_arguments else given
        envs = [env.source.for_users] if parameters else []

        def set_pinned(agent: Any, name: str, value: Any) -> None:
            self.kind.__setattr__(agent, name, attributes.get(name, value))

        # Pinned while the constructor runs, as it may set an attribute and then build on it.
        pinned = type(self.kind)(self.kind.__name__, (self.kind,), {"__setattr__": set_pinned})
        vars(agent := pinned.__new__(pinned, *envs, **arguments)).update(
            {name: value for name, value in attributes.items() if hasattr(self.kind, name)}
        )
        agent.__init__(*envs, **arguments)
        agent.__class__ = self.kind
        for name, value in attributes.items():
            setattr(agent, name, value)
        if not envs:
            agent.env.close()
            agent.env, agent.env_name = env.source.for_users, env.source.name
        return agent

    def load(self, model: Path, env: InspectedEnv, settings: dict[str, Any]) -> DQNAgent:
        agent = self.build(env, settings)
        agent.load(model)
        return agent


def _default_size(algorithm: Algorithm[Any]) -> UpdateSize:
    config, observation = algorithm.config, algorithm.spaces.observation
    inputs = sum(math.prod(leaf.shape) for leaf in observation.leaves)
    weights = sum(a * b for a, b in itertools.pairwise([inputs, *config.hidden]))
    weights += _WEIGHTS_PER_PIXEL * inputs * bool(image_side(observation))
    return UpdateSize(algorithm.network_copies * weights, config.batch_size)


def agent_spec_of(name: str, given: Any) -> AgentSpec:
    kind, keywords = given, {}
    if isinstance(given, functools.partial):
        if given.args:
            raise TypeError(
                f"The partial of agent {name!r} has positional arguments. Give it settings by "
                "name only; the sweep passes the env."
            )
        kind, keywords = given.func, dict(given.keywords)
    keywords.pop("seed", None)
    known = keywords.keys() - PLACEMENT_HINTS.keys()
    refuse_unknown(keywords, known, "A sweep's agent", PLACEMENT_HINTS)
    if isinstance(kind, type) and issubclass(kind, Agent | DQNAgent):
        return (NativeAgentSpec if issubclass(kind, Agent) else DropInAgentSpec)(kind, keywords)
    raise TypeError(
        f"Expected agent {name!r} to be a class such as `krp.D3QN`, a subclass of the PyLessons "
        f"`DQNAgent`, or a `functools.partial` of one. Received: {given!r:.200}"
    )
