"""Default networks, of stock layers so that files load anywhere."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from keras_rl_parallel.common.backend import keras, load
from keras_rl_parallel.common.randomness import GlobalRandomStream
from keras_rl_parallel.envs.observations import (
    LEAST_IMAGE_SIDE,
    ArraySpec,
    ObservationSpec,
    image_layout,
)
from keras_rl_parallel.envs.spaces import Spaces

# The least side of an image for each stack of (filters, size, stride). The first is from Mnih et
# al. (2015), and the last from Young and Tian (2019).
LARGE_IMAGE_SIDE = 36
_CONVOLUTIONS = (
    (LARGE_IMAGE_SIDE, ((32, 8, 4), (64, 4, 2), (64, 3, 1))),
    (16, ((16, 4, 2), (32, 3, 1))),
    (LEAST_IMAGE_SIDE, ((16, 3, 1),)),
)
_FIRST_BIAS = 0.01


def seeded(seed: int) -> GlobalRandomStream:
    """A block in which new layers get the same weights each time. Keras draws from `random`."""
    load()  # Importing Keras draws from `random` too, so that must be over.
    return GlobalRandomStream(seed)


def input_names(spec: ObservationSpec) -> list[str]:
    """A name for each leaf, after its keys."""
    names = [re.sub(r"[^\w.-]", "_", "_".join(path), flags=re.ASCII) for path in spec.paths]
    if len(set(names)) < len(names) or not all(name[:1].isalpha() for name in names):
        return [f"observation_{i}" for i in range(len(names))] if names[1:] else ["observation"]
    return names


def inputs_for(spec: ObservationSpec, dtypes: Sequence[str] = ()) -> list[Any]:
    leaves = zip(
        spec.leaves, input_names(spec), dtypes or ["float32"] * len(spec.leaves), strict=True
    )
    return [keras.Input(leaf.shape, dtype=dtype, name=name) for leaf, name, dtype in leaves]


def build_network(
    spaces: Spaces, config: Any, last_layers: Callable[[Any], Any], role: str = "model"
) -> keras.Model:
    """The default hidden layers for these observations, and then `last_layers`.

    It has convolutions for images, and the `hidden` of `config`. A "critic" takes the action too.
    """
    spec = spaces.observation
    leaves = inputs_for(spec)
    action = [keras.Input((spaces.action.size,))] if role == "critic" else []
    outputs, observation = (
        last_layers(trunk(spec, leaves + action, config)),
        spec.nest(iter(leaves)),
    )
    name = "q_network" if role == "model" else f"{role}_network"
    return keras.Model([observation, *action] if action else observation, outputs, name=name)


def trunk(spec: ObservationSpec, inputs: Sequence[Any], config: Any) -> Any:
    """The features after the hidden layers. Inputs beyond the leaves join those as they are."""
    return hidden_layers(joined_features(spec, inputs, config), config, slice(None))


def joined_features(spec: ObservationSpec, inputs: Sequence[Any], config: Any) -> Any:
    features = [_encode(leaf, x, config) for leaf, x in zip(spec.leaves, inputs, strict=False)]
    features += inputs[len(features) :]
    return keras.layers.Concatenate()(features) if len(features) > 1 else features[0]


def hidden_layers(x: Any, config: Any, which: slice) -> Any:
    for number, units in [*enumerate(config.hidden, 1)][which]:
        activation = None if config.layer_normalization else "relu"
        # An observation that never changes is standardized to 0, where a ReLU has no gradient.
        bias = keras.initializers.Constant(_FIRST_BIAS)
        name = f"hidden_layer_{number}"
        x = keras.layers.Dense(units, activation, bias_initializer=bias, name=name)(x)
        if config.layer_normalization:
            x = keras.layers.ReLU()(keras.layers.LayerNormalization()(x))
    return x


def columns(x: Any, start: int, stop: int, name: str | None = None) -> Any:
    """`x[:, start:stop]` from stock layers, as an op would not load from .h5."""
    layers, width, exact = keras.layers, x.shape[1], {"dtype": "float32"}
    if stop - start == width:
        return x
    cropped = layers.Cropping1D((start, width - stop), **exact)(
        layers.Reshape((width, 1), **exact)(x)
    )
    return layers.Reshape((stop - start,), name=name, **exact)(cropped)


def clipped(x: Any, bound: float) -> Any:
    """To [-bound, bound], from stock layers."""
    layers, exact = keras.layers, {"dtype": "float32"}
    positive = layers.ReLU(2 * bound, **exact)(layers.Rescaling(1.0, bound, **exact)(x))
    return layers.Rescaling(1.0, -bound, **exact)(positive)


def image_side(spec: ObservationSpec) -> int:
    """The shorter side of its largest image, or 0 if it has none."""
    return max(image_layout(leaf)[0] for leaf in spec.leaves)


def _encode(leaf: ArraySpec, x: Any, config: Any) -> Any:
    layers = keras.layers
    if leaf.counts:
        # Not "multi_hot", whose op XLA cannot compile in a loop.
        x = layers.Reshape((len(leaf.counts),))(x)
        x = layers.Rescaling(1.0, [-start for start in leaf.starts])(x)
        x = layers.CategoryEncoding(max(leaf.counts), "one_hot")(x)
    side, axes = image_layout(leaf)
    if leaf.is_pixels and (side or config.normalize_observations != "auto"):
        x = layers.Rescaling(1 / 255)(x)
    if side:
        if axes != tuple(sorted(axes)):
            x = layers.Permute([axis + 1 for axis in axes])(x)
        if len(axes) != 3:
            x = layers.Reshape((*x.shape[1:3], math.prod(x.shape[3:])))(x)
        for filters, size, stride in next(stack for least, stack in _CONVOLUTIONS if side >= least):
            x = layers.Conv2D(
                filters, size, stride, activation="relu", data_format="channels_last"
            )(x)
    return x if len(x.shape) == 2 else layers.Reshape((math.prod(x.shape[1:]),))(x)


def dueling_sum(value: Any, advantages: Any, centre: str = "avg") -> Any:
    """Q = V + A - mean(A), from stock layers without weights, as an op would not load from .h5.

    value: [B, 1]; advantages: [B, actions]. `centre` is "avg", "max", or "naive" for none.
    """
    layers, exact = keras.layers, {"dtype": "float32"}
    pooling = layers.GlobalMaxPooling1D if centre == "max" else layers.GlobalAveragePooling1D

    def pooled(x: Any) -> Any:
        return pooling("channels_last", **exact)(layers.Reshape((x.shape[1], 1), **exact)(x))

    if centre != "naive":
        # Pooling the value changes nothing but its depth, which puts its weights first in files.
        value = layers.Subtract(**exact)([pooled(value), pooled(advantages)])
    return layers.Add(**exact)([value, advantages])
