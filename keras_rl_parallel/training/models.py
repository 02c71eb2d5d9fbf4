"""A run's Keras models, which are built on first use and show its latest weights."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.algorithms.base import Algorithm
from keras_rl_parallel.algorithms.config import CommonConfig
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.io import model_file
from keras_rl_parallel.learner.devices import keep_predict_working
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.live_model import LiveModel, uncompiled
from keras_rl_parallel.networks.portability import architecture_of, custom_parts
from keras_rl_parallel.networks.units import NetworkUnits
from keras_rl_parallel.networks.validation import (
    KnownNetwork,
    is_new,
    is_users_own,
    refuse_bounded_values,
    refuse_values_of_one_sign,
)
from keras_rl_parallel.networks.weights import Snapshot, read_weights, write_weights
from keras_rl_parallel.replay.scaling import Scaling, ValueScale
from keras_rl_parallel.replay.standardization import ObservationStatistics, Standardization
from keras_rl_parallel.replay.statistics import Moments, is_normalized


class Models:
    """The networks by role, and `live`, the whole policy that the user sees as `agent.model`.

    Attributes:
        algorithm: The one that was passed, adapted to the given networks.
        built: The networks that exist so far, by role.
        device: Where it builds and checks them, or None for TensorFlow's choice, the first GPU.
        are_users_own: Whether any is not a default network.
    """

    def __init__(
        self, algorithm: Algorithm[Any], given: Mapping[str, Any], device: str | None
    ) -> None:
        """`given` has the agent's arguments, with a network or None for each role."""
        self.device = device
        networks = {role: given[role] for role in algorithm.roles if given.get(role) is not None}
        self.are_users_own = any(map(is_users_own, networks.values()))
        # With no network, TensorFlow is not loaded yet.
        with tf.device(device) if networks else contextlib.nullcontext():
            self._given = {role: algorithm.bind_network(role, it) for role, it in networks.items()}
            self.algorithm = algorithm.adapted_to(self._given, given)
        self.built = dict(self._given)
        self._spec = algorithm.spaces.observation
        self._policy_role, self._value_role = algorithm.roles[0], algorithm.roles[-1]
        self._checks_values = algorithm.outputs_are_values and is_new(given.get(self._value_role))
        self._shown_in_critic: Snapshot | None = None
        if self._checks_values:
            with tf.device(device):
                refuse_bounded_values(self.built[self._value_role], self._spec, self._value_role)

    def reconfigure(self, config: CommonConfig) -> None:
        """Take other settings. Default networks that those would shape differently are dropped."""
        earlier = self.algorithm.config
        self.algorithm = dataclasses.replace(self.algorithm, config=config)
        shaping = self.algorithm.fixed_settings()
        if is_reshaped := any(getattr(config, name) != getattr(earlier, name) for name in shaping):
            self.built = dict(self._given)
            vars(self).pop("live", None)
        if is_reshaped or config.reward_scale != earlier.reward_scale:
            vars(self).pop("units", None)

    @property
    def has_policy(self) -> bool:
        return self._policy_role in self.built

    def network(self, role: str) -> BoundModel:
        if role not in self.built:
            default = KnownNetwork(lambda: self.algorithm.default_network(role), is_default=True)
            with tf.device(self.device):
                self.built[role] = self.algorithm.bind_network(role, default)
        return self.built[role]

    @functools.cached_property
    def live(self) -> LiveModel:
        algorithm, network = self.algorithm, self.network(self._policy_role)
        is_bare = type(algorithm).head is Algorithm.head and self._policy_role == "model"
        head = None if is_bare else algorithm.head
        with tf.device(self.device):
            live = LiveModel(network, algorithm.spaces, normalizes=self._normalizer, head=head)
        keep_predict_working(live.model)
        return live

    @functools.cached_property
    def units(self) -> NetworkUnits:
        config = self.algorithm.config
        with tf.device(self.device):
            return NetworkUnits(
                {role: self.network(role) for role in self.algorithm.roles},
                self._spec,
                scales_inputs=config.normalize_observations == "auto" and self.are_users_own,
                scales_values=config.reward_scale == "auto",
            )

    @property
    def by_role(self) -> dict[str, keras.Model]:
        """The Keras models that exist, the policy's first."""
        self.network(self._policy_role)
        return {role: self.built[role].model for role in self.algorithm.roles if role in self.built}

    def new_scaling(self) -> Scaling:
        """Empty statistics of whatever is to be scaled for these networks."""
        config, normalizer = self.algorithm.config, self._normalizer
        observations: Any = Moments(self._spec) if normalizer is True else None
        if isinstance(normalizer, Standardization):
            observations = ObservationStatistics(normalizer)
        values = ValueScale(config.gamma) if config.reward_scale == "auto" else None
        if not self.are_users_own:  # Default ones are built later, while the actors start.
            return Scaling(observations, None, values)
        if values and self._checks_values:
            with tf.device(self.device):
                refuse_values_of_one_sign(
                    self.built[self._value_role], self._spec, self._value_role
                )
        head = self.units.value_head
        values = ValueScale(config.gamma, head.shifted is not None) if head else None
        return Scaling(observations, self.units.first_layers, values)

    def show(self, latest: Snapshot | None) -> None:
        """Bring the models up to date. Until there are newer weights, a user's edits stay."""
        self.live.show(latest)
        if "critic" in self.built and latest and latest is not self._shown_in_critic:
            if len(latest.weights) > self.live.size:
                write_weights(self.built["critic"].model.weights, latest.weights[self.live.size :])
            self._shown_in_critic = latest

    def shown_weights(self, latest: Snapshot | None) -> Array:
        """The latest weights, with whatever the user has set in the models since."""
        self.show(latest)
        size = self.live.size
        weights = np.hstack([self.live.weights(), *([latest.weights[size:]] if latest else [])])
        if "critic" in self.built and len(weights) > size:
            critic = read_weights(self.built["critic"].model.weights)
            weights[size : size + len(critic)] = critic
        return weights

    def weight_shapes(self) -> dict[str, list[list[int]]]:
        models = self.by_role.items()
        return {role: [list(weight.shape) for weight in model.weights] for role, model in models}

    def save(self, weights: Array, metadata: dict[str, Any], path: Path) -> None:
        """Write the policy's model, and beside it whatever else training goes on from."""
        live = self.live
        with tf.device(self.device), live.holding(weights):
            if path.name.endswith(".weights.h5"):
                model_file.write_weights_only(live.model, path)
                return
            model, wraps = live.saved_model, live.saved_model_wraps_network
            metadata = metadata | {"weight_shapes": self.weight_shapes(), "wraps_network": wraps}
            if "critic" in self.built and len(weights) > live.size:
                metadata["critic"] = architecture_of(uncompiled(self.built["critic"].model)) or {}
            is_stock = not custom_parts(model)
            model_says_all = is_stock and not wraps and "critic" not in metadata
            model_file.write_model(
                model if is_stock or architecture_of(model) else None,
                path,
                metadata | {"has_own_networks": self.are_users_own},
                None if model_says_all else weights,
            )

    @property
    def _normalizer(self) -> bool | Standardization:
        """What goes in front of the networks. With "auto", a user's own are scaled from within."""
        if (setting := self.algorithm.config.normalize_observations) != "auto":
            return bool(setting) and any(map(is_normalized, self._spec.leaves))
        standardization = Standardization.of(self._spec)
        return standardization if standardization.leaves and not self.are_users_own else False
