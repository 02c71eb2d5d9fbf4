"""Acts and learns for a drop-in class, one call at a time or on behalf of actors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policy import Forward, float_leaves
from keras_rl_parallel.agents.live_model import uncompiled
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import DivergenceError
from keras_rl_parallel.compat._common.engines import Hosted, bind_policy, new_engine
from keras_rl_parallel.compat._common.memory import TransitionMemory
from keras_rl_parallel.compat._common.updates import DialledUpdate, Dials, Rule
from keras_rl_parallel.envs.observations import ObservationSpec, split_leaves
from keras_rl_parallel.learner.direct import DirectUpdates, Mirror
from keras_rl_parallel.learner.loop import Learner
from keras_rl_parallel.learner.programs import numpy_program
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.translate import NoNumpyForm
from keras_rl_parallel.learner.weights import Snapshot, flatten
from keras_rl_parallel.replay.buffers import UniformReplay
from keras_rl_parallel.training.script import Agenda

# A call of the learner costs more than an update. So once a loop has made this many updates
# without looking at its models, they are run several to a call.
_UPDATES_BEFORE_GATHERING = 200
_UPDATES_GATHERED = 8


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


class Trainer:
    """Between calls the user's Keras models hold the weights, so any use of them works."""

    def __init__(
        self, models: Sequence[keras.Model], state_shape: tuple[int, ...] | None = None
    ) -> None:
        self.models = tuple(models)
        self._bound, self.spaces = bind_policy(models[0], state_shape, is_actor=len(models) > 1)
        self.act = Acting(self.spaces.observation, lambda batch: self._forward(batch))
        self.engine: Hosted | None = None
        self.agenda: Agenda | None = None  # Set while actors run.
        self._targets: list[keras.Model] | None = None
        self._target_weights = [model.get_weights() for model in models]  # Until either is made.
        self._first_weights = [array for arrays in self._target_weights for array in arrays]
        self._direct: DirectUpdates | None = None
        self._dials: Dials | None = None
        self._gathered: list[tuple[Rule, Dials, TransitionMemory]] = []
        self._unseen_updates = 0
        self._numpy_forward: Forward | None = None

    @property
    def targets(self) -> list[keras.Model]:
        """Keras models that hold the target networks, made only for a user who asks."""
        self.refresh_models()
        if self._targets is None:
            clones = [_clone(model) for model in self.models]
            for clone, weights in zip(clones, self._read_targets(), strict=True):
                clone.set_weights(weights)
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
        self._run_gathered()
        self._targets, self._direct = models, None

    @property
    def is_untouched(self) -> bool:
        """Whether the models' weights are still their first, so that nothing is lost with them."""
        now = [array for model in self.models for array in model.get_weights()]
        return not self.engine and all(map(np.array_equal, now, self._first_weights))

    @property
    def made_targets(self) -> list[keras.Model]:
        return self._targets or []

    def update(
        self, rule: Rule, dials: Dials, replay: UniformReplay, batch_size: int, count: int = 1
    ) -> dict[str, float] | None:
        """Returns the metrics' means, or None if the updates are left to a run's learner."""
        if self.agenda:
            if dials != self._dials:
                self._dials = dials
                self.agenda.then(functools.partial(self._update.set_dials, dials))
            self.agenda.request(count)
            return None
        self.prepare(rule, dials.gamma)
        self._update.set_dials(dials)
        # Padded to powers of two, so that a loop which varies its batch compiles only a few times.
        size = batch_size if batch_size == rule.batch_size else _power_of_two(batch_size)
        sample = replay.sample(
            1 if count == 1 else _power_of_two(max(count, _UPDATES_GATHERED)), size
        )
        if size != batch_size:
            counted = (np.arange(size) < batch_size) * np.float32(size / batch_size)
            sample = dataclasses.replace(sample, weights=sample.weights * counted)
        self._numpy_forward = None
        errors, means = self._direct_updates.run(sample, count)
        if not np.isfinite(means).all():
            self._target_weights, self.engine = [m.get_weights() for m in self.models], None
            raise DivergenceError(
                "The loss stopped being finite, so this update was dropped. Try a lower learning "
                "rate, or smaller states and rewards."
            )
        replay.record_errors(dataclasses.replace(sample, rows=sample.rows[:count]), errors)
        return dict(zip(self._update.metrics, means.tolist(), strict=True))

    def update_soon(self, rule: Rule, dials: Dials, memory: TransitionMemory) -> None:
        """For a loop that needs no result. Any use of the models but acting runs it first."""
        if self._gathered and self._gathered[0] != (rule, dials, memory):
            self._run_gathered()
        self._gathered.append((rule, dials, memory))
        memory._before_clearing = self._run_gathered
        self._unseen_updates += 1
        gathers = self._unseen_updates > _UPDATES_BEFORE_GATHERING and not self.agenda
        if not gathers or len(self._gathered) == _UPDATES_GATHERED:
            self._run_gathered()

    def move_targets(self, tau: float) -> None:
        self._run_gathered()
        if self.agenda:
            self.agenda.then(functools.partial(self._follow, tau))
        elif self._targets is None and self.engine:
            self._direct_updates.pull()
            self._follow(tau)
        else:
            for number, model in enumerate(self.models):
                pairs = zip(self._read_targets()[number], model.get_weights(), strict=True)
                moved = [new if tau == 1 else (1 - tau) * old + tau * new for old, new in pairs]
                self._target_weights[number] = moved
                if self._targets:
                    self._targets[number].set_weights(moved)

    def prepare(self, rule: Rule, gamma: float) -> Hosted:
        """The engine for this rule. A changed rule keeps the targets and the optimizer's state."""
        self._run_gathered()
        earlier = self.engine
        if earlier is None or earlier.rule != rule:
            targets, engine = self._read_targets(), new_engine(rule, self.spaces, gamma)
            engine._learner = learner = engine._new_learner()
            if earlier and earlier._learner and earlier.rule.optimizers == rule.optimizers:
                learner.set_state(earlier._learner.get_state(), 0)
            for (target, _), weights in zip(learner.update.targets, targets, strict=True):
                for variable, value in zip(target.variables, weights, strict=True):
                    variable.assign(value)
            self.engine, self._direct = engine, None
            vars(self).pop("_follow_function", None)
        assert self.engine is not None
        return self.engine

    @contextlib.contextmanager
    def lent_to_a_run(self) -> Iterator[None]:
        """The learner holds the weights meanwhile."""
        assert self.engine is not None
        self._direct_updates.pull()
        self.engine._state.latest = Snapshot(self._learner.weights(), self.engine.history.updates)
        self._dials = None
        try:
            yield
        finally:
            self.agenda = None
            if self.engine._learner:
                self._direct_updates.push()
            else:  # It diverged, and the models hold the last finite weights.
                self._target_weights, self.engine = [m.get_weights() for m in self.models], None

    def refresh_models(self) -> None:
        self._run_gathered()
        self._unseen_updates = 0
        if self.agenda and self.engine:
            self.engine._show_latest()

    def _run_gathered(self) -> None:
        if self._gathered:
            (rule, dials, memory), count = self._gathered[0], len(self._gathered)
            self._gathered = []
            if memory:
                self.update(rule, dials, memory.replay, rule.batch_size, count)

    @property
    def _learner(self) -> Learner:
        assert self.engine is not None and self.engine._learner is not None
        return self.engine._learner

    @property
    def _update(self) -> DialledUpdate:
        update = self._learner.update
        assert isinstance(update, DialledUpdate)
        return update

    @property
    def _direct_updates(self) -> DirectUpdates:
        self._direct = self._direct or DirectUpdates(self._learner, list(self._mirrors()))
        return self._direct

    def _mirrors(self) -> Iterator[Mirror]:
        assert self.engine is not None
        update = self._update
        networks = [*update.trained, *(target for target, _ in update.targets)]
        for network, model in zip(networks, [*self.models, *self.made_targets], strict=False):
            yield from zip(network.variables, model.weights, strict=True)
        for descent, users in zip(update.descents, self.engine.rule.optimizers, strict=True):
            rates = descent.optimizer._learning_rate, getattr(users, "_learning_rate", None)
            if all(isinstance(rate, keras.Variable) for rate in rates):
                yield rates

    def _read_targets(self) -> list[list[Array]]:
        if self._targets:
            return [model.get_weights() for model in self._targets]
        if self.engine:
            return [[v.numpy() for v in target.variables] for target, _ in self._update.targets]
        return self._target_weights

    def _follow(self, tau: float) -> None:
        self._follow_function(tf.constant(tau, tf.float32))

    @functools.cached_property
    def _follow_function(self) -> Any:
        function = tf.function(self._update.follow, autograph=False)
        return function.get_concrete_function(tf.TensorSpec(()))

    @functools.cached_property
    def _forward(self) -> Callable[[Array], Array]:
        bound, variables = self._bound, self.models[0].weights
        try:
            program = numpy_program(bound, variables, self.spaces.observation)
        except NoNumpyForm:
            call = tf.function(lambda *leaves: bound(leaves, training=False), autograph=False)
            return lambda batch: np.asarray(call(*float_leaves(batch)), np.float32)
        read = tf.function(lambda: flatten(variables), autograph=False).get_concrete_function()

        def forward(batch: Array) -> Array:
            if self._numpy_forward is None or not self._gathered:
                self._numpy_forward = program.bind(np.asarray(read()))
            return self._numpy_forward(batch)

        return forward


def _clone(layer: keras.Layer) -> keras.Layer:
    """A layer without weights is shared, as a Lambda cannot be rebuilt from its config."""
    if isinstance(layer, keras.Model):
        return keras.models.clone_model(uncompiled(layer), clone_function=_clone)
    return type(layer).from_config(layer.get_config()) if layer.weights else layer


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
