"""What `DQNAgent` and `DDPGAgent` share: a memory, a cadence of updates, and weight files."""

from __future__ import annotations

import abc
import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.compat._common.algorithms import (
    Huber,
    Hyperparameters,
    Measure,
    UpdateSpec,
    named_metrics,
)
from keras_rl_parallel.compat._common.memory import spec_like
from keras_rl_parallel.compat._common.models import DropInModels
from keras_rl_parallel.compat.rl import _parallel, _windows
from keras_rl_parallel.compat.rl._memory_agent import MemoryAgent
from keras_rl_parallel.compat.rl._weight_files import WeightFiles
from keras_rl_parallel.compat.rl.memory import SequentialMemory
from keras_rl_parallel.envs.spaces import Spaces


class ReplayAgent(WeightFiles, MemoryAgent):
    _drop_in_models: DropInModels
    _optimizers: tuple[keras.Optimizer, ...] = ()
    _metrics: tuple[tuple[str, Measure], ...] = ()

    def __init__(self, *, memory: SequentialMemory, **settings: Any) -> None:
        if not isinstance(memory, SequentialMemory):
            raise TypeError(f"Expected `memory` to be a `SequentialMemory`. Received: {memory!r}")
        if type(memory).sample is not SequentialMemory.sample:
            warnings.warn(
                f"Updates draw uniformly, and do not call {type(memory).__name__}'s "
                "own `sample`. For priorities, use `krp.D3QN`.",
                stacklevel=1,
            )
        super().__init__(memory=memory, **settings)

    @abc.abstractmethod
    def _rule(self, shared: UpdateSpec) -> UpdateSpec: ...

    @abc.abstractmethod
    def _is_warm(self, step: int) -> tuple[bool, bool]:
        """Whether the Q-network or critic, and the actor, learn at this step."""

    @property
    def optimizer(self) -> keras.Optimizer | None:
        """The Q-network's or the critic's. A change of its learning rate takes effect."""
        return self._optimizers[-1] if self._optimizers else None

    @property
    def metrics_names(self) -> list[str]:
        others = [name for each in self._observers for name in each.metrics_names]
        return ["loss", *dict(self._metrics), "mean_q", *others]

    def backward(self, reward: float, terminal: bool = False) -> list[float]:
        """Remember the last step, and update if that is due. Metrics are NaN if it is not."""
        is_kept = self.training and self.step % self.memory_interval == 0
        self._claim_memory(self.recent_observation)
        self.memory.append(self.recent_observation, self.recent_action, reward, terminal, is_kept)
        means = self._learn_at(self.step) if self.training and not self._link else None
        return self._metric_values(means)

    @property
    def _saved_models(self) -> Sequence[keras.Model]:
        self._drop_in_models.refresh_models()
        return self._drop_in_models.models

    def _copy_to_targets(self) -> None:
        self._drop_in_models.move_targets(1)

    def _compile(self, optimizers: Sequence[Any], metrics: Sequence[Any]) -> None:
        self._optimizers = tuple(map(keras.optimizers.get, optimizers))
        self._metrics = named_metrics(metrics)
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
