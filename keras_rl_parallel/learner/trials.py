"""Made-up inputs and weights, for finding out by trial what a model can do."""

from __future__ import annotations

from typing import Any

import numpy as np

from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.runtime import tf

_ROWS, _MOST_VALUES = 64, 1 << 17


def trial_inputs(bound: BoundModel, spec: ObservationSpec) -> list[Any]:
    """Observations that vary, and are valid even where a model takes them for indices.

    Any further input, such as a critic's action, is the same in every row.
    """
    rng, inputs = np.random.default_rng(0), list[Any]()
    rows = int(np.clip(_MOST_VALUES // spec.nbytes, 4, _ROWS))
    for leaf in spec.leaves:
        if leaf.counts:
            values = rng.integers(leaf.counts, size=(rows, len(leaf.counts))) + leaf.starts
            inputs.append(values.reshape(rows, *leaf.shape))
        else:
            inputs.append(rng.uniform(0, 2, (rows, *leaf.shape)))
    inputs += [np.full((rows, *shape), 0.5) for shape in bound.shapes[len(inputs) :]]
    return [tf.constant(values, tf.float32) for values in inputs]


def random_weights(bound: BoundModel, seed: int, deviation: float) -> list[Any]:
    """The model's weights, with those that training changes drawn anew."""
    rng = np.random.default_rng(seed)
    means = {id(getattr(layer, "moving_mean", None)) for layer in bound.layers if layer.trainable}
    return [
        tf.cast(deviation * rng.standard_normal(w.shape, np.float32), w.dtype)
        if w.trainable or id(w) in means
        else tf.constant(w.numpy())
        for w in bound.model.weights
    ]
