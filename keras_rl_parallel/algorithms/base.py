"""The base class of algorithms, and the registry of their names."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from keras_rl_parallel.actors.policies import Policy, UniformActions
from keras_rl_parallel.algorithms.config import AgentConfig, CommonConfig
from keras_rl_parallel.algorithms.contract import check_class
from keras_rl_parallel.algorithms.format_1 import upgraded
from keras_rl_parallel.algorithms.schedules import RunProgress, gamma_at
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.machine import total_memory
from keras_rl_parallel.common.settings import given_or
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.base import Learner
from keras_rl_parallel.learner.gradient_step import GradientStep, Update
from keras_rl_parallel.learner.optimizers import new_optimizer
from keras_rl_parallel.learner.parameters import Parameters
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.live_model import refuse_whole_policy
from keras_rl_parallel.networks.validation import (
    SpaceMismatch,
    check_actor,
    is_new,
    is_users_own,
    validate_model,
)
from keras_rl_parallel.replay.buffers import PrioritizedReplayBuffer, ReplayBuffer
from keras_rl_parallel.replay.demonstrations import imitation_extras
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.storage import Storage
from keras_rl_parallel.replay.update_schedule import UpdateSchedule

Config = TypeVar("Config", bound=CommonConfig)
AlgorithmType = TypeVar("AlgorithmType", bound="type[Algorithm[Any]]")

_AUTO_BUFFER_SIZE = 100_000
_AUTO_WARMUP_STEPS, _PRESET_WARMUP_STEPS = 1000, 250
AUTO_WARMUP_SHARE = 0.1
AUTO_N_STEP = 3
MASKED_LOGIT = -1e9  # Of an action that a mask rules out. Finite, as 0 times infinity is NaN.
_MOST_EXTRA_UPDATES = 3
_PRIORITY_BYTES = 16
_MAX_ROWS = 2**31 - 1  # Rows link to each other by int32.

ALGORITHMS: dict[str, type[Algorithm[Any]]] = {}  # By their names in lower case.


@dataclasses.dataclass(frozen=True)
class Algorithm(abc.ABC, Generic[Config]):
    """Supplies the parts of one way to learn. It has no state, as a run keeps all of that.

    Attributes:
        config: The settings, an instance of `config_type`.
        spaces: The env's `observation` and `action`. `spaces.action.size` is the number of
            discrete actions, or of a continuous action's elements.
        seed: The run's seed.
        vector_size: How many envs a vector env steps at once, and otherwise 1.
        imitates: Whether the run has demonstrations.
        config_type: A frozen dataclass that extends `AgentConfig`. Its fields become flags.
        action_type: `DiscreteActions` or `BoxActions`.
        roles: The networks, by the argument that takes each: ("model",) or ("actor", "critic").
        network_settings: Its own settings that shape a network, and so cannot change later.
        sample_efficient: The settings of that preset.
        network_copies: How many networks an update holds, with targets. Sweeps plan by it.
    """

    config: Config
    spaces: Spaces
    seed: int
    vector_size: int = dataclasses.field(default=1, kw_only=True)
    imitates: bool = dataclasses.field(default=False, kw_only=True)

    name: ClassVar[str]
    config_type: ClassVar[Any] = AgentConfig
    action_type: ClassVar[Any] = DiscreteActions
    roles: ClassVar[tuple[str, ...]] = ("model",)
    network_settings: ClassVar[tuple[str, ...]] = ()
    sample_efficient: ClassVar[Mapping[str, Any]] = {}
    network_copies: ClassVar[int] = 3
    replays_demonstrations: ClassVar[bool] = True  # Beyond its start.
    work_settings: ClassVar[str] = "`updates_per_step`, `batch_size`"  # For advice on its speed.

    @abc.abstractmethod
    def default_network(self, role: str) -> keras.Model:
        """A new network, for a user who gives none."""

    @abc.abstractmethod
    def output_shapes(self, role: str) -> Mapping[tuple[int, ...], str]:
        """The shapes that a network may put out for one observation, and what each means."""

    @abc.abstractmethod
    def new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        """The learning rule for the networks, which are by role."""

    @abc.abstractmethod
    def policy(self, progress: RunProgress) -> Policy:
        """How to act at this point of a run. Evaluation uses its `greedy` form."""

    @property
    def outputs_are_values(self) -> bool:
        """Whether the last role's outputs are returns, so that rewards can be scaled for it.

        By default they are if there is one for each action, or one from a critic. Set it to True
        for quantiles of returns, and to False for logits.
        """
        count = 1 if self.roles[-1] == "critic" else self.spaces.action.size
        return (count,) in self.output_shapes(self.roles[-1])

    @property
    def output_name(self) -> str:
        """What an exported model calls its output."""
        return "action" if isinstance(self.spaces.action, BoxActions) else "q_values"

    @property
    def state_size(self) -> int:
        """The size of the state that the first network takes last, and puts after its outputs."""
        return 0

    @property
    def sequence_length(self) -> int:
        """A batch is made of sequences of so many steps."""
        return 1

    @property
    def critic_takes_action(self) -> bool:
        return True

    @property
    def updates_per_step(self) -> float:
        return self._replay_config.updates_per_step

    @property
    def most_extra_updates(self) -> int:
        """For each usual one, in the time that a slow env leaves idle."""
        return _MOST_EXTRA_UPDATES * bool(
            self.sample_efficient and self._replay_config.extra_updates
        )

    @property
    def _replay_config(self) -> AgentConfig:
        assert isinstance(self.config, AgentConfig)
        return self.config

    def imitating(self, update: Update) -> Update:
        """The update, with three more `extras` if the run has demonstrations.

        They are "advice", the teacher's action as floats; "imitation", the weight with which to
        copy that; and "hold", the share by which to hold the policy's usual loss back.
        """
        if self.imitates:
            update.extras = {**update.extras, **imitation_extras(self.spaces.action)}
        return update

    def training_policy(self, progress: RunProgress) -> Policy:
        """How actors act in training, which is at random in the warm-up if `epsilon_start` is 1."""
        policy = self.policy(progress)
        is_random = progress.is_warming_up and self._replay_config.epsilon_start == 1
        return UniformActions(policy) if is_random and not policy.recorded else policy

    def may_act_at_random(self, start: RunProgress) -> bool:
        """False for an agent that is set to take no random action, as its machine may not."""
        first = self.training_policy(start)
        return first.is_uniform or bool(first.scalars().get("epsilon"))

    def random_steps(self, progress: RunProgress) -> float:
        """How many of a new run's steps may be random ones, taken while TensorFlow loads."""
        return math.inf if self.training_policy(progress).is_uniform else 0

    def prepare_updates(
        self,
        buffer: ReplayBuffer,
        schedule: UpdateSchedule,
        learner: Learner,
        progress: RunProgress,
        *,
        is_ending: bool,
    ) -> None:
        """Runs whenever the trainer is about to look for updates that are due."""
        if (gamma := self.discount(progress)) is not None:
            buffer.storage.gamma = gamma

    def discount(self, progress: RunProgress) -> float | None:
        """The gamma by which the replay sums rewards, or None if the update applies its own."""
        return gamma_at(self.config, progress)

    def head(self, outputs: Any) -> Any:
        """Stock layers without weights, from the first network's outputs to `agent.model`'s.

        With discrete actions, the policy gets what they give, which must be a value for each
        action. With a Box, it gets the network's own outputs, and this takes an action from
        [-1, 1] to the env's bounds and shape.
        """
        if not isinstance(actions := self.spaces.action, BoxActions):
            return outputs
        exact = {"dtype": "float32"}
        scale = keras.layers.Rescaling(actions.radius.tolist(), actions.centre.tolist(), **exact)
        if len(actions.shape) == 1:
            return scale(outputs)
        return keras.layers.Reshape(actions.shape, **exact)(scale(outputs))

    @classmethod
    def default_settings(cls, spaces: Spaces, given: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that suit the spaces, or the given settings, better than the config's own."""
        chosen: dict[str, Any] = {"weight_decay": 0.0} if "optimizer" in given else {}
        if "updates_per_step" in given or given.get("preset"):
            chosen["extra_updates"] = False
        return chosen | ({"gamma_start": None} if "gamma" in given else {})

    def bind_network(self, role: str, given: Any) -> BoundModel:
        """Check a model, or a function that builds one, and find which input takes what."""
        shapes, spec = self.output_shapes(role), self.spaces.observation
        if self.state_size and is_users_own(given):
            raise ValueError(
                f"`recurrent` shapes the default networks, so it cannot go with your own `{role}`. "
                "Leave out one of them. A network of your own can see the last few steps through "
                "`gymnasium.wrappers.FrameStackObservation`."
            )
        seed = self.seed + self.roles.index(role)
        network = validate_model(given, role, spec, shapes, seed, self.further_input_size(role))
        if role == "actor" and self.gives_actions(network):
            refuse_whole_policy(network.model)
            if is_new(given) or not is_users_own(given):
                check_actor(network, spec)
        return dataclasses.replace(network, state_size=self.state_size * (role == self.roles[0]))

    def further_input_size(self, role: str) -> int:
        """The size of what a network takes after the observation, or 0."""
        return self.spaces.action.size if role == "critic" else self.state_size

    def gives_actions(self, actor: BoundModel) -> bool:
        return actor(actor.blank_inputs()).shape[1] == self.spaces.action.size

    def adapted_to(
        self, networks: Mapping[str, BoundModel], given: Mapping[str, Any]
    ) -> Algorithm[Config]:
        """A copy that suits the networks that were passed. `given` has the agent's arguments."""
        return self

    def new_buffer(self, scaling: Scaling) -> ReplayBuffer:
        """The replay, which converts batches by `scaling`."""
        config = self._replay_config
        n_step = given_or(config.n_step, AUTO_N_STEP)
        storage = Storage(self.spaces, self.buffer_size(), n_step=n_step, gamma=config.gamma)
        parts = storage, np.random.default_rng(self.seed), scaling
        if config.prioritized:
            alpha, beta = config.priority_exponent, config.importance_exponent
            buffer: ReplayBuffer = PrioritizedReplayBuffer(
                *parts, alpha=alpha, beta=beta, cuts_returns=self.cuts_returns
            )
        else:
            buffer = ReplayBuffer(*parts, cuts_returns=self.cuts_returns)
        buffer.recent_share = config.recent_share
        return buffer

    @property
    def cuts_returns(self) -> bool:
        """Whether a sum of rewards stops short of an action that the policy would not take."""
        config, is_discrete = self._replay_config, isinstance(self.spaces.action, DiscreteActions)
        return config.n_step == "auto" and (is_discrete or bool(config.preset))

    def new_schedule(self, steps: int | None, episodes: int | None) -> UpdateSchedule:
        """When to update, for a run whose first budget is this."""
        config = self._replay_config
        automatic = int(min(self.longest_warmup, AUTO_WARMUP_SHARE * (steps or math.inf)))
        # A share of the episodes is not known in steps until the run gets there.
        may_end_early = config.warmup_steps == "auto" and episodes is not None
        warmup = given_or(config.warmup_steps, automatic)
        return UpdateSchedule(config.updates_per_step, warmup, may_end_early)

    @property
    def longest_warmup(self) -> int:
        """The most steps for `warmup_steps="auto"`."""
        return _PRESET_WARMUP_STEPS if self._replay_config.preset else _AUTO_WARMUP_STEPS

    @property
    def row_bytes(self) -> int:
        return Storage.row_bytes(self.spaces) + 4 * self.state_size

    def check_envs_at_once(self, envs: int, source: str) -> None:
        """Raise ValueError unless a step of so many envs fits the replay."""
        if 2 * envs > self.buffer_size():
            raise ValueError(f"With {source}, `buffer_size` must be at least {2 * envs}.")

    def buffer_size(self) -> int:
        """The replay's rows. It raises ValueError now, and not once they have filled the memory."""
        config, memory = self._replay_config, total_memory()
        row_bytes = self.row_bytes + _PRIORITY_BYTES * config.prioritized
        rows = given_or(config.buffer_size, min(_AUTO_BUFFER_SIZE, memory // 4 // row_bytes))
        if rows * row_bytes > 0.8 * memory or rows > _MAX_ROWS:
            raise ValueError(
                f"buffer_size={rows:,} needs {rows * row_bytes / 1e9:,.1f} GB, but there are "
                f"{memory / 1e9:,.1f} GB of memory. "
                f"Try {min(_MAX_ROWS, memory // 2 // row_bytes):,}."
            )
        return rows

    @classmethod
    def configured(cls, spaces: Spaces, settings: Mapping[str, Any], seed: int) -> Self:
        """The algorithm with these settings and its defaults. Raises `SpaceMismatch`."""
        if not isinstance(actions := spaces.action, cls.action_type):
            is_box = isinstance(actions, BoxActions)
            others = "`krp.SAC`, `krp.TD3`, `krp.DDPG`" if is_box else "`krp.D3QN`"
            raise SpaceMismatch(
                f"{cls.name} cannot take the actions {actions}. Use {others} or `krp.PPO`."
            )
        preset = cls.sample_efficient if settings.get("preset") else {}
        implied = Algorithm.default_settings(spaces, settings)  # By the settings that were given.
        preset = {name: value for name, value in preset.items() if name not in implied}
        chosen = {**cls.default_settings(spaces, settings), **preset, **settings}
        algorithm = cls(cls.config_type(**chosen), spaces, seed)
        if algorithm.outputs_are_values or algorithm.config.reward_scale != "auto":
            return algorithm
        if "reward_scale" in settings:
            raise ValueError(f"{cls.name} gives no values, so give `reward_scale` a number.")
        return cls(cls.config_type(**chosen | {"reward_scale": 1}), spaces, seed)

    @classmethod
    def fixed_settings(cls) -> tuple[str, ...]:
        """All settings that shape its networks."""
        return "hidden", "layer_normalization", "normalize_observations", *cls.network_settings

    @classmethod
    def settings_to_keep(
        cls, stored: Mapping[str, Any], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Those of a stored run's settings that the given ones, or their preset, do not replace."""
        replaced = {*given, *["gamma_start"] * ("gamma" in given)}
        replaced |= {"extra_updates"} if "updates_per_step" in given else set()
        if given.get("preset") and not stored.get("preset"):
            replaced.add("extra_updates")
            replaced |= cls.sample_efficient.keys() - cls.fixed_settings()
        stored = upgraded(stored, cls.config_type.names())
        return {name: value for name, value in stored.items() if name not in replaced}


def register(name: str) -> Callable[[AlgorithmType], AlgorithmType]:
    """A decorator that names an `Algorithm`, for its files, `krp.load` and the command line."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f'Expected a name, as in `@register("MyDQN")`. Received: {name!r:.100}')

    def decorate(kind: AlgorithmType) -> AlgorithmType:
        if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
            raise TypeError(f"Expected a subclass of `krp.extend.Algorithm`. Received: {kind!r}")
        check_class(kind)
        # The same class may be defined again, as when a notebook's cell is rerun.
        if (other := ALGORITHMS.get(name.lower(), kind)).__qualname__ != kind.__qualname__:
            raise ValueError(f"The name {name!r} is taken by {other.__name__}. Choose another.")
        kind.name, ALGORITHMS[name.lower()] = name, kind
        return kind

    return decorate


def new_gradient_step(
    trained: Sequence[Parameters],
    config: CommonConfig,
    seed: int,
    learning_rate: Any = None,
    **options: int,
) -> GradientStep:
    """A `GradientStep` with the config's optimizer. `learning_rate` replaces the config's."""
    default_rate = config.learning_rate if isinstance(config.optimizer, str) else None
    optimizer = new_optimizer(config.optimizer, learning_rate or default_rate)
    step = GradientStep(
        trained, optimizer, config.max_grad_norm, seed, config.weight_decay, **options
    )
    step.has_own_rate = learning_rate is not None
    return step
