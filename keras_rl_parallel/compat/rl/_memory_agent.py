"""The settings of keras-rl's agents that learn from a memory, and its `AbstractDQNAgent`."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.settings import FRACTION, NOT_NEGATIVE, whole
from keras_rl_parallel.compat.rl import _windows
from keras_rl_parallel.compat.rl._regression import checked_delta_clip
from keras_rl_parallel.compat.rl.core import Agent, Processor


class MemoryAgent(Agent):
    def __init__(
        self,
        *,
        nb_actions: int,
        memory: Any,
        gamma: float,
        batch_size: int,
        train_interval: int,
        memory_interval: int,
        target_model_update: float,
        delta_range: Sequence[float] | None,
        delta_clip: float,
        processor: Processor | None,
    ) -> None:
        super().__init__(processor)
        self.nb_actions = whole(1).check("nb_actions", nb_actions)
        self.memory = memory
        self.gamma = FRACTION.check("gamma", gamma)
        self.batch_size = whole(1).check("batch_size", batch_size)
        self.train_interval = whole(1).check("train_interval", train_interval)
        self.memory_interval = whole(1).check("memory_interval", memory_interval)
        cadence = NOT_NEGATIVE.check("target_model_update", target_model_update)
        self.target_model_update = int(cadence) if cadence >= 1 else cadence
        self.delta_clip = checked_delta_clip(delta_range[1] if delta_range else delta_clip)
        self.recent_observation: Any = None
        self.recent_action: Any = None

    def process_state_batch(self, batch: Any) -> Any:
        return self._processor.process_state_batch(_windows.as_batch(batch))

    def reset_states(self) -> None:
        self.recent_observation = self.recent_action = None
        self.memory._end_episode()

    def get_config(self) -> dict[str, Any]:
        names = ("nb_actions", "gamma", "batch_size", "train_interval", "memory_interval")
        config = {
            name: getattr(self, name) for name in (*names, "target_model_update", "delta_clip")
        }
        return config | {"memory": self.memory.get_config()}

    def _note_step(self, *, was_cut: bool, info: Any) -> None:
        self.memory._was_cut, self.memory._info = was_cut, info


class AbstractDQNAgent(MemoryAgent, abc.ABC):
    """A base for an agent of your own. A subclass sets `model`, and defines its `compile`,
    `forward` and `backward`.
    """

    model: Any

    def __init__(
        self,
        nb_actions: int,
        memory: Any,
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
    ) -> None:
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
        self.custom_model_objects = custom_model_objects or {}

    def compute_q_values(self, state: Sequence[Any]) -> Array:
        """`state` is a window of observations."""
        return self.compute_batch_q_values([state])[0]

    def compute_batch_q_values(self, state_batch: Any) -> Array:
        return self.model.predict_on_batch(self.process_state_batch(state_batch))
