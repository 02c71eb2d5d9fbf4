"""The older classes' learning rules, as algorithms and updates of ours."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policies import EpsilonGreedy, Policy
from keras_rl_parallel.algorithms.d3qn import D3QNAlgorithm, td_target, value_of
from keras_rl_parallel.algorithms.ddpg import DDPGAlgorithm
from keras_rl_parallel.algorithms.schedules import RunProgress
from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.internals import graph_of
from keras_rl_parallel.compat._common.memory import seed_from_globals
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec, NestedSpec, ObservationSpec
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.handwritten.program import LoopAlgorithm
from keras_rl_parallel.learner.choice import Workload
from keras_rl_parallel.learner.devices import Devices, Placement, uses_gpu
from keras_rl_parallel.learner.gradient_step import Batch, GradientStep, TrainingPasses, Update
from keras_rl_parallel.learner.optimizers import new_optimizer
from keras_rl_parallel.learner.parameters import NetworkParameters
from keras_rl_parallel.learner.tensorflow_learner import TensorFlowLearner
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.validation import KnownNetwork, validate_model
from keras_rl_parallel.networks.weights import write_weights
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.training.run import Run

# From targets and predictions, both [B, n], to a value for each sample or one for the batch.
Measure = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True)
class Huber:
    """Summed over the outputs, of which one at most has an error."""

    delta: float

    def __call__(self, targets: Any, predictions: Any) -> Any:
        size = tf.abs(targets - predictions)
        square = tf.minimum(size, self.delta)
        return tf.reduce_sum(square * (size - 0.5 * square), axis=-1)


@dataclasses.dataclass(frozen=True)
class UpdateSpec:
    """What an update is compiled from. Models and optimizers compare by identity."""

    models: tuple[keras.Model, ...]  # A Q-network, or an actor and its critic.
    optimizers: tuple[keras.Optimizer, ...]
    loss: Any  # As `compile` takes it.
    batch_size: int
    bootstrap: str = "target"  # Or "online", or "double".
    metrics: tuple[tuple[str, Measure], ...] = ()
    has_soft_updates: bool = False  # Whether targets move after each update.
    action_input: int = 0  # Its place among the critic's inputs.
    devices: Devices = "auto"


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    """What may change between any two updates, at no cost."""

    gamma: float
    tau: float = 0.0  # How far, in a soft update of the targets.
    trains_critic: bool = True
    trains_actor: bool = True


class DropInUpdate(Update):
    """An update whose hyperparameters are variables, as users change them at any time."""

    def __init__(self, spec: UpdateSpec) -> None:
        self._spec = spec
        self._hyperparameters = keras.Variable([0.0] * 4, trainable=False, name="hyperparameters")
        self._set: Hyperparameters | None = None
        self.metrics = ("loss", *(f"metrics/{name}" for name, _ in spec.metrics), "q")

    def set_hyperparameters(self, hyperparameters: Hyperparameters) -> None:
        if hyperparameters != self._set:
            write_weights([self._hyperparameters], np.array(dataclasses.astuple(hyperparameters)))
            self._set = hyperparameters

    def soft_update(self, tau: Any) -> None:
        for target, online in self.targets:
            for own, theirs in zip(target.variables, online.variables, strict=True):
                is_float = "float" in own.dtype
                own.assign((1 - tau) * own + tau * theirs if is_float else theirs)

    def _hyperparameter(self, name: str) -> Any:
        return self._hyperparameters.value[
            [field.name for field in dataclasses.fields(Hyperparameters)].index(name)
        ]

    def _soft_update_if_set(self) -> None:
        if self._spec.has_soft_updates:
            self.soft_update(self._hyperparameter("tau"))

    def _measured(self, targets: Any, q: Any) -> tuple[Any, dict[str, Any]]:
        def each(measure: Measure) -> Any:
            value = tf.cast(measure(targets, q), tf.float32)
            value = tf.reduce_mean(value, axis=list(range(1, len(value.shape))))
            return tf.broadcast_to(value, tf.shape(q)[:1])

        values = {f"metrics/{name}": each(metric) for name, metric in self._spec.metrics}
        loss = self._spec.loss
        loss = each(loss if isinstance(loss, Huber) else function_of(keras.losses.get(loss)))
        return loss, values | {"q": tf.reduce_max(q, axis=1)}


def function_of(measure: Any) -> Measure:
    """Without the reduction or the running state of Keras's classes."""
    if isinstance(measure, keras.Loss):
        return measure.call
    if isinstance(measure, keras.metrics.MeanMetricWrapper):
        return internals.wrapped_metric(measure)
    if isinstance(measure, keras.Metric):
        raise ValueError(f"{measure.name} keeps a state. Pass a function of (y_true, y_pred).")
    return measure


