"""The default network with a memory, and its pass over whole sequences."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.networks.bound import BoundModel, intercepted
from keras_rl_parallel.networks.defaults import columns, hidden_layers, inputs_for, joined_features

STATE_INPUT = "recurrent_state"
_CELL = "memory"
_is_unrolled = contextvars.ContextVar("is_unrolled", default=False)


def build_recurrent_network(
    spaces: Spaces, config: Any, last_layers: Callable[[Any], Any]
) -> keras.Model:
    """One step, from `[observation, state]` to the outputs with the next state after them.

    The cell follows the first hidden layer, and the later ones see both of their outputs.
    An LSTM's state is its output and then its carry.
    """
    spec, units, exact = spaces.observation, config.recurrent_units, {"dtype": "float32"}
    parts = 2 if config.recurrent == "lstm" else 1
    leaves, state = inputs_for(spec), keras.Input((parts * units,), name=STATE_INPUT)
    features = hidden_layers(joined_features(spec, leaves, config), config, slice(1))
    states = [columns(state, n * units, (n + 1) * units) for n in range(parts)]
    _, states = _new_cell(config)(features, states)
    both = keras.layers.Concatenate(**exact)([features, states[0]])
    outputs = last_layers(hidden_layers(both, config, slice(1, None)))
    joined = keras.layers.Concatenate(**exact)([outputs, *states])
    return keras.Model([spec.nest(iter(leaves)), state], joined, name="recurrent_network")


def _new_cell(config: Any) -> keras.Layer:
    """Its units start out remembering for anything up to a sequence (Tallec and Ollivier, 2018)."""
    units, constant = config.recurrent_units, keras.initializers.Constant
    keeps, zeros = np.log(np.geomspace(1, config.sequence_length, units)), np.zeros(units)
    options = {"name": _CELL, "dtype": "float32"}
    if config.recurrent == "gru":  # It adds two rows of biases.
        biases = constant(np.hstack([keeps / 2, zeros, zeros]).tolist())
        return keras.layers.GRUCell(units, bias_initializer=biases, **options)
    biases = constant(np.hstack([-keeps / 2, keeps, zeros, zeros]).tolist())
    return keras.layers.LSTMCell(units, bias_initializer=biases, unit_forget_bias=False, **options)


@contextlib.contextmanager
def over_sequences(network: BoundModel, length: int, keeps: Any, starts: Any) -> Iterator[None]:
    """Meanwhile, the network reads its batch as sequences of `length` steps, one after the other.

    Only the cell goes step by step. The state before a step is that after the last one times
    `keeps`, [B], plus `starts`, [B, state].
    """
    cell = network.model.get_layer(_CELL)
    with intercepted({cell: functools.partial(_scan, cell, length, keeps, starts)}):
        yield


@contextlib.contextmanager
def unrolled() -> Iterator[None]:
    """Meanwhile, a sequence is traced step by step. XLA would take a minute to compile that."""
    token = _is_unrolled.set(True)
    try:
        yield
    finally:
        _is_unrolled.reset(token)


def _scan(cell: Any, length: int, keeps: Any, starts: Any, _: Any, inputs: Any) -> Any:
    def by_step(rows: Any) -> Any:
        return tf.transpose(tf.reshape(rows, [-1, length, rows.shape[1]]), [1, 0, 2])

    def step(states: list[Any], given: Any) -> list[Any]:
        gates, keep, *fresh = given
        states = [keep * old + new for old, new in zip(states, fresh, strict=True)]
        return (_lstm_step if is_lstm else _gru_step)(gates, recurrent_kernel, *state_bias, *states)

    weights = cell.kernel, cell.recurrent_kernel, cell.bias
    kernel, recurrent_kernel, bias = map(keras.ops.convert_to_tensor, weights)
    is_lstm = isinstance(cell, keras.layers.LSTMCell)
    input_bias, *state_bias = [bias] if is_lstm else tf.unstack(bias)
    fresh = tf.split(starts, 1 + is_lstm, axis=1)
    steps = [*map(by_step, [tf.matmul(inputs, kernel) + input_bias, keeps[:, None], *fresh])]
    zeros = [tf.zeros((inputs.shape[0] // length, cell.units))] * len(fresh)
    if _is_unrolled.get():
        each = zip(*map(tf.unstack, steps), strict=True)
        _, *history = itertools.accumulate(each, step, initial=zeros)
        parts = [tf.stack(part, axis=1) for part in zip(*history, strict=True)]
    else:
        parts = [tf.transpose(part, [1, 0, 2]) for part in tf.scan(step, steps, zeros)]
    states = [tf.reshape(part, [-1, cell.units]) for part in parts]
    return states[0], states


def _lstm_step(*tensors: Any) -> list[Any]:
    projected, kernel, output, carry = tensors
    enter, stay, new, show = tf.split(projected + tf.matmul(output, kernel), 4, axis=1)
    carry = tf.sigmoid(stay) * carry + tf.sigmoid(enter) * tf.tanh(new)
    return [tf.sigmoid(show) * tf.tanh(carry), carry]


def _gru_step(*tensors: Any) -> list[Any]:
    projected, kernel, bias, state = tensors
    now, past = tf.split(projected, 3, axis=1), tf.split(tf.matmul(state, kernel) + bias, 3, axis=1)
    new = tf.tanh(now[2] + tf.sigmoid(now[1] + past[1]) * past[2])
    return [new + tf.sigmoid(now[0] + past[0]) * (state - new)]
