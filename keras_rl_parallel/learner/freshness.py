"""Tells a layer that is as its initializers made it from one that has been trained or set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.learner.runtime import keras


def is_fresh(layer: Any, values: Mapping[int, Array] | None = None) -> bool:
    """`values` are by their variable's id, and stand in for the layer's own.

    An initializer gives the same draw each time, which settles it for a layer that was just built.
    A copied or loaded layer has initializers with new seeds. It counts as fresh if its bias has
    not moved and its kernel looks drawn.
    """
    are_same, has_unmoved_bias = True, False
    for variable in layer.trainable_weights:
        initializer = getattr(layer, f"{variable.name.removesuffix('_kernel')}_initializer", None)
        if not isinstance(initializer, keras.Initializer):
            continue
        value = variable.numpy() if values is None else values[id(variable)]
        drawn = np.asarray(initializer(variable.shape, variable.dtype))
        if drawn.ndim == 1 or not drawn.any():
            # An LSTM starts one gate's bias at 1.
            is_lstm = getattr(layer, "unit_forget_bias", False)
            if np.array_equal(value, drawn) or (is_lstm and np.isin(value, (0, 1)).all()):
                has_unmoved_bias = True
                continue
            return False
        if not np.array_equal(value, drawn):
            are_same = False
            if not _looks_drawn(value, drawn):
                return False
    return are_same or has_unmoved_bias


def _looks_drawn(value: Array, drawn: Array) -> bool:
    sizes = np.abs(value)
    ratio = np.linalg.norm(value) / np.linalg.norm(drawn)
    return bool(0.5 < ratio < 2 and sizes.all() and len(np.unique(sizes)) > 0.6 * sizes.size)