def named_metrics(metrics: Sequence[Any]) -> tuple[tuple[str, Measure], ...]:
    named = {getattr(m, "__name__", getattr(m, "name", m)): m for m in metrics}
    return tuple((name, function_of(keras.metrics.get(m))) for name, m in named.items())


class QUpdate(DropInUpdate):
    """Fits the Q-values to a copy of themselves in which the taken action's is its TD target."""

    def __init__(self, spec: UpdateSpec, model: BoundModel, seed: int) -> None:
        super().__init__(spec)
        self._online, self._target = NetworkParameters(model), NetworkParameters(model)
        self.gradient_steps = [
            GradientStep([self._online], new_optimizer(spec.optimizers[0]), None, seed)
        ]
        self.trained, self.targets = [self._online], [(self._target, self._online)]

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        values = self.gradient_steps[0].step(self._loss, batch, number)
        self._soft_update_if_set()
        return values

    def _loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step, bootstrap = batch.transitions, self._spec.bootstrap
        target = td_target(
            step.reward,
            step.discount * self._hyperparameter("gamma"),
            (self._online if bootstrap == "online" else self._target)(*step.next_observation),
            self._online(*step.next_observation) if bootstrap == "double" else None,
        )
        q = train(self._online, *step.observation)
        is_taken = tf.one_hot(step.action, q.shape[1], True, False)
        loss, values = self._measured(tf.stop_gradient(tf.where(is_taken, target[:, None], q)), q)
        return loss, values | {"td_error": target - value_of(q, step.action)}


class ActorCriticUpdate(DropInUpdate):
    """DDPG on actions as the actor gives them. Each network has a warm-up of its own."""

    def __init__(self, spec: UpdateSpec, actor: BoundModel, critic: BoundModel, seed: int) -> None:
        super().__init__(spec)
        self.trained = self._actor, self._critic = (
            NetworkParameters(actor),
            NetworkParameters(critic),
        )
        self.targets = [(online.copy(), online) for online in (self._actor, self._critic)]
        self.gradient_steps = [
            GradientStep([network], new_optimizer(optimizer), None, seed)
            for network, optimizer in zip(self.trained, spec.optimizers, strict=True)
        ]
        self.gradient_steps[1].has_own_rate = True

    def __call__(self, batch: Batch, number: Any) -> dict[str, Any]:
        def train_actor() -> None:
            self.gradient_steps[0].step(self._actor_loss, batch, number)

        size = batch.weights.shape
        values = tf.cond(
            self._hyperparameter("trains_critic") > 0,
            lambda: self.gradient_steps[1].step(self._critic_loss, batch, number),
            lambda: dict.fromkeys([*self.metrics, "td_error"], tf.zeros(size)),
        )
        tf.cond(self._hyperparameter("trains_actor") > 0, train_actor, lambda: None)
        self._soft_update_if_set()
        return values

    def _critic_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        step, (actor, critic) = batch.transitions, (target for target, _ in self.targets)
        following = critic(*step.next_observation, actor(*step.next_observation))
        target = step.reward + step.discount * self._hyperparameter("gamma") * tf.reshape(
            following, [-1]
        )
        q = tf.reshape(train(self._critic, *step.observation, step.action), [-1, 1])
        loss, values = self._measured(tf.stop_gradient(target)[:, None], q)
        return loss, values | {"td_error": target - q[:, 0]}

    def _actor_loss(self, batch: Batch, train: TrainingPasses) -> tuple[Any, dict[str, Any]]:
        observation = batch.transitions.observation
        return -tf.reshape(self._critic(*observation, train(self._actor, *observation)), [-1]), {}


