"""What `DQNAgent` and `DDPGAgent` share: a memory, a cadence of updates, and weight files."""

from __future__ import annotations

import abc
import dataclasses
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.settings import FRACTION, NOT_NEGATIVE, as_path, whole
from keras_rl_parallel.compat._common.algorithms import (
    Huber,
    Hyperparameters,
    Measure,
    UpdateSpec,
    function_of,
)
from keras_rl_parallel.compat._common.memory import spec_like
from keras_rl_parallel.compat._common.models import DropInModels, Name, load_all_or_none
from keras_rl_parallel.compat.rl import _parallel, _windows
from keras_rl_parallel.compat.rl.core import Agent, Processor
from keras_rl_parallel.compat.rl.memory import SequentialMemory
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.io.weights_file import write_weights_file


class ReplayAgent(Agent, abc.ABC):
    _drop_in_models: DropInModels
    _optimizers: tuple[keras.Optimizer, ...] = ()
    _metrics: tuple[tuple[str, Measure], ...] = ()

    def __init__(
        self,
        *,
        nb_actions: int,
        memory: SequentialMemory,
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
        if not isinstance(memory, SequentialMemory):
            raise TypeError(f"Expected `memory` to be a `SequentialMemory`. Received: {memory!r}")
        if type(memory).sample is not SequentialMemory.sample:
            warnings.warn(
                f"Updates draw uniformly, and do not call {type(memory).__name__}'s "
                "own `sample`. For priorities, use `krp.D3QN`.",
                stacklevel=1,
            )
        self.nb_actions = whole(1).check("nb_actions", nb_actions)
        self.memory = memory
        self.gamma = FRACTION.check("gamma", gamma)
        self.batch_size = whole(1).check("batch_size", batch_size)
        self.train_interval = whole(1).check("train_interval", train_interval)
        self.memory_interval = whole(1).check("memory_interval", memory_interval)
        cadence = NOT_NEGATIVE.check("target_model_update", target_model_update)
        self.target_model_update = int(cadence) if cadence >= 1 else cadence
        self.delta_clip = delta_range[1] if delta_range else delta_clip
        if not self.delta_clip > 0:
            raise ValueError(f"Expected `delta_clip` to be above 0. Received: {self.delta_clip}")
        self.recent_observation: Any = None
        self.recent_action: Any = None

    @abc.abstractmethod
    def _rule(self, shared: UpdateSpec) -> UpdateSpec: ...

    @abc.abstractmethod
    def _is_warm(self, step: int) -> tuple[bool, bool]:
        """Whether the Q-network or critic, and the actor, learn at this step."""

    @abc.abstractmethod
    def _files(self, path: Path) -> list[Path]:
        """One for each model."""

    @property
    def layers(self) -> list[keras.Layer]:
        return [layer for model in self._drop_in_models.models for layer in model.layers]

    @property
    def optimizer(self) -> keras.Optimizer | None:
        """The Q-network's or the critic's. A change of its learning rate takes effect."""
        return self._optimizers[-1] if self._optimizers else None

    @property
    def metrics_names(self) -> list[str]:
        others = [name for each in self._observers for name in each.metrics_names]
        return ["loss", *dict(self._metrics), "mean_q", *others]

    def process_state_batch(self, batch: Any) -> Any:
        return self._processor.process_state_batch(_windows.as_batch(batch))

    def reset_states(self) -> None:
        self.recent_observation = self.recent_action = None
        self.memory._end_episode()

    def backward(self, reward: float, terminal: bool = False) -> list[float]:
        """Remember the last step, and update if that is due. Metrics are NaN if it is not."""
        is_kept = self.training and self.step % self.memory_interval == 0
        self._claim_memory(self.recent_observation)
        self.memory.append(self.recent_observation, self.recent_action, reward, terminal, is_kept)
        means = self._learn_at(self.step) if self.training and not self._link else None
        return self._metric_values(means)

    def save_weights(self, filepath: Name, overwrite: bool = False) -> None:
        """Write the online networks. Without `overwrite`, it asks before replacing a file."""
        self._drop_in_models.refresh_models()
        path = as_path(filepath)
        is_free = overwrite or not any(file.exists() for file in self._files(path))
        if chosen := path if is_free else _asked_where(path):
            for model, file in zip(self._drop_in_models.models, self._files(chosen), strict=True):
                write_weights_file(model, file)

    def load_weights(self, filepath: Name) -> None:
        """Read what any version of keras-rl saved, into the online and the target networks."""
        load_all_or_none(self._drop_in_models.models, self._files(as_path(filepath)))
        self._drop_in_models.move_targets(1)

    def get_config(self) -> dict[str, Any]:
        names = ("nb_actions", "gamma", "batch_size", "train_interval", "memory_interval")
        config = {
            name: getattr(self, name) for name in (*names, "target_model_update", "delta_clip")
        }
        return config | {"memory": self.memory.get_config()}

    def _compile(self, optimizers: Sequence[Any], metrics: Sequence[Any]) -> None:
        self._optimizers = tuple(map(keras.optimizers.get, optimizers))
        named = {getattr(m, "__name__", getattr(m, "name", m)): m for m in metrics}
        self._metrics = tuple((n, function_of(keras.metrics.get(m))) for n, m in named.items())
        self._drop_in_models.move_targets(1)
        self.compiled = True

    @property
    def _observers(self) -> list[Any]:
        """Whatever adds metrics of its own."""
        return [self._processor]

    def _metric_values(self, means: dict[str, float] | None) -> list[float]:
        if means is None:
            return [math.nan] * len(self.metrics_names)
        return [*means.values(), *(value for each in self._observers for value in each.metrics)]

    def _outputs(self, states: Any) -> Array:
        return self._drop_in_models.act(self.process_state_batch(states))

    def _note_step(self, *, was_cut: bool, info: Any) -> None:
        self.memory._was_cut, self.memory._info = was_cut, info

    def _claim_memory(self, observation: Any) -> None:
        steps, actions = self.memory._steps, self._drop_in_models.spaces.action
        if steps.spaces is None:
            state = _windows.stacked(self.memory.get_recent_state(observation))
            self.memory._holds_integers = _windows.is_integer(state)
            steps.expect(Spaces(spec_like(state), actions))
        elif steps.spaces.action is not actions:
            steps.expect(dataclasses.replace(steps.spaces, action=actions))

    @property
    def _current_rule(self) -> UpdateSpec:
        self._require_compiled("backward")
        models, loss = self._drop_in_models.models, Huber(float(self.delta_clip))
        is_soft = self.target_model_update < 1
        return self._rule(
            UpdateSpec(
                models,
                self._optimizers,
                loss,
                self.batch_size,
                "target",
                self._metrics,
                is_soft,
                devices=self._devices,
            )
        )

    @property
    def _replay(self) -> _windows.ProcessedReplay:
        steps = self.memory._steps
        assert steps.spaces is not None
        return _windows.ProcessedReplay(
            steps.replay,
            steps.spaces.observation,
            self._drop_in_models.spaces.observation,
            self.process_state_batch,
            holds_integers=self.memory._holds_integers,
        )

    def _learn_at(self, step: int) -> dict[str, float] | None:
        means, cadence, warm = None, self.target_model_update, self._is_warm(step)
        if any(warm) and step % self.train_interval == 0 and self.memory._steps:
            hyperparameters = Hyperparameters(self.gamma, cadence if cadence < 1 else 0, *warm)
            means = self._drop_in_models.update(
                self._current_rule, hyperparameters, self._replay, self.batch_size
            )
        if cadence >= 1 and step % cadence == 0:
            self._drop_in_models.move_targets(1)
        return means if warm[0] else None

    def _fit_in_actors(
        self, env: Any, nb_steps: int, terms: Any, hooks: list[Any], verbose: int, arguments: Any
    ) -> keras.callbacks.History:
        arguments = {"steps": nb_steps, "verbose": min(2, int(verbose))} | arguments
        return _parallel.fit_in_actors(self, env, terms, hooks, arguments)


def _asked_where(path: Path) -> Path | None:
    try:
        return path if input(f"{path} exists. Overwrite it? [y/n] ").lower()[:1] == "y" else None
    except (EOFError, OSError):  # Nobody is there, and neither set of weights should be lost.
        number = 1
        while any(path.parent.glob(f"new{number}_*")):
            number += 1
        beside = path.with_name(f"new{number}_{path.name}")
        warnings.warn(
            f"{path} exists, so the weights are saved as {beside}. Pass `overwrite=True`.",
            stacklevel=1,
        )
        return beside
