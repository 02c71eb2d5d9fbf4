"""What D3QN and PPO share in order to have a memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from keras_rl_parallel.actors.policies import Policy, Recurrent
from keras_rl_parallel.algorithms.base import Algorithm
from keras_rl_parallel.algorithms.config import RecurrentConfig
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.networks.defaults import build_network
from keras_rl_parallel.networks.recurrent import build_recurrent_network

Config = TypeVar("Config", bound=RecurrentConfig)
SHAPING_SETTINGS = ("recurrent", "recurrent_units")


class RecurrentAlgorithm(Algorithm[Config]):
    """An algorithm whose first network has a memory if the `recurrent` setting says so."""

    @property
    def state_size(self) -> int:
        return self.config.recurrent_units * {None: 0, "gru": 1, "lstm": 2}[self.config.recurrent]

    @property
    def sequence_length(self) -> int:
        return self.config.sequence_length if self.config.recurrent else 1

    @classmethod
    def configured(cls, spaces: Spaces, settings: Mapping[str, Any], seed: int) -> Self:
        algorithm = super().configured(spaces, settings, seed)
        size, length = algorithm.config.batch_size, algorithm.sequence_length
        if size % length and "batch_size" in settings:
            raise ValueError(
                f"Expected `batch_size`, which counts steps, to hold whole sequences of {length}. "
                f"Received: batch_size={size}. Try {size + -size % length}, or another "
                "`sequence_length`."
            )
        return algorithm

    def first_network(self, last_layers: Callable[[Any], Any]) -> keras.Model:
        if self.config.recurrent:
            return build_recurrent_network(self.spaces, self.config, last_layers)
        return build_network(self.spaces, self.config, last_layers, self.roles[0])

    def with_memory(self, policy: Policy) -> Policy:
        return Recurrent(policy, self.state_size) if self.state_size else policy
