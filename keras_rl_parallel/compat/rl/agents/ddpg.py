"""keras-rl's `DDPGAgent`. `krp.DDPG` is its native equivalent."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_rl_parallel.algorithms.actor_critic import refuse_shared_weights
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.compat._common.algorithms import UpdateSpec
from keras_rl_parallel.compat._common.models import DropInModels, Name
from keras_rl_parallel.compat.rl._continuous_agent import ContinuousAgent
from keras_rl_parallel.compat.rl._replay_agent import ReplayAgent
from keras_rl_parallel.compat.rl.core import Processor
from keras_rl_parallel.compat.rl.memory import SequentialMemory
from keras_rl_parallel.compat.rl.random import RandomProcess
from keras_rl_parallel.io import model_file
from keras_rl_parallel.io.weights_file import WeightsMismatch
from keras_rl_parallel.learner.devices import Devices
from keras_rl_parallel.networks.weights import write_weights

__all__ = ["DDPGAgent"]


class DDPGAgent(ReplayAgent, ContinuousAgent):
    """Deep deterministic policy gradient. Actions are the actor's output, never clipped or scaled.

    `critic_action_input` is the critic's input that takes the action, at any place among them.
    """

    def __init__(
        self,
        nb_actions: int,
        actor: keras.Model,
        critic: keras.Model,
        critic_action_input: Any,
        memory: SequentialMemory,
        gamma: float = 0.99,
        batch_size: int = 32,
        nb_steps_warmup_critic: int = 1000,
        nb_steps_warmup_actor: int = 1000,
        train_interval: int = 1,
        memory_interval: int = 1,
        delta_range: Sequence[float] | None = None,
        delta_clip: float = math.inf,
        random_process: RandomProcess | None = None,
        custom_model_objects: dict[str, Any] | None = None,
        target_model_update: float = 0.001,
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
        self.nb_steps_warmup_critic = nb_steps_warmup_critic
        self.nb_steps_warmup_actor = nb_steps_warmup_actor
        self.random_process = random_process
        self.critic_action_input = critic_action_input
        places = [tensor is critic_action_input for tensor in getattr(critic, "inputs", ())]
        if not any(places):
            raise ValueError("Expected `critic_action_input` to be one of the critic's inputs.")
        self.critic_action_input_idx = places.index(True)
        with self._on_own_device():
            self._drop_in_models = DropInModels([actor, critic])
            self._check_shapes()
        refuse_shared_weights(actor, critic)

    @property
    def actor(self) -> keras.Model:
        self._drop_in_models.refresh_models()
        return self._drop_in_models.models[0]

    @property
    def critic(self) -> keras.Model:
        self._drop_in_models.refresh_models()
        return self._drop_in_models.models[1]

    @property
    def target_actor(self) -> keras.Model:
        return self._drop_in_models.targets[0]

    @property
    def target_critic(self) -> keras.Model:
        return self._drop_in_models.targets[1]

    def compile(self, optimizer: Any, metrics: Sequence[Any] = ()) -> None:
        """Each argument is for both networks, or a list of the actor's and the critic's."""
        optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer] * 2
        if len(optimizers) != 2:
            raise ValueError("Expected one optimizer, or the actor's and then the critic's.")
        is_pair = len(metrics) == 2 and all(isinstance(m, list | tuple) for m in metrics)
        self._compile(optimizers, metrics[1] if is_pair else metrics)

    def update_target_models_hard(self) -> None:
        self._drop_in_models.move_targets(1)

    def load_weights(self, filepath: Name) -> None:
        """`w.h5f` stands for `w_actor.h5f` and `w_critic.h5f`. A run's best model has both."""
        path = as_path(filepath)
        metadata = model_file.read_metadata(path) if model_file.holds_model(path) else None
        if not metadata or (weights := model_file.read_flat_weights(path)) is None:
            super().load_weights(path)
            return
        models = dict(zip(("actor", "critic"), self._drop_in_models.models, strict=True))
        shapes = {role: [list(w.shape) for w in model.weights] for role, model in models.items()}
        if metadata["algorithm"] != "DDPGAgent" or metadata["weight_shapes"] != shapes:
            raise WeightsMismatch(
                f"{path} holds a {metadata['algorithm']} with weights of shapes "
                f"{metadata['weight_shapes']}, but this DDPGAgent has {shapes}."
            )
        write_weights([weight for model in models.values() for weight in model.weights], weights)
        self._drop_in_models.move_targets(1)

    def _check_shapes(self) -> None:
        spaces, critic = self._drop_in_models.spaces, self._drop_in_models.models[1]
        if spaces.action.size != self.nb_actions:
            raise ValueError(
                f"Expected the actor's output shape to be {(None, self.nb_actions)}. "
                f"Received: {(None, spaces.action.size)}"
            )
        wanted = [(None, *leaf.shape) for leaf in spaces.observation.leaves]
        wanted.insert(self.critic_action_input_idx, (None, self.nb_actions))
        given = [tensor.shape for tensor in critic.inputs], [t.shape for t in critic.outputs]
        if given != (wanted, [(None, 1)]):
            raise ValueError(
                f"Expected a critic from inputs of shapes {wanted} to one of (None, 1). "
                f"Received: from {given[0]} to {given[1]}"
            )

    def _rule(self, shared: UpdateSpec) -> UpdateSpec:
        return dataclasses.replace(shared, action_input=self.critic_action_input_idx)

    def _is_warm(self, step: int) -> tuple[bool, bool]:
        return step > self.nb_steps_warmup_critic, step > self.nb_steps_warmup_actor

    def _files(self, path: Path) -> list[Path]:
        ending = ".weights.h5" if path.name.endswith(".weights.h5") else path.suffix
        stem = path.name.removesuffix(ending)
        return [path.with_name(f"{stem}_{role}{ending}") for role in ("actor", "critic")]
