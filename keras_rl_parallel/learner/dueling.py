"""Q = V + A - mean(A) from stock layers without weights: an op would not load from .h5."""

from typing import Any

from keras_rl_parallel.learner.runtime import keras


def dueling_sum(value: Any, advantages: Any, centre: str = "avg") -> Any:
    """value: [B, 1]; advantages: [B, actions]. `centre` is "avg", "max", or "naive" for none."""
    layers, exact = keras.layers, {"dtype": "float32"}
    pooling = layers.GlobalMaxPooling1D if centre == "max" else layers.GlobalAveragePooling1D

    def pooled(x: Any) -> Any:
        return pooling("channels_last", **exact)(layers.Reshape((x.shape[1], 1), **exact)(x))

    if centre != "naive":
        # Pooling the value changes nothing but its depth, which puts its weights first in files.
        value = layers.Subtract(**exact)([pooled(value), pooled(advantages)])
    return layers.Add(**exact)([value, advantages])
