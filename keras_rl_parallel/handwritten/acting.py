"""Turns each way in which actors call a model into a program, which runs in NumPy if it can."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.actors.programs import ActorModel
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.internals import all_layers, graph_of
from keras_rl_parallel.envs.observations import ArraySpec, NestedSpec
from keras_rl_parallel.handwritten import nesting
from keras_rl_parallel.handwritten.acting_programs import Programs, UsageProgram
from keras_rl_parallel.handwritten.parts import public_floats
from keras_rl_parallel.handwritten.stand_ins import Usage
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.translation import program_for
from keras_rl_parallel.networks.weights import beside

_STEPS_BETWEEN_TRANSLATIONS = 100


class _Translation(NamedTuple):
    layer: keras.Layer
    examples: list[Array]
    settings: list[float]
    program: UsageProgram
    variables: list[keras.Variable]


class ActingPrograms:
    """The calling process's side."""

    def __init__(self) -> None:
        self._translations: dict[Usage, _Translation] = {}
        self._followed_at = 0

    @property
    def layers(self) -> list[keras.Layer]:
        """Those that actors have called, the first first."""
        return [each.layer for each in self._translations.values()]

    def add(self, usage: Usage, layer: keras.Layer, examples: list[Array]) -> str:
        """Returns what the user should know of how it runs, if anything."""
        if usage in self._translations:
            return ""
        self._translate(usage, layer, examples)
        return self._translations[usage].program.program.notice

    def follow_settings(self, step: int) -> bool:
        """Translate again, now and then, a model whose Python numbers have changed."""
        if step - self._followed_at < _STEPS_BETWEEN_TRANSLATIONS:
            return False
        self._followed_at = step
        outdated = {
            u: it for u, it in self._translations.items() if it.settings != _settings_of(it.layer)
        }
        for usage, each in outdated.items():
            self._translate(usage, each.layer, each.examples)
        return bool(outdated)

    def actor_model(self, weights: Array, places: dict[int, slice]) -> ActorModel:
        """`places` say where each variable is in `weights`, by its `id`."""
        programs = Programs({usage: each.program for usage, each in self._translations.items()})
        parts = [
            weights[places[id(v)]] for each in self._translations.values() for v in each.variables
        ]
        return ActorModel(programs, np.concatenate([weights[:0], *parts]))

    def _translate(self, usage: Usage, layer: keras.Layer, examples: list[Array]) -> None:
        with beside(layer.weights):
            translated = _translated(layer, usage.arguments, examples)
        self._translations[usage] = _Translation(layer, examples, _settings_of(layer), *translated)


def _settings_of(layer: keras.Layer) -> list[float]:
    return [value for each in all_layers(layer) for value in public_floats(each).values()]


def _translated(
    layer: keras.Layer, layout: nesting.Layout, examples: list[Array]
) -> tuple[UsageProgram, list[keras.Variable]]:
    def call(function: Any, inputs: Sequence[Any], arrays: list[Any]) -> nesting.Layout:
        arguments, keywords = nesting.joined(layout, iter(inputs))
        return nesting.split(function(*arguments, **keywords), arrays)

    def flat_outputs(function: Any, inputs: Sequence[Any]) -> list[Any]:
        arguments, keywords = nesting.joined(layout, iter(inputs))
        return nesting.flattened(function(*arguments, **keywords))

    if not examples or any(each.ndim == 0 for each in examples):
        raise ValueError(f"Expected `{layer.name}` to be called on arrays with an axis of rows.")
    twos, threes = list[Array](), list[Array]()
    with keras.StatelessScope() if layer.built else contextlib.nullcontext():
        outputs = call(layer, [x.repeat(2, axis=0) for x in examples], twos)
        call(layer, [x.repeat(3, axis=0) for x in examples], threes)
    if nesting.leaves(outputs, "constant"):
        raise ValueError(f"Expected `{layer.name}` to give only tensors, for actors to run it.")
    shapes = tuple(
        two.shape if two.shape == three.shape else (-1, *two.shape[1:])
        for two, three in zip(twos, threes, strict=True)
    )
    inputs = [keras.Input(x.shape[1:]) for x in examples]
    model = None
    with contextlib.suppress(Exception):  # The user's `call` may do what symbolic tensors cannot.
        is_plain = graph_of(layer) or not isinstance(layer, keras.Model)
        parts = flat_outputs(layer if is_plain else layer.call, inputs)
        parts = [x if len(x.shape) == 2 else keras.layers.Flatten()(x) for x in parts]
        model = keras.Model(inputs, keras.layers.Concatenate()(parts) if parts[1:] else parts[0])
    if model is None or len(model.weights) != len(layer.weights):

        class Joined(keras.Model):  # type: ignore[misc]
            def call(self, given: Sequence[Any]) -> Any:
                typed = [
                    x if e.dtype.kind == "f" else tf.cast(x, e.dtype)
                    for x, e in zip(given, examples, strict=True)
                ]
                rows = tf.shape(given[0])[0]
                flat = (
                    tf.reshape(tf.cast(x, tf.float32), [-1, abs(math.prod(shape))])
                    for x, shape in zip(flat_outputs(layer, typed), shapes, strict=True)
                )
                return tf.concat([tf.broadcast_to(x, [rows, x.shape[1]]) for x in flat], axis=1)

        Joined.__name__, model = type(layer).__name__, Joined()
        model.inner = layer
    bound = BoundModel(model, tuple(x.shape[1:] for x in examples), list)
    leaves = tuple(ArraySpec(shape, "float32") for shape in bound.shapes)
    spec = NestedSpec("Tuple", tuple(range(len(leaves))), leaves)
    program = program_for(bound, model.weights, spec)
    return UsageProgram(program, outputs, shapes, tuple(x.dtype.str for x in twos)), model.weights
