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

from keras_rl_parallel.agents.adoption import Misfit
from keras_rl_parallel.agents.base import Agent
from keras_rl_parallel.agents.config import NETWORK_SETTINGS
from keras_rl_parallel.agents.experience import replay_capacity
from keras_rl_parallel.agents.networks import image_side
from keras_rl_parallel.agents.saving import read_snapshot
from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.settings import refuse_unknown
from keras_rl_parallel.compat.pylessons import DQNAgent
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.storage.model_file import read_note

_NETWORKS = ("model", "actor", "critic")
_FIXED = (*_NETWORKS, *NETWORK_SETTINGS, "optimizer", "preset")
# Rough, as the first round has nothing better. Later ones go by measured speeds.
_SECONDS_PER_UPDATE = 100e-6
_SECONDS_PER_WEIGHT_AND_SAMPLE = 1.5e-10
_WEIGHTS_PER_PIXEL = 300
_SECONDS_WORTH_A_GPU = 4e-3
_DROP_IN_SECONDS_PER_STEP = 2e-3
_DROP_IN_DIALS = ("EPISODES", "batch_size", "train_start", "gamma", "epsilon_min", "TAU")
_DROP_IN_REPLAY_ROWS = 10_000


class Entrant(abc.ABC):
    def __init__(self, kind: Any, keywords: dict[str, Any]) -> None:
        self.kind = kind
        self.keywords = keywords

    @property
    def parameters(self) -> list[str]:
        """The constructor's named ones, the env's first."""
        found = inspect.signature(self.kind.__init__).parameters.values()
        return [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][1:]

    def wants_gpu(self, settings: dict[str, Any], spaces: Spaces) -> bool:
        """The size of a user's own network is not known without loading TensorFlow."""
        given = self.keywords | settings
        is_own = any(given.get(name) is not None for name in _NETWORKS)
        return is_own or self.costs(settings, spaces)[0] > _SECONDS_WORTH_A_GPU

    @abc.abstractmethod
    def setting_names(self, env: InspectedEnv) -> list[str]: ...

    @abc.abstractmethod
    def check_value(self, name: str, value: Any) -> None: ...

    @abc.abstractmethod
    def check_spaces(self, spaces: Spaces) -> None:
        """Raises `Misfit`."""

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


class NativeEntrant(Entrant):
    def setting_names(self, env: InspectedEnv) -> list[str]:
        own = [name for name in self.parameters[1:] if name not in ("seed", "strategy")]
        return [*self.kind._config_type.names(), *own]

    def check_value(self, name: str, value: Any) -> None:
        if name in self.kind._config_type.names():
            self.kind._config_type(**{name: value})

    def check_spaces(self, spaces: Spaces) -> None:
        self.kind._check_actions(spaces)

    def can_change(self, name: str, value: Any) -> bool:
        return name in self.kind._config_type.names() and name not in _FIXED

    def warmup_steps(self, settings: dict[str, Any]) -> int:
        steps = (self.keywords | settings).get("warmup_steps", "auto")
        return 0 if steps == "auto" else int(steps)

    def costs(self, settings: dict[str, Any], spaces: Spaces) -> tuple[float, int]:
        given, names = self.keywords | settings, self.kind._config_type.names()
        config = self.kind._config_for(spaces, {name: given[name] for name in given.keys() & names})
        inputs = sum(math.prod(leaf.shape) for leaf in spaces.observation.leaves)
        weights = sum(a * b for a, b in itertools.pairwise([inputs, *config.hidden]))
        weights += _WEIGHTS_PER_PIXEL * inputs * bool(image_side(spaces.observation))
        networks = 1 if isinstance(spaces.action, DiscreteActions) else 3
        update = _SECONDS_PER_UPDATE + _SECONDS_PER_WEIGHT_AND_SAMPLE * weights * config.batch_size
        replay = replay_capacity(config, spaces) * Storage.row_bytes(spaces)
        return networks * update * config.updates_per_step, replay

    def build(self, env: InspectedEnv, seed: int | None, settings: dict[str, Any]) -> Agent[Any]:
        is_ours = self.kind.__module__.startswith("keras_rl_parallel.")
        # A subclass may want to look at the env, or wrap it.
        given = env if is_ours else env.source.target
        return self.kind(given, **self.keywords | settings | {"seed": seed})

    def load(self, model: Path, env: InspectedEnv, settings: dict[str, Any]) -> Agent[Any]:
        # Copies, or loading would overwrite the weights of the user's own model.
        entrant, settings = pickle.loads(pickling.dumps((self, settings)))
        agent: Agent[Any] = entrant.build(env, None, settings)
        note = read_note(model) or {}
        agent._keep_settings(note["settings"])
        agent._build_other_models()
        agent._resume(read_snapshot(model), note, None)
        return agent


