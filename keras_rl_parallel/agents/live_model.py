"""The Keras model that users see, kept apart from the weights that the learner is changing."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policy import Policy, Program, float_leaves
from keras_rl_parallel.agents.adoption import bind, graph_of
from keras_rl_parallel.agents.networks import inputs_for
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import ArraySpec, ObservationSpec
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.programs import program_for
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.weights import Snapshot, read_weights, write_weights
from keras_rl_parallel.replay.moments import is_normalized

_MOST_DEVIATIONS = 10.0
_SCALED_POLICY = "policy_within_bounds"


class LiveModel:
    """Raw observations, the normalizer if any, the network, and `head` if any.

    Actors run it up to the head. Its flat weights are the normalizer's and then the network's.
    """

    def __init__(
        self,
        network: BoundModel,
        spec: ObservationSpec,
        *,
        normalizes: bool,
        head: Callable[[Any], Any] | None = None,
    ) -> None:
        self.network = network
        self.normalizer: BoundModel | None = None
        self.model = network.model
        self._spec = spec
        self._acting = network
        self._shown: Snapshot | None = None
        if normalizes or head:
            inputs = prepared = inputs_for(spec)
            if normalizes:
                prepared = [*map(_normalized, spec.leaves, inputs)]
            nested = spec.nest(iter(inputs))
            outputs = BoundModel(uncompiled(network.model), network.shapes, network.arrange)(
                prepared
            )
            if normalizes:  # Only now: Keras 3.12 refuses an input that no layer has taken yet.
                self.normalizer = BoundModel(keras.Model(inputs, prepared), network.shapes, list)
            self._acting = bind(keras.Model(nested, outputs), spec)
            name = _SCALED_POLICY if head else "policy"
            self.model = keras.Model(nested, head(outputs) if head else outputs, name=name)
        statistics = self.normalizer.model.weights if self.normalizer else []
        self._variables = [*statistics, *network.model.weights]
        self.size = sum(math.prod(variable.shape) for variable in self._variables)

    @functools.cached_property
    def program(self) -> Program:
        return program_for(self._acting, self._variables, self._spec)

    @property
    def saved_model_wraps_network(self) -> bool:
        return self.model is not self.network.model or graph_of(self.model) is None

    @functools.cached_property
    def saved_model(self) -> keras.Model:
        """A graph, which both formats can hold, and with no optimizer or loss."""
        if graph_of(self.model) is not None:
            return uncompiled(self.model)
        inputs = inputs_for(self._spec)
        return keras.Model(self._spec.nest(iter(inputs)), self.network(inputs), name="policy")

    def show(self, latest: Snapshot | None) -> None:
        """Bring the model up to date. Until there are newer weights, a user's edits stay."""
        if latest is not None and latest is not self._shown:
            self._write(latest.weights)
            self._shown = latest

    def _write(self, weights: Array) -> None:
        write_weights(self._variables, weights)
        # A `Normalization` layer, and whatever was made from it, computes with copies.
        for layer in self.network.layers:
            if isinstance(layer, keras.layers.Normalization) and layer.weights:
                before = np.array([layer.mean, layer.variance])
                layer.finalize_state()
                if (before != np.array([layer.mean, layer.variance])).any():
                    vars(self).pop("program", None)
                    vars(self).pop("_call", None)

    def forward(self, observations: Array) -> Array:
        return self._call(*map(tf.constant, float_leaves(observations))).numpy()

    @functools.cached_property
    def _call(self) -> Any:
        def call(*leaves: Any) -> Any:
            return tf.cast(self._acting(leaves, training=False), tf.float32)

        specs = [tf.TensorSpec((None, *shape)) for shape in self.network.shapes]
        return tf.function(call, autograph=False).get_concrete_function(*specs)

    def weights(self) -> Array:
        return read_weights(self._variables)

    def policy(self) -> Policy:
        return Policy(self.program, self.weights())

    @contextlib.contextmanager
    def holding(self, weights: Array) -> Iterator[None]:
        own = self.weights()
        try:
            write_weights(self._variables, weights)
            yield
        finally:
            write_weights(self._variables, own)


def refuse_whole_policy(model: keras.Model) -> None:
    if model.name == _SCALED_POLICY:
        raise ValueError(
            "This is an agent's whole `model`, which scales its actions already. To go on with an "
            "agent, write it with `agent.save(path)`, and pass that file to `krp.load`."
        )


def uncompiled(model: keras.Model) -> keras.Model:
    """The same layers. A file that names the user's own loss would not load without it."""
    graph = graph_of(model)
    if not model.compiled or graph is None:
        return model
    return keras.Model(graph.input, graph.output, name=model.name)


def _normalized(leaf: ArraySpec, x: Any) -> Any:
    if not is_normalized(leaf):
        return x
    layers, exact = keras.layers, {"dtype": "float32"}
    # Not `Normalization`, which ignores statistics that are assigned after it is built.
    standardize = layers.BatchNormalization(
        epsilon=1e-8, center=False, scale=False, trainable=False, **exact
    )
    x = standardize(layers.Reshape((math.prod(leaf.shape),), **exact)(x))
    # Clipped, for an element that had barely changed so far.
    x = layers.Rescaling(1.0, _MOST_DEVIATIONS, **exact)(x)
    x = layers.ReLU(2 * _MOST_DEVIATIONS, **exact)(x)
    x = layers.Rescaling(1.0, -_MOST_DEVIATIONS, **exact)(x)
    return layers.Reshape(leaf.shape, **exact)(x)
