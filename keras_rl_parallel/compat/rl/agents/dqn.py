"""keras-rl's `DQNAgent`. `krp.D3QN` is its native equivalent."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.internals import graph_of, producer_of
from keras_rl_parallel.common.settings import one_of
from keras_rl_parallel.compat._common.algorithms import UpdateSpec
from keras_rl_parallel.compat._common.models import DropInModels
from keras_rl_parallel.compat.rl._memory_agent import AbstractDQNAgent
from keras_rl_parallel.compat.rl._replay_agent import ReplayAgent
from keras_rl_parallel.compat.rl.agents._naf import NAFAgent
from keras_rl_parallel.compat.rl.core import Processor
from keras_rl_parallel.compat.rl.policy import EpsGreedyQPolicy, GreedyQPolicy, Policy
from keras_rl_parallel.learner.devices import Devices
from keras_rl_parallel.networks.defaults import dueling_sum

__all__ = ["AbstractDQNAgent", "ContinuousDQNAgent", "DQNAgent", "NAFAgent", "mean_q"]

ContinuousDQNAgent = NAFAgent


def mean_q(y_true: Any, y_pred: Any) -> Any:
    """A metric: the mean of each state's highest Q-value."""
    return keras.ops.mean(keras.ops.max(y_pred, axis=-1))


@AbstractDQNAgent.register
class DQNAgent(ReplayAgent):
    """Deep Q-learning. `model` takes `[batch, window_length, *observation]`.

    `target_model_update` of 1 or more copies the model every so many steps; a smaller one is how
    far the target follows at each update. `custom_model_objects` is not needed, and is ignored.
    """

    def __init__(
        self,
        model: keras.Model,
        policy: Policy | None = None,
        test_policy: Policy | None = None,
        enable_double_dqn: bool = False,
        enable_dueling_network: bool = False,
        dueling_type: str = "avg",
        nb_actions: Any = None,
        memory: Any = None,
        gamma: float = 0.99,
        batch_size: int = 32,
        nb_steps_warmup: int = 1000,
        train_interval: int = 1,
        memory_interval: int = 1,
        target_model_update: float = 10_000,
        delta_range: Sequence[float] | None = None,
        delta_clip: float = math.inf,
        custom_model_objects: dict[str, Any] | None = None,
        processor: Processor | None = None,
        *,
        devices: Devices = "auto",
    ) -> None:
        if self._link:  # An actor's copy has its attributes already.
            return
        self._use_devices(devices)
        super().__init__(
            nb_actions=nb_actions,
            memory=memory,
            gamma=gamma,
            batch_size=batch_size,
            train_interval=train_interval,
            memory_interval=memory_interval,
            target_model_update=target_model_update,
            delta_range=delta_range,
            delta_clip=delta_clip,
            processor=processor,
        )
        self.nb_steps_warmup = nb_steps_warmup
        self.enable_double_dqn = enable_double_dqn
        self.enable_dueling_network = enable_dueling_network
        self.dueling_type = one_of("avg", "max", "naive").check("dueling_type", dueling_type)
        self.policy = policy or EpsGreedyQPolicy()
        self.test_policy = test_policy or GreedyQPolicy()
        self.model = model
        if enable_dueling_network:
            with self._on_own_device():
                self.model = _with_dueling_head(model, self.nb_actions, dueling_type)

    @property
    def model(self) -> keras.Model:
        self._drop_in_models.refresh_models()
        return self._drop_in_models.models[0]

    @model.setter
    def model(self, model: keras.Model) -> None:
        with self._on_own_device():
            models = DropInModels([model])
        if (outputs := models.spaces.action.size) != self.nb_actions:
            raise ValueError(
                f"Expected the model's output shape to be {(None, self.nb_actions)}, a Q-value "
                f"for each action. Received: {(None, outputs)}"
            )
        self._drop_in_models = models

    @property
    def target_model(self) -> keras.Model:
        return self._drop_in_models.targets[0]

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        policy._set_agent(self)
        self._policy = policy

    @property
    def test_policy(self) -> Policy:
        return self._test_policy

    @test_policy.setter
    def test_policy(self, policy: Policy) -> None:
        policy._set_agent(self)
        self._test_policy = policy

    def compile(self, optimizer: Any, metrics: Sequence[Any] = ()) -> None:
        self._compile([optimizer], metrics)

    def forward(self, observation: Any) -> Any:
        q_values = self.compute_q_values(self.memory.get_recent_state(observation))
        policy = self.policy if self.training else self.test_policy
        self.recent_observation = observation
        self.recent_action = policy.select_action(q_values=q_values)
        return self.recent_action

    def compute_q_values(self, state: Sequence[Any]) -> Array:
        """`state` is a window of observations."""
        return self.compute_batch_q_values([state])[0]

    def compute_batch_q_values(self, state_batch: Any) -> Array:
        return self._outputs(state_batch)

    def update_target_model_hard(self) -> None:
        self._drop_in_models.move_targets(1)

    @property
    def _observers(self) -> list[Any]:
        return [self.policy, self._processor]

    def _rule(self, shared: UpdateSpec) -> UpdateSpec:
        return dataclasses.replace(
            shared, bootstrap="double" if self.enable_double_dqn else "target"
        )

    def _is_warm(self, step: int) -> tuple[bool, bool]:
        return step > self.nb_steps_warmup, False


def _with_dueling_head(model: keras.Model, actions: int, centre: str) -> keras.Model:
    """In place of the last layer, one whose first output is V and whose others are A."""
    if (graph := graph_of(model)) is None:
        raise ValueError("`enable_dueling_network` needs a Sequential or functional model.")
    features, layers = producer_of(graph.outputs[0])[1].input_tensors[0], keras.layers
    column = layers.Reshape((actions + 1, 1))(layers.Dense(actions + 1)(features))
    value, advantages = (
        layers.Flatten("channels_last")(layers.Cropping1D(cropping)(column))
        for cropping in ((0, actions), (1, 0))
    )
    return keras.Model(graph.input, dueling_sum(value, advantages, centre))
