"""Runs a model's direct calls and an optimizer's steps as graphs, for a loop with its own tape.

In eager code every Python value takes effect at once, where a graph would keep its first. So only
Keras's own classes are traced, and anew whenever one of their settings changes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import keras, suppressed_logging, tf
from keras_rl_parallel.envs.object_graph import package_of
from keras_rl_parallel.networks.portability import custom_parts

_MOST_TRACES = 16  # A setting that keeps changing is then left to eager code.


def trace_direct_calls(model: keras.Model) -> None:
    """Unless it has the user's code, or layers whose losses or state a graph would hide."""
    layers, call = internals.all_layers(model), model.call
    unsuited = keras.layers.RNN, keras.layers.ActivityRegularization, keras.layers.Embedding
    if custom_parts(model) or "call" in vars(model):
        return
    if any(isinstance(each, unsuited) or each.activity_regularizer for each in layers):
        return
    traces: dict[Any, Any] = {}

    @functools.wraps(call)
    def traced_call(inputs: Any, training: Any = None, mask: Any = None, **others: Any) -> Any:
        tensors, now = tf.nest.flatten(inputs), internals.all_layers(model)
        is_plain = all(map(_is_numeric, tensors)) and training in (None, True, False)
        # A layer's `call` of its own is another interception, which must see each call.
        is_watched = any("call" in vars(each) for each in now if not isinstance(each, keras.Model))
        has_extras = others or any(each is not None for each in tf.nest.flatten(mask))
        if is_plain and _is_eager() and len(now) == len(layers) and not (is_watched or has_extras):
            key = (
                training,
                *((len(x.shape), str(x.dtype)) for x in tensors),
                *map(_settings_of, layers),
            )
            if traced := _trace(traces, key, functools.partial(call, training=training)):
                return traced(inputs)
        return call(inputs, training=training, mask=mask, **others)

    vars(model)["call"] = traced_call


def trace_steps(optimizer: keras.Optimizer) -> None:
    """From its second step on, as the first builds its variables."""
    apply, rate = optimizer.apply, internals.rate_holder(optimizer)
    if (
        package_of(optimizer) != "keras"
        or package_of(rate) != "keras"
        or "apply" in vars(optimizer)
    ):
        return
    traces: dict[Any, Any] = {}

    @functools.wraps(apply)
    def traced_apply(grads: Any, trainable_variables: Any = None) -> None:
        is_dense = all(each is None or isinstance(each, tf.Tensor) for each in grads)
        is_same = internals.rate_holder(optimizer) is rate
        if optimizer.built and is_dense and is_same and _is_eager():
            variables = trainable_variables and [*trainable_variables]
            key = *map(id, variables or ()), *map(_settings_of, (optimizer, rate))
            if traced := _trace(traces, key, lambda given: apply(given, variables)):
                traced([*grads])
                return
        apply(grads, trainable_variables)

    vars(optimizer)["apply"] = traced_apply


def _trace(traces: dict[Any, Any], key: Any, function: Callable[[Any], Any]) -> Any:
    if key not in traces and len(traces) < _MOST_TRACES:
        traced = tf.function(lambda x: function(x), autograph=False, reduce_retracing=True)

        def first_call(given: Any) -> Any:
            traces[key] = traced
            with suppressed_logging():  # It warns of retracing, as every model's has this code.
                return traced(given)

        return first_call
    return traces.get(key)


def _is_eager() -> bool:
    return tf.executing_eagerly() and not (internals.is_stateless() or internals.is_in_scope())


def _is_numeric(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, tf.Tensor)


def _settings_of(owner: Any) -> tuple[Any, ...]:
    return tuple(value for value in vars(owner).values() if type(value) in (bool, int, float))