@dataclasses.dataclass(frozen=True)
class DropInAlgorithm(LoopAlgorithm):
    """Learns by a drop-in class's rule, from its memory, when its loop asks for an update."""

    spec: UpdateSpec
    replay: ReplayBuffer | None = None  # Set for a run in actors.
    epsilon: Callable[[], float] | None = None  # The loop's, which is only plotted.

    def training_policy(self, progress: RunProgress) -> Policy:
        return EpsilonGreedy(self.epsilon()) if self.epsilon else super().training_policy(progress)

    def new_buffer(self, scaling: Scaling) -> ReplayBuffer:
        assert self.replay is not None
        return self.replay


class _QLearning(DropInAlgorithm, D3QNAlgorithm):
    def new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        return QUpdate(self.spec, networks["model"], self.seed)


class _DeterministicPolicyGradient(DropInAlgorithm, DDPGAlgorithm):
    name = "DDPGAgent"  # Not "DDPG": `krp.load` would scale its actions.
    head = None  # type: ignore[assignment]

    def bind_network(self, role: str, given: Any) -> BoundModel:
        if role == "actor":
            return super().bind_network(role, given)

        def arrange(values: Any) -> Any:
            *flat, action = values
            flat.insert(self.spec.action_input, action)
            return keras.tree.pack_sequence_as(given.model.input, flat)

        shapes = [leaf.shape for leaf in self.spaces.observation.leaves]
        return BoundModel(given.model, (*shapes, (self.spaces.action.size,)), arrange)

    def new_update(self, networks: Mapping[str, BoundModel]) -> Update:
        return ActorCriticUpdate(self.spec, networks["actor"], networks["critic"], self.seed)


def new_run(spec: UpdateSpec, spaces: Spaces, gamma: float) -> Run:
    """A run with its learner, which is chosen without timing, as a loop's length is unknown."""
    settings = {
        "optimizer": spec.optimizers[0],
        "batch_size": spec.batch_size,
        "gamma": gamma,
        "n_step": 1,
        "updates_per_step": 1,
        "prioritized": False,
        "max_grad_norm": None,
        "reward_scale": 1.0,
        "normalize_observations": False,
    }
    kind: Any = _DeterministicPolicyGradient if spec.models[1:] else _QLearning
    settings |= {} if spec.models[1:] else {"average_weights": False}
    config = kind.config_type(**kind.default_settings(spaces, settings) | settings)
    # Every setting counts as given: they are the drop-in class's attributes, not a stored run's.
    given = config.as_dict() | dict(zip(kind.roles, map(KnownNetwork, spec.models), strict=True))
    run = Run(kind(config, spaces, seed_from_globals(), spec), None, given, Placement(spec.devices))
    run.learner = learner = run.choose_learner(Workload(may_use_clock=False))
    run.choice.settle()
    for notice in run.choice.failures:
        warnings.warn(f"This agent trains elsewhere, as {notice}.", stacklevel=1)
    if isinstance(learner, TensorFlowLearner) and not uses_gpu(learner.strategy):
        # These classes print only what their originals do, so no first lines name the learner.
        message = f"This agent trains in TensorFlow, which is slower on a CPU, as {learner.reason}."
        warnings.warn(message, stacklevel=1)
    return run


def bind_policy(
    model: keras.Model, state_shape: tuple[int, ...] | None, *, is_actor: bool = False
) -> tuple[BoundModel, Spaces]:
    """A model says what it takes, unless it is unbuilt or subclassed."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected the model to be a Keras model. Received: {model!r:.200}")
    graph = graph_of(model)
    shapes = [tuple(tensor.shape[1:]) for tensor in graph.inputs] if graph else [state_shape]
    if any(shape is None or None in shape for shape in shapes):
        raise ValueError("Expected a model of a known input shape. Start it with `keras.Input`.")
    parts = tuple(ArraySpec(shape or (), "float32") for shape in shapes)
    spec: ObservationSpec = (
        NestedSpec("Tuple", tuple(range(len(parts))), parts) if parts[1:] else parts[0]
    )
    bound = validate_model(model, "model", spec, None, seed_from_globals())
    size = bound(bound.blank_inputs()).shape[1]
    box = BoxActions((-1,) * size, (1,) * size, (size,))
    return bound, Spaces(spec, box if is_actor else DiscreteActions((size,), (0,)))
