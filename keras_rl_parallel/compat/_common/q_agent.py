"""What the tutorials' `DQNAgent` classes share: a model, a target, a memory and `replay`."""

from __future__ import annotations

import abc
import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.settings import FRACTION, as_path, whole
from keras_rl_parallel.compat._common.actor_copies import CopiedToActors
from keras_rl_parallel.compat._common.algorithms import Hyperparameters, UpdateSpec
from keras_rl_parallel.compat._common.memory import TransitionMemory
from keras_rl_parallel.compat._common.models import DropInModels, Name
from keras_rl_parallel.compat._common.old_files import load_all_or_none


class QAgent(CopiedToActors, abc.ABC):
    """Every attribute is read when it is needed, so it may be set at any time."""

    state_size: Any
    action_size: Any
    gamma: float

    _built: DropInModels | None = None
    _built_for: object = None  # What shaped the model, unless the user gave it.
    _spare_optimizer: keras.Optimizer | None = None

    @abc.abstractmethod
    def _build_model(self) -> keras.Model: ...

    @abc.abstractmethod
    def _new_optimizer(self) -> keras.Optimizer: ...

    @property
    def _model_settings(self) -> tuple[Any, ...]:
        return self.state_size, self.action_size

    @property
    def model(self) -> keras.Model:
        """The Q-network, built on first use. Updates use its optimizer and its loss."""
        self._drop_in_models.refresh_models()
        return self._drop_in_models.models[0]

    @model.setter
    def model(self, model: keras.Model) -> None:
        if not self._link and not (self._built and self._built.models[0] is model):
            shape = None if self.state_size is None else tuple(np.ravel(self.state_size).tolist())
            with self._on_own_device():
                self._built, self._built_for = DropInModels([model], shape), None
            self._spare_optimizer = None

    @property
    def target_model(self) -> keras.Model:
        return self._drop_in_models.targets[0]

    @target_model.setter
    def target_model(self, model: keras.Model) -> None:
        if not self._link:
            self._drop_in_models.targets = [model]
            if not self._drop_in_models.run:  # Nothing is learned yet, so this is its construction.
                self._drop_in_models.move_targets(1)

    @property
    def memory(self) -> TransitionMemory:
        """The latest transitions. Assign a `deque(maxlen=...)` to change how many."""
        return self._memory

    @memory.setter
    def memory(self, given: Iterable[Any]) -> None:
        if not isinstance(given, TransitionMemory):
            given = TransitionMemory(getattr(given, "maxlen", None), given)
        self._memory = self._claimed(given)

    def load_weights(self, name: Name) -> None:
        """Give `model` and its target the weights in a file, which any Keras version wrote."""
        self._refuse_in_actor("load weights")
        load_all_or_none([self.model], [as_path(name)])
        self._built_for = None
        self._drop_in_models.move_targets(1)

    @property
    def _drop_in_models(self) -> DropInModels:
        if self._built and not self._link and self._built_for not in (None, self._model_settings):
            self._built, self._built_for = None if self._built.is_untouched else self._built, None
        if self._built is None:
            with self._on_own_device():
                self.model = self._build_model()
            self._built_for = self._model_settings
        assert self._built is not None
        return self._built

    def _claimed(self, memory: TransitionMemory) -> Any:
        memory.link, memory.shows_batches = self._link, True
        return memory

    def _refuse_in_actor(self, what: str) -> None:
        if self._link:
            raise RuntimeError(f"An actor cannot {what}. Do that before `run_parallel`.")

    def _epsilon_greedy(self, state: Any, epsilon: float) -> int:
        if self._link:
            self._link.begin_step()
        if np.random.random() < epsilon:
            return random.randrange(self.action_size)
        return int(self._drop_in_models.act(state)[0].argmax())

    def _ready(self, memory: TransitionMemory) -> TransitionMemory:
        memory.expect(self._drop_in_models.spaces)
        return memory

    def _rule(self, batch_size: int, bootstrap: str) -> UpdateSpec:
        model = self._drop_in_models.models[0]
        optimizer, loss = getattr(model, "optimizer", None), getattr(model, "loss", None) or "mse"
        if optimizer is None:
            optimizer = self._spare_optimizer = self._spare_optimizer or self._new_optimizer()
        batch_size = whole(1).check("batch_size", batch_size)
        return UpdateSpec(
            (model,),
            (optimizer,),
            keras.tree.flatten(loss)[0],
            batch_size,
            bootstrap,
            devices=self._devices,
        )

    @property
    def _current_hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(FRACTION.check("gamma", self.gamma))
