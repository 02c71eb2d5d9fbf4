"""Checks that an algorithm keeps its side of the interface, so that a slip is named at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from keras_rl_parallel.actors.policies import ActionNoise, EpsilonGreedy, Policy
from keras_rl_parallel.algorithms.config import CommonConfig
from keras_rl_parallel.common.settings import Rule
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.learner.gradient_step import Update
from keras_rl_parallel.learner.parameters import Parameters
from keras_rl_parallel.networks.bound import BoundModel

if TYPE_CHECKING:
    from keras_rl_parallel.algorithms.base import Algorithm


def check_class(kind: type[Algorithm[Any]]) -> None:
    name, config = kind.__name__, kind.config_type
    if missing := sorted(kind.__abstractmethods__):
        raise TypeError(f"{name} must define {', '.join(missing)}.")
    wanted = ("model",) if kind.action_type is DiscreteActions else ("actor", "critic")
    if kind.roles != wanted:
        raise TypeError(
            f"{name} has roles={kind.roles} and action_type={kind.action_type.__name__}. Set "
            '`action_type = BoxActions` together with `roles = ("actor", "critic")`, or neither.'
        )
    if not (issubclass(config, CommonConfig) and "__dataclass_fields__" in vars(config)):
        raise TypeError(
            f"{config.__name__} must extend `AgentConfig`, and be decorated with "
            "`@dataclasses.dataclass(frozen=True, kw_only=True)`."
        )
    for field in dataclasses.fields(config):
        if not isinstance(field.metadata.get("rule"), Rule):
            raise TypeError(
                f"Make `{field.name}` of {config.__name__} with `setting(default, rule, help)`, "
                "where the rule is one such as `POSITIVE` or `whole(1)`, or with `with_default`."
            )


def check_policy(algorithm: Algorithm[Any], policy: Policy, model: Any) -> None:
    """`model` is the first network with the algorithm's head."""
    actions, name = algorithm.spaces.action, type(algorithm).__name__
    is_box = isinstance(actions, BoxActions)
    if isinstance(getattr(policy, "inner", policy), EpsilonGreedy if is_box else ActionNoise):
        other = "ActionNoise" if is_box else "epsilon_greedy"
        raise TypeError(f"{name}'s policy cannot choose the actions {actions}. Use `{other}`.")
    width = actions.size + algorithm.state_size
    if not (is_box or (width,) in algorithm.output_shapes(algorithm.roles[0])):
        shape = tuple(model.outputs[0].shape[1:])
        if shape != (actions.size,):
            raise ValueError(
                f"{name}'s model gives the shape {shape}, but there are {actions.size} actions. "
                "Define `head`, so that it gives one value for each."
            )


def check_update(update: Update, networks: Mapping[str, BoundModel]) -> None:
    name = type(update).__name__
    for attribute in ("trained", "gradient_steps"):
        if not getattr(update, attribute, None):
            raise TypeError(f"{name} must set `self.{attribute}` to a list, in its constructor.")
    models = [getattr(each, "bound", None) for each in update.trained[: len(networks)]]
    if list(map(id, models)) != list(map(id, networks.values())):
        raise ValueError(
            f"{name}'s `trained` must begin with the `NetworkParameters` of "
            f"{' and then of '.join(networks)}."
        )
    listed = [*update.trained, *(target for target, _ in update.targets)]
    for attribute, value in vars(update).items():
        if isinstance(value, Parameters) and value not in listed:
            raise ValueError(
                f"{name}'s `{attribute}` is in neither `trained` nor `targets`, so it would be "
                "left out of checkpoints. Add it to one of them."
            )
