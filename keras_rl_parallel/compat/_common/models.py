"""A drop-in class's models, which act and learn one call at a time or on behalf of actors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.programs import Forward, float_leaves
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.errors import DivergenceError
from keras_rl_parallel.common.internals import rate_holder
from keras_rl_parallel.compat._common.algorithms import (
    DropInUpdate,
    Hyperparameters,
    UpdateSpec,
    bind_policy,
    new_run,
)
from keras_rl_parallel.compat._common.direct import DirectUpdates, Mirror
from keras_rl_parallel.compat._common.memory import TransitionMemory
from keras_rl_parallel.compat._common.old_files import keep_old_file_calls
from keras_rl_parallel.envs.observations import ObservationSpec, split_leaves
from keras_rl_parallel.handwritten.acceleration import accelerate_model
from keras_rl_parallel.handwritten.parts import Opaque
from keras_rl_parallel.learner.devices import keep_predict_working
from keras_rl_parallel.learner.keras_learner import KerasLearner
from keras_rl_parallel.networks.live_model import uncompiled
from keras_rl_parallel.networks.translation import NoNumpyForm, numpy_program
from keras_rl_parallel.networks.weights import Snapshot, beside, components, flatten
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.replay.update_schedule import RequestedUpdates
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.trainer import Trainer

# A call of the learner costs more than an update. So once a loop has made this many updates
# without looking at its models, they are run several to a call.
_UPDATES_BEFORE_GATHERING = 200
_UPDATES_GATHERED = 8
Name = str | os.PathLike[str]


class Acting:
    """A policy's outputs for a batch, in the calling process or in an actor."""

    def __init__(self, spec: ObservationSpec, forward: Forward) -> None:
        self._spec = spec
        self._forward = forward

    def __call__(self, batch: Any) -> Array:
        """`batch` is an array, or a list with one for each of the model's inputs."""
        leaves = self._spec.leaves
        if len(leaves) == 1:
            return self._forward(_batch_of(batch, leaves[0].shape))
        parts = [_batch_of(x, leaf.shape) for x, leaf in zip(batch, leaves, strict=True)]
        records = np.empty(len(parts[0]), self._spec.dtype)
        for field, part in zip(split_leaves(records), parts, strict=True):
            field[...] = part
        return self._forward(records)


def _batch_of(given: Any, shape: tuple[int, ...]) -> Array:
    is_pair = isinstance(given, tuple) and [*map(type, given[1:])] == [dict]
    array = np.asarray(() if is_pair else given, np.float32)
    if array.shape[1:] == shape:
        return array
    if array.size != np.prod(shape):
        hint = " Gymnasium's `reset` returns (observation, info); pass the first." * is_pair
        raise ValueError(
            f"Expected a state of shape {(1, *shape)}, as the model takes. "
            f"Received: {'a pair' if is_pair else array.shape}.{hint}"
        )
    return array.reshape(1, *shape)


