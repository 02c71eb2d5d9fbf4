"""The Keras model that users see, kept apart from the weights that the learner is changing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.programs import ActorModel, Program, StandardizingProgram
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.internals import graph_of
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.observations import split_leaves
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.defaults import columns, inputs_for
from keras_rl_parallel.networks.normalizers import StandardizingLayers, normalized_by_moments
from keras_rl_parallel.networks.recurrent import STATE_INPUT
from keras_rl_parallel.networks.translation import program_for
from keras_rl_parallel.networks.validation import bind, natural_nesting
from keras_rl_parallel.networks.weights import Snapshot, beside, read_weights, write_weights
from keras_rl_parallel.replay.standardization import Standardization

_SCALED_POLICY = "policy_within_bounds"


class LiveModel:
    """Raw observations, the normalizer if any, the network, and `head` if any.

    Actors run it up to the head, or with discrete actions all of it. Its flat weights are the
    normalizer's and then the network's. `normalizes` is True for running moments, or the
    `Standardization` of "auto". With a memory, `model` is from `[observation, state]` to
    `[outputs, next state]`.
    """

    def __init__(
        self,
        network: BoundModel,
        spaces: Spaces,
        *,
        normalizes: bool | Standardization,
        head: Callable[[Any], Any] | None = None,
    ) -> None:
        self.network = network
        self.normalizer: BoundModel | None = None
        self.standardization = None if isinstance(normalizes, bool) else normalizes
        self.model = network.model
        self._spec = spec = spaces.observation
        is_discrete = isinstance(spaces.action, DiscreteActions)
        self._acting_head = head if is_discrete else None
        self._head = None if is_discrete else head
        self._acting = network
        self._shown: Snapshot | None = None
        self._layers = StandardizingLayers(self.standardization) if self.standardization else None
        indices = range(len(spec.leaves))
        self._dtypes = [self._layers.input_dtype(i) if self._layers else "float32" for i in indices]
        statistics = []
        if normalizes or head or network.state_size:
            inputs = prepared = inputs_for(spec, self._dtypes)
            state = self._state_inputs()
            if self._layers:
                prepared = self._layers.standardize(self._layers.subtract_origins(inputs))
                statistics = self._layers.first_variables()
            elif normalizes:
                prepared = [*map(normalized_by_moments, spec.leaves, inputs)]
            outputs = self._network_on([*prepared, *state])
            if normalizes is True:  # Only now: Keras 3.12 refuses an input that no layer has taken.
                shapes = network.shapes[: len(inputs)]
                self.normalizer = BoundModel(keras.Model(inputs, prepared), shapes, list)
                statistics = self.normalizer.model.weights
            self._acting = self._bound([*inputs, *state], outputs)
            self.model = self._whole_model([*inputs, *state], outputs)
        self._dtypes += ["float32"] * bool(network.state_size)
        self._statistics = statistics
        self._variables = [*statistics, *network.model.weights]
        self.size = sum(math.prod(variable.shape) for variable in self._variables)

    def _network_on(self, leaves: Sequence[Any]) -> Any:
        outputs = dataclasses.replace(self.network, model=uncompiled(self.network.model))(leaves)
        return self._acting_head(outputs) if self._acting_head else outputs

    def _state_inputs(self) -> list[Any]:
        size = self.network.state_size
        return [keras.Input((size,), name=STATE_INPUT)] if size else []

    def _nested(self, inputs: Sequence[Any]) -> Any:
        return natural_nesting(self._spec, self.network.state_size)(inputs)

    def _bound(self, inputs: Sequence[Any], outputs: Any) -> BoundModel:
        return bind(keras.Model(self._nested(inputs), outputs), self._spec, self.network.state_size)

    def _whole_model(self, inputs: Sequence[Any], outputs: Any) -> keras.Model:
        width = outputs.shape[1] - self.network.state_size
        result = columns(outputs, 0, width)
        result = self._head(result) if self._head else result
        if self.network.state_size:
            result = [result, columns(outputs, width, outputs.shape[1], "next_state")]
        name = _SCALED_POLICY if self._head else "policy"
        return keras.Model(self._nested(inputs), result, name=name)

    def model_after_origins(self) -> keras.Model:
        """`model` in float32 alone, for observations whose origins have been subtracted."""
        if self._layers is None or "float64" not in self._dtypes:
            return self.model
        inputs = [*inputs_for(self._spec), *self._state_inputs()]
        return self._whole_model(inputs, self._network_on(self._layers.standardize(inputs)))

    def statistics(self) -> Array:
        return read_weights(self._statistics)

    def network_inputs(self, observations: Array) -> list[Any]:
        """A batch of stored observations as the agent's networks take it."""
        leaves = split_leaves(observations)
        if self.standardization:
            leaves = self.standardization.bind(self.statistics())(leaves)
        tensors = [tf.constant(leaf.astype(np.float32)) for leaf in leaves]
        return tf.nest.flatten(self.normalizer(tensors)) if self.normalizer else tensors

    @functools.cached_property
    def program(self) -> Program:
        with beside(self._variables):
            if not self.standardization:
                return program_for(self._acting, self._variables, self._spec)
            acting = self.network
            if self._acting_head:
                inputs = [*inputs_for(self._spec), *self._state_inputs()]
                acting = self._bound(inputs, self._network_on(inputs))
            network = program_for(acting, self.network.model.weights, self._spec)
            return StandardizingProgram(self.standardization, network)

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
            with beside(self._variables):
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

    def forward(self, observations: Array | list[Array]) -> Array:
        leaves = zip(split_leaves(observations), self._dtypes, strict=True)
        with beside(self._variables):
            tensors = [tf.constant(x.astype(dtype, copy=False)) for x, dtype in leaves]
            return self._call(*tensors).numpy()

    @functools.cached_property
    def _call(self) -> Any:
        def call(*leaves: Any) -> Any:
            return tf.cast(self._acting(leaves, training=False), tf.float32)

        inputs = zip(self.network.shapes, self._dtypes, strict=True)
        specs = [tf.TensorSpec((None, *shape), dtype) for shape, dtype in inputs]
        return tf.function(call, autograph=False).get_concrete_function(*specs)

    def weights(self) -> Array:
        return read_weights(self._variables)

    def for_actors(self) -> ActorModel:
        return ActorModel(self.program, self.weights())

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
