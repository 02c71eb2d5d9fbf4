"""Tells layers that are as their initializers made them from those that were trained or set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.weights import beside

_FEWEST_WEIGHTS_TO_LOOK_DRAWN = 32  # Fewer may be a controller's gains, set by hand.


def trained_layers(bound: BoundModel, values: Sequence[Array] | None = None) -> set[Any]:
    """The model's layers that are not fresh. `values` stand in for its weights.

    An initializer gives the same draw each time, which settles it for a model that was just built.
    A copied or loaded one has initializers with new seeds. Its layers count as fresh if their
    biases have not moved, and enough of their kernels look drawn.
    """
    with beside(bound.model.weights):
        arrays = bound.model.get_weights() if values is None else values
        by_id = dict(zip(map(id, bound.model.weights), arrays, strict=True))
        redrawn = {each: _weights_redrawn(each, by_id) for each in bound.layers if each.trainable}
    are_enough = sum(filter(None, redrawn.values())) >= _FEWEST_WEIGHTS_TO_LOOK_DRAWN
    return {
        layer for layer, count in redrawn.items() if count is None or (count and not are_enough)
    }


def _weights_redrawn(layer: Any, values: Mapping[int, Array]) -> int | None:
    """How many of its weights look like another draw of their initializer. None if trained."""
    count, has_bias = 0, False
    for variable in layer.weights:
        initializer = getattr(layer, f"{variable.name.removesuffix('_kernel')}_initializer", None)
        if not isinstance(initializer, keras.Initializer):
            continue
        value, drawn = values[id(variable)], np.asarray(initializer(variable.shape, variable.dtype))
        is_bias = variable.name == "bias"
        has_bias |= is_bias
        # An LSTM starts one gate's bias at 1.
        has_gate_bias = is_bias and getattr(layer, "unit_forget_bias", False)
        if np.array_equal(value, drawn) or (has_gate_bias and np.isin(value, (0, 1)).all()):
            continue
        if drawn.ndim < 2 or not _looks_drawn(value, drawn):
            return None
        count += value.size
    return count if has_bias or not count else None


def _looks_drawn(value: Array, drawn: Array) -> bool:
    sizes, norm = np.abs(value), np.linalg.norm(drawn)
    is_varied = sizes.all() and len(np.unique(sizes)) > 0.6 * sizes.size
    return bool(is_varied and norm / 2 < np.linalg.norm(value) < 2 * norm)