class DropInModels(Opaque):
    """The user's Keras models and their learner. Between calls, the models hold the weights."""

    def __init__(
        self, models: Sequence[keras.Model], state_shape: tuple[int, ...] | None = None
    ) -> None:
        self.models = tuple(models)
        self._bound, self.spaces = bind_policy(models[0], state_shape, is_actor=len(models) > 1)
        for model in models:
            keep_predict_working(model)
            accelerate_model(model, "model")
            keep_old_file_calls(model)
        self.act = Acting(self.spaces.observation, lambda batch: self._forward(batch))
        self.run: Run | None = None
        self.trainer: Trainer | None = None  # Set while actors run.
        self._spec: UpdateSpec
        self._targets: list[keras.Model] | None = None
        self._target_weights = [model.get_weights() for model in models]  # Until either is made.
        self._first_weights = [array for arrays in self._target_weights for array in arrays]
        self._direct: DirectUpdates | None = None
        self._hyperparameters: Hyperparameters | None = None
        self._pending_updates: list[tuple[UpdateSpec, Hyperparameters, TransitionMemory]] = []
        self._unseen_updates = 0
        self._numpy_forward: Forward | None = None

    @property
    def targets(self) -> list[keras.Model]:
        """Keras models that hold the target networks, made only for a user who asks."""
        self.refresh_models()
        if self._targets is None:
            with beside(self.models[0].weights):
                clones = [clone_of(model) for model in self.models]
            for clone, weights in zip(clones, self._read_targets(), strict=True):
                clone.set_weights(weights)
                keep_predict_working(clone)
            self.targets = clones
        assert self._targets is not None
        return self._targets

    @targets.setter
    def targets(self, models: list[keras.Model]) -> None:
        for model, target in zip(self.models, models, strict=True):
            ours, theirs = ([tuple(w.shape) for w in each.weights] for each in (model, target))
            if ours != theirs:
                raise ValueError(
                    f"Expected the target model to have weights of shapes {ours}, as the model "
                    f"has. Received: {theirs}. Assign the model first."
                )
            accelerate_model(target, "target_model")
        self._flush_updates()
        self._targets, self._direct = models, None

    @property
    def is_untouched(self) -> bool:
        """Whether the models' weights are still their first, so that nothing is lost with them."""
        now = [array for model in self.models for array in model.get_weights()]
        return not self.run and all(map(np.array_equal, now, self._first_weights))

    @property
    def made_targets(self) -> list[keras.Model]:
        return self._targets or []

    def update(
        self,
        spec: UpdateSpec,
        hyperparameters: Hyperparameters,
        replay: ReplayBuffer,
        batch_size: int,
        count: int = 1,
    ) -> dict[str, float] | None:
        """Returns the metrics' means, or None if the updates are left to a run's learner."""
        if self.trainer:
            if hyperparameters != self._hyperparameters:
                self._hyperparameters = hyperparameters
                self.trainer.after_due_updates(
                    functools.partial(self._update.set_hyperparameters, hyperparameters)
                )
            assert self.run and isinstance(self.run.schedule, RequestedUpdates)
            self.run.schedule.requested += count
            return None
        self.prepare(spec, hyperparameters.gamma)
        self._update.set_hyperparameters(hyperparameters)
        # Padded to powers of two, so that a loop which varies its batch compiles only a few times.
        size = batch_size if batch_size == spec.batch_size else _power_of_two(batch_size)
        size += -size % self._learner.replicas
        sample = replay.sample(
            1 if count == 1 else _power_of_two(max(count, _UPDATES_GATHERED)), size
        )
        if size != batch_size:
            counted = (np.arange(size) < batch_size) * np.float32(size / batch_size)
            sample = dataclasses.replace(sample, weights=sample.weights * counted)
        self._numpy_forward = None
        errors, means = self._direct_updates.run(sample, count)
        if not np.isfinite(means).all():
            self._target_weights, self.run = [m.get_weights() for m in self.models], None
            raise DivergenceError(
                "The loss stopped being finite, so this update was dropped. Try a lower learning "
                "rate, or smaller states and rewards."
            )
        replay.update_priorities(dataclasses.replace(sample, rows=sample.rows[:count]), errors)
        return dict(zip(self._update.metrics, means.tolist(), strict=True))

    def update_soon(
        self, spec: UpdateSpec, hyperparameters: Hyperparameters, memory: TransitionMemory
    ) -> None:
        """For a loop that needs no result. Any use of the models but acting runs it first."""
        if self._pending_updates and self._pending_updates[0] != (spec, hyperparameters, memory):
            self._flush_updates()
        self._pending_updates.append((spec, hyperparameters, memory))
        memory._before_clearing = self._flush_updates
        self._unseen_updates += 1
        gathers = self._unseen_updates > _UPDATES_BEFORE_GATHERING and not self.trainer
        if not gathers or len(self._pending_updates) == _UPDATES_GATHERED:
            self._flush_updates()

    def move_targets(self, tau: float) -> None:
        self._flush_updates()
        if self.trainer:
            self.trainer.after_due_updates(functools.partial(self._soft_update, tau))
        elif self._targets is None and self.run:
            self._direct_updates.pull()
            self._soft_update(tau)
        else:
            for number, model in enumerate(self.models):
                pairs = zip(self._read_targets()[number], model.get_weights(), strict=True)
                moved = [new if tau == 1 else (1 - tau) * old + tau * new for old, new in pairs]
                self._target_weights[number] = moved
                if self._targets:
                    self._targets[number].set_weights(moved)

    def prepare(self, spec: UpdateSpec, gamma: float) -> Run:
        """The run for this update. A changed one keeps the targets and the optimizer's state."""
        self._flush_updates()
        if self.run is None or self._spec != spec:
            targets, run = self._read_targets(), new_run(spec, self.spaces, gamma)
            learner, earlier = run.learner, self.run and self.run.learner
            assert learner is not None
            if earlier and self._spec.optimizers == spec.optimizers:
                learner.set_state(earlier.get_state(), 0)
            with learner.keras_variables():
                for (target, _), weights in zip(learner.update.targets, targets, strict=True):
                    for variable, value in zip(target.variables, weights, strict=True):
                        variable.assign(value)
            self.run, self._spec, self._direct = run, spec, None
            vars(self).pop("_soft_update_function", None)
        assert self.run is not None
        return self.run

    @contextlib.contextmanager
    def training_in_actors(self) -> Iterator[None]:
        """The learner holds the weights meanwhile."""
        assert self.run is not None
        self._direct_updates.pull()
        self.run.state.latest = Snapshot(self._learner.weights(), self.run.history.updates)
        self._hyperparameters = None
        try:
            yield
        finally:
            self.trainer = None
            if self.run.learner:
                self._direct_updates.push()
            else:  # It diverged, and the models hold the last finite weights.
                self._target_weights, self.run = [m.get_weights() for m in self.models], None

    def refresh_models(self) -> None:
        self._flush_updates()
        self._unseen_updates = 0
        if self.trainer and self.run:
            self.run.show_latest()

    def _flush_updates(self) -> None:
        if self._pending_updates:
            (spec, hyperparameters, memory), count = (
                self._pending_updates[0],
                len(self._pending_updates),
            )
            self._pending_updates = []
            if memory:
                self.update(spec, hyperparameters, memory.replay, spec.batch_size, count)

    @property
    def _learner(self) -> KerasLearner:
        assert self.run is not None and self.run.learner is not None
        return self.run.learner

    @property
    def _update(self) -> DropInUpdate:
        update = self._learner.update
        assert isinstance(update, DropInUpdate)
        return update

    @property
    def _direct_updates(self) -> DirectUpdates:
        self._direct = self._direct or DirectUpdates(self._learner, list(self._mirrors()))
        return self._direct

    def _mirrors(self) -> Iterator[Mirror]:
        update = self._update
        networks = [*update.trained, *(target for target, _ in update.targets)]
        for network, model in zip(networks, [*self.models, *self.made_targets], strict=False):
            yield from zip(network.variables, model.weights, strict=True)
        for gradient_step, users in zip(update.gradient_steps, self._spec.optimizers, strict=True):
            rates = rate_holder(gradient_step.optimizer), rate_holder(users)
            if all(isinstance(rate, keras.Variable) for rate in rates):
                yield rates

    def _read_targets(self) -> list[list[Array]]:
        if self._targets:
            return [model.get_weights() for model in self._targets]
        if self.run:
            with self._learner.keras_variables():
                return [[v.numpy() for v in target.variables] for target, _ in self._update.targets]
        return self._target_weights

    def _soft_update(self, tau: float) -> None:
        self._soft_update_function(np.array(tau, np.float32))

    @functools.cached_property
    def _soft_update_function(self) -> Any:
        return self._learner.compiled(self._update.soft_update, np.zeros((), np.float32))

    @functools.cached_property
    def _forward(self) -> Callable[[Array], Array]:
        bound, variables = self._bound, self.models[0].weights

        try:
            with beside(variables):
                program = numpy_program(bound, variables, self.spaces.observation)
        except NoNumpyForm:
            call = tf.function(lambda *leaves: bound(leaves, training=False), autograph=False)

            def in_tensorflow(batch: Array) -> Array:
                with beside(variables):
                    return np.asarray(call(*float_leaves(batch)), np.float32)

            return in_tensorflow

        read = tf.function(lambda: flatten(variables), autograph=False).get_concrete_function()
        device = components(variables[0].value)[0].device

        def forward(batch: Array) -> Array:
            if self._numpy_forward is None or not self._pending_updates:
                with tf.device(device):
                    self._numpy_forward = program.bind(np.asarray(read()))
            return self._numpy_forward(batch)

        return forward


def clone_of(layer: keras.Layer) -> keras.Layer:
    """A layer without weights is shared, as a Lambda cannot be rebuilt from its config."""
    if isinstance(layer, keras.Model):
        return keras.models.clone_model(uncompiled(layer), clone_function=clone_of)
    return type(layer).from_config(layer.get_config()) if layer.weights else layer


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
