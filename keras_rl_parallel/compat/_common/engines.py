"""Native agents that learn by a drop-in class's rule, from its memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from keras_rl_parallel.actors.exploration import ActionNoise, EpsilonGreedy
from keras_rl_parallel.agents.adoption import KnownNetwork, adopt, graph_of
from keras_rl_parallel.agents.base import Agent
from keras_rl_parallel.agents.d3qn import D3QN
from keras_rl_parallel.agents.ddpg import DDPG
from keras_rl_parallel.agents.live_model import LiveModel
from keras_rl_parallel.compat._common.memory import seed_from_globals
from keras_rl_parallel.compat._common.updates import ActorCriticUpdate, QUpdate, Rule
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec, NestedSpec, ObservationSpec
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.devices import resolve_strategy, strategy_on
from keras_rl_parallel.learner.runtime import keras
from keras_rl_parallel.training.budget import Budget
from keras_rl_parallel.training.script import ScriptHost
from keras_rl_parallel.training.state import Trainee


class Hosted(Agent[Any]):
    host: ScriptHost | None = None
    epsilon: Callable[[], float | None] = staticmethod(lambda: None)

    def __init__(self, rule: Rule, spaces: Spaces, **options: Any) -> None:
        self.rule = rule
        models: Any = dict(
            zip([self._network_role, "critic"], map(KnownNetwork, rule.models), strict=False)
        )
        super().__init__(spaces, **models, **options)

    def _keep_settings(self, stored: Mapping[str, Any]) -> None:
        """The drop-in class's attributes are its settings."""

    def _learning_rate_change(self) -> None:
        """The drop-in class follows its own optimizers."""

    def _trainee(self, budget: Budget) -> Trainee:
        assert self._experience is not None
        return dataclasses.replace(self._trainee_with(*self._experience), host=self.host)


class _QEngine(Hosted, D3QN):
    def _new_update(self, networks: Mapping[str, BoundModel]) -> Any:
        return QUpdate(self.rule, networks["model"], self.seed)

    def _exploration(self, step: int) -> Any:
        epsilon = self.epsilon()
        return _Unknown() if epsilon is None else EpsilonGreedy(epsilon)

    def _training_exploration(self, step: int) -> Any:
        return self._exploration(step)


class _Unknown(ActionNoise):
    """The user's loop explores in its own way, so there is nothing to plot."""

    def scalars(self) -> dict[str, float]:
        return {}


class _ActorCriticEngine(Hosted, DDPG):
    _algorithm = "DDPGAgent"  # Not "DDPG": `krp.load` would scale its actions.

    def _new_live_model(self, network: BoundModel) -> LiveModel:
        return LiveModel(network, self._spaces.observation, normalizes=False)

    def _adopt_critic(self, critic: Any) -> BoundModel:
        place, spec = self.rule.action_input, self._spaces.observation
        shapes = (*(leaf.shape for leaf in spec.leaves), (self._actions.size,))

        def arrange(values: Any) -> Any:
            *flat, action = values
            flat.insert(place, action)
            return keras.tree.pack_sequence_as(critic.model.input, flat)

        return BoundModel(critic.model, shapes, arrange)

    def _new_update(self, networks: Mapping[str, BoundModel]) -> Any:
        return ActorCriticUpdate(self.rule, networks["actor"], networks["critic"], self.seed)

    def _training_exploration(self, step: int) -> Any:
        return _Unknown()


def new_engine(rule: Rule, spaces: Spaces, gamma: float) -> Hosted:
    """On one device: these batches are too small to split."""
    device = resolve_strategy(None).extended.worker_devices[0].rpartition("device:")[2]
    options = {
        "strategy": strategy_on([device]),
        "seed": seed_from_globals(),
        "optimizer": rule.optimizers[0],
        "batch_size": rule.batch_size,
        "gamma": gamma,
        "n_step": 1,
        "updates_per_step": 1,
        "prioritized": False,
        "max_grad_norm": None,
        "reward_scale": 1.0,
        "normalize_observations": False,
    }
    if len(rule.models) == 1:
        return _QEngine(rule, spaces, **options, average_weights=False)
    return _ActorCriticEngine(rule, spaces, **options)


def bind_policy(
    model: keras.Model, state_shape: tuple[int, ...] | None, *, is_actor: bool = False
) -> tuple[BoundModel, Spaces]:
    """A model says what it takes, unless it is unbuilt or subclassed."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected the model to be a Keras model. Received: {model!r:.200}")
    graph = graph_of(model)
    shapes = [tuple(tensor.shape[1:]) for tensor in graph.inputs] if graph else [state_shape]
    if any(shape is None or None in shape for shape in shapes):
        raise ValueError("Expected a model of a known input shape. Start it with `keras.Input`.")
    parts = tuple(ArraySpec(shape or (), "float32") for shape in shapes)
    spec: ObservationSpec = (
        NestedSpec("Tuple", tuple(range(len(parts))), parts) if parts[1:] else parts[0]
    )
    bound = adopt(model, "model", spec, None, seed_from_globals())
    size = bound(bound.blank_inputs()).shape[1]
    box = BoxActions((-1,) * size, (1,) * size, (size,))
    return bound, Spaces(spec, box if is_actor else DiscreteActions((size,), (0,)))