class DropInEntrant(Entrant):
    """A PyLessons agent. A setting is an argument of its constructor, or else an attribute."""

    def setting_names(self, env: InspectedEnv) -> list[str]:
        agent = self.build(env, {}, only_arguments=True)
        with contextlib.closing(agent.env):
            names = [name for name in dir(agent) if not name.startswith("_")]
        methods = {name for name in names if inspect.isfunction(getattr(self.kind, name, None))}
        return [*self.parameters[1:], *(name for name in names if name not in methods)]

    def check_value(self, name: str, value: Any) -> None:
        """Only the user's own code knows what its attributes may be."""

    def check_spaces(self, spaces: Spaces) -> None:
        if not isinstance(spaces.action, DiscreteActions):
            raise Misfit(f"{self.kind.__name__} cannot take the actions {spaces.action}.")

    def can_change(self, name: str, value: Any) -> bool:
        """A flag or a whole number of the user's own may shape the network."""
        return isinstance(value, float) or name in _DROP_IN_DIALS

    def warmup_steps(self, settings: dict[str, Any]) -> int:
        return int((self.keywords | settings).get("train_start", 0))

    def costs(self, settings: dict[str, Any], spaces: Spaces) -> tuple[float, int]:
        return _DROP_IN_SECONDS_PER_STEP, _DROP_IN_REPLAY_ROWS * Storage.row_bytes(spaces)

    def build(
        self, env: InspectedEnv, settings: dict[str, Any], *, only_arguments: bool = False
    ) -> DQNAgent:
        given, parameters = self.keywords | settings, self.parameters
        arguments = {name: given.pop(name) for name in parameters[1:] if name in given}
        attributes = {} if only_arguments else given
        envs = [env.source.target] if parameters else []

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
            agent.env, agent.env_name = env.source.target, env.source.name
        return agent

    def load(self, model: Path, env: InspectedEnv, settings: dict[str, Any]) -> DQNAgent:
        agent = self.build(env, settings)
        agent.load(model)
        return agent


def entrant_of(name: str, given: Any) -> Entrant:
    kind, keywords = given, {}
    if isinstance(given, functools.partial):
        if given.args:
            raise TypeError(
                f"The partial of agent {name!r} has positional arguments. Give it settings by "
                "name only; the sweep passes the env."
            )
        kind, keywords = given.func, dict(given.keywords)
    keywords.pop("seed", None)
    hint = "Each trial runs on one device, which the sweep picks."
    refuse_unknown(keywords, keywords.keys() - {"strategy"}, "A sweep's agent", {"strategy": hint})
    if isinstance(kind, type) and issubclass(kind, Agent | DQNAgent):
        return (NativeEntrant if issubclass(kind, Agent) else DropInEntrant)(kind, keywords)
    raise TypeError(
        f"Expected agent {name!r} to be a class such as `krp.D3QN`, a subclass of the PyLessons "
        f"`DQNAgent`, or a `functools.partial` of one. Received: {given!r:.200}"
    )
