"""The agent classes of the built-in algorithms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from keras_rl_parallel.agents.agent import Agent
from keras_rl_parallel.algorithms.base import ALGORITHMS, Algorithm
from keras_rl_parallel.algorithms.d3qn import D3QNAlgorithm, D3QNConfig, D3QNSettings
from keras_rl_parallel.algorithms.ddpg import DDPGAlgorithm, DDPGConfig, DDPGSettings
from keras_rl_parallel.algorithms.ppo import PPOAlgorithm, PPOConfig, PPOSettings
from keras_rl_parallel.algorithms.sac import SACAlgorithm, SACConfig, SACSettings
from keras_rl_parallel.algorithms.td3 import TD3Algorithm, TD3Config, TD3Settings
from keras_rl_parallel.envs.actions import BoxActions
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.devices import Devices


class D3QN(Agent[D3QNConfig]):
    """Double, dueling DQN, for envs with Discrete, MultiDiscrete or MultiBinary actions.

    Args:
        env: A Gymnasium id, "module:Id-v0", "file.py:ClassOrFunction", a callable that makes an
            env, or an env. A callable with a parameter `index` gets a number of its own.
        model: A Keras model from raw observations to Q-values, or a function that builds one.
            It is the starting point, and holds the trained weights afterwards.
        env_kwargs: Arguments with which each copy of the env is made.
        devices: Where to train: "auto" for whatever is fastest, "all" for every GPU, "cpu", or a
            list of GPUs' numbers.
        strategy: A `tf.distribute.MirroredStrategy`, in place of `devices`.
        seed: Seeds the weights, the envs, exploration and sampling.
        **settings: Fields of `D3QNConfig`, which is kept as `config`.
    """

    algorithm_type = D3QNAlgorithm

    def __init__(
        self,
        env: Any,
        *,
        model: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        devices: Devices = "auto",
        strategy: Any = None,
        seed: int | None = None,
        **settings: Unpack[D3QNSettings],
    ) -> None:
        super().__init__(
            env,
            model=model,
            env_kwargs=env_kwargs,
            devices=devices,
            strategy=strategy,
            seed=seed,
            **settings,
        )


class PPO(Agent[PPOConfig]):
    """Proximal policy optimization, for any action space. It suits fast envs and vector envs.

    Args:
        env: As for `D3QN`.
        actor: A Keras model, or a function that builds one, from observations to a logit or a
            probability for each action. For a MultiDiscrete or MultiBinary action it may give the
            logits of each element instead. For a Box it gives the means, where -1 and 1 are the
            bounds, and after them perhaps the log standard deviations.
        critic: The same, from observations to one value.
        env_kwargs: Arguments with which each copy of the env is made.
        devices: Where to train: "auto" for whatever is fastest, "all" for every GPU, "cpu", or a
            list of GPUs' numbers.
        strategy: A `tf.distribute.MirroredStrategy`, in place of `devices`.
        seed: Seeds the weights, the envs, exploration and sampling.
        **settings: Fields of `PPOConfig`, which is kept as `config`.
    """

    algorithm_type = PPOAlgorithm

    def __init__(
        self,
        env: Any,
        *,
        actor: Any = None,
        critic: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        devices: Devices = "auto",
        strategy: Any = None,
        seed: int | None = None,
        **settings: Unpack[PPOSettings],
    ) -> None:
        super().__init__(
            env,
            actor=actor,
            critic=critic,
            env_kwargs=env_kwargs,
            devices=devices,
            strategy=strategy,
            seed=seed,
            **settings,
        )


class DDPG(Agent[DDPGConfig]):
    """Deep deterministic policy gradient, for envs with a Box action space.

    Args:
        env: A Gymnasium id, "module:Id-v0", "file.py:ClassOrFunction", a callable that makes an
            env, or an env. A callable with a parameter `index` gets a number of its own.
        actor: A Keras model from observations to a flat action in [-1, 1], or a function that
            builds one. It is the starting point, and holds the trained weights afterwards.
        critic: The same, from `[observation, action]` to a Q-value. The action is in [-1, 1].
        env_kwargs: Arguments with which each copy of the env is made.
        devices: Where to train: "auto" for whatever is fastest, "all" for every GPU, "cpu", or a
            list of GPUs' numbers.
        strategy: A `tf.distribute.MirroredStrategy`, in place of `devices`.
        seed: Seeds the weights, the envs, exploration and sampling.
        **settings: Fields of `DDPGConfig`, which is kept as `config`.
    """

    algorithm_type = DDPGAlgorithm

    def __init__(
        self,
        env: Any,
        *,
        actor: Any = None,
        critic: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        devices: Devices = "auto",
        strategy: Any = None,
        seed: int | None = None,
        **settings: Unpack[DDPGSettings],
    ) -> None:
        super().__init__(
            env,
            actor=actor,
            critic=critic,
            env_kwargs=env_kwargs,
            devices=devices,
            strategy=strategy,
            seed=seed,
            **settings,
        )


class TD3(Agent[TD3Config]):
    """Twin delayed DDPG, for envs with a Box action space.

    It takes the arguments of `DDPG`, and the settings of `TD3Config`. `critic` is the first
    critic; its twin has the same layers and weights of its own.
    """

    algorithm_type = TD3Algorithm

    def __init__(
        self,
        env: Any,
        *,
        actor: Any = None,
        critic: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        devices: Devices = "auto",
        strategy: Any = None,
        seed: int | None = None,
        **settings: Unpack[TD3Settings],
    ) -> None:
        super().__init__(
            env,
            actor=actor,
            critic=critic,
            env_kwargs=env_kwargs,
            devices=devices,
            strategy=strategy,
            seed=seed,
            **settings,
        )


class SAC(Agent[SACConfig]):
    """Soft actor-critic, for envs with a Box action space.

    It takes the arguments of `DDPG`, and the settings of `SACConfig`. `critic` is the first
    critic; its twin has the same layers and weights of its own.

    An `actor` that gives an action in [-1, 1] is the greedy policy, and a default network beside it
    learns how far to stray. One with twice the outputs gives the means before tanh, and then the
    log standard deviations.
    """

    algorithm_type = SACAlgorithm

    def __init__(
        self,
        env: Any,
        *,
        actor: Any = None,
        critic: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        devices: Devices = "auto",
        strategy: Any = None,
        seed: int | None = None,
        **settings: Unpack[SACSettings],
    ) -> None:
        super().__init__(
            env,
            actor=actor,
            critic=critic,
            env_kwargs=env_kwargs,
            devices=devices,
            strategy=strategy,
            seed=seed,
            **settings,
        )


_CLASSES: dict[Any, Any] = {each.algorithm_type: each for each in (D3QN, PPO, DDPG, TD3, SAC)}


def agent_class(algorithm: str | type[Algorithm[Any]]) -> type[Agent[Any]]:
    """The agent class of a registered algorithm, which is given as its class or by its name."""
    name = algorithm if isinstance(algorithm, str) else vars(algorithm).get("name")
    if name is None:
        raise ValueError(f'Register {algorithm} first, with `@krp.extend.register("Name")`.')
    if (kind := ALGORITHMS.get(name.strip().lower())) is None:
        raise ValueError(
            f"The algorithm {name!r:.100} is not registered; there are "
            f"{', '.join(sorted(ALGORITHMS))}. If it is an extension, import its file first "
            "(`--import FILE`)."
        )
    if kind not in _CLASSES:
        members = {"algorithm_type": kind, "__module__": kind.__module__, "__doc__": kind.__doc__}
        _CLASSES[kind] = type(kind.name, (Agent,), members)
    return _CLASSES[kind]


def default_agent_class(spaces: Spaces) -> type[Agent[Any]]:
    return SAC if isinstance(spaces.action, BoxActions) else D3QN
