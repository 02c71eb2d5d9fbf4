"""The stock layers that normalize raw observations inside `agent.model` and saved models."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.networks.defaults import clipped
from keras_rl_parallel.networks.weights import write_weights
from keras_rl_parallel.replay.standardization import Standardization
from keras_rl_parallel.replay.statistics import is_normalized

_MOST_DEVIATIONS = 10.0


class StandardizingLayers:
    """The layers of a `Standardization`, which holds the same arithmetic in NumPy."""

    def __init__(self, standardization: Standardization) -> None:
        self.standardization = standardization
        self._origins: dict[int, list[keras.Layer]] = {}
        self._layers: dict[int, list[keras.Layer]] = {}
        for leaf in standardization.leaves:
            shape, axis = leaf.spec.shape, leaf.channel_axis or -1
            flat = None if leaf.channel_axis or len(shape) == 1 else (leaf.features,)
            if leaf.has_origin:
                origin = _affine("float64", scale=False)
                self._origins[leaf.index] = _reshaped([origin], shape, flat, "float64")
            clip = keras.layers.ReLU(1.0, dtype="float32")
            steps = [_affine("float32", axis=axis), clip, _affine("float32", axis=axis)]
            self._layers[leaf.index] = _reshaped(steps, shape, flat, "float32")

    def input_dtype(self, index: int) -> str:
        return "float64" if index in self._origins else "float32"

    def subtract_origins(self, leaves: Sequence[Any]) -> list[Any]:
        return [_through(self._origins.get(index, ()), x) for index, x in enumerate(leaves)]

    def standardize(self, leaves: Sequence[Any]) -> list[Any]:
        """Of leaves whose origins have been subtracted."""
        return [_through(self._layers.get(index, ()), x) for index, x in enumerate(leaves)]

    def first_variables(self) -> list[keras.Variable]:
        """Set the variables to their first values and return them. The layers must be built."""
        layers = [x for i in self._layers for x in [*self._origins.get(i, ()), *self._layers[i]]]
        variables = [variable for layer in layers for variable in layer.weights]
        write_weights(variables, self.standardization.first_weights())
        return variables


def normalized_by_moments(leaf: ArraySpec, x: Any) -> Any:
    """For `normalize_observations=True`."""
    if not is_normalized(leaf):
        return x
    layers, exact = keras.layers, {"dtype": "float32"}
    standardize = _affine("float32", scale=False, epsilon=1e-8)
    x = standardize(layers.Reshape((math.prod(leaf.shape),), **exact)(x))
    x = clipped(x, _MOST_DEVIATIONS)  # For an element that had barely changed so far.
    return layers.Reshape(leaf.shape, **exact)(x)


def _affine(dtype: str, epsilon: float = 1e-30, **options: Any) -> keras.Layer:
    """Not `Normalization`, which ignores statistics that are assigned after it is built."""
    return keras.layers.BatchNormalization(
        epsilon=epsilon, center=False, trainable=False, dtype=dtype, **options
    )


def _reshaped(
    layers: list[keras.Layer], shape: tuple[int, ...], flat: tuple[int] | None, dtype: str
) -> list[keras.Layer]:
    if flat is None:
        return layers
    there, back = (keras.layers.Reshape(target, dtype=dtype) for target in (flat, shape))
    return [there, *layers, back]


def _through(layers: Sequence[keras.Layer], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x
