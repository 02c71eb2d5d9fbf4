"""Default networks, of stock layers so that files load anywhere, and checks of users' own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from keras_rl_parallel.common.randomness import GlobalRandomStream
from keras_rl_parallel.envs.spaces import ObservationSpec
from keras_rl_parallel.learner.runtime import keras, load


def trunk(spec: ObservationSpec, hidden: Sequence[int]) -> tuple[Any, Any]:
    """The input for raw observations, and the features after the hidden layers."""
    layers = keras.layers
    x = observation = keras.Input(spec.shape, name="observation")
    if spec.categories is not None:
        x = layers.Rescaling(1.0, offset=-spec.start, name="from_zero")(x)
        x = layers.CategoryEncoding(spec.categories, "one_hot", name="one_hot")(x)
    elif spec.is_image:
        x = layers.Rescaling(1 / 255, name="pixels")(x)
    if len(x.shape) != 2:
        x = layers.Flatten(name="flat")(x)
    for number, units in enumerate(hidden, 1):
        x = layers.Dense(units, activation="relu", name=f"hidden_{number}")(x)
    return observation, x


def seeded(seed: int) -> GlobalRandomStream:
    """Layers built inside repeat, because Keras seeds its initializers from `random`."""
    load()  # Importing Keras draws from `random` too, so that must be over.
    return GlobalRandomStream(seed)


def adopt(given: Any, spec: ObservationSpec, outputs: int, seed: int) -> keras.Model:
    """The user's model, or the one that their function builds, built and of the right shapes."""
    with seeded(seed):
        model = given() if callable(given) and not isinstance(given, keras.Layer) else given
        if not isinstance(model, keras.Model):
            raise TypeError(
                "Expected `model` to be a Keras model, or a function that takes no arguments and "
                f"returns one. Received: {model!r:.200}"
            )
        expected = (None, *spec.shape)
        if not model.built and isinstance(model, keras.Sequential):
            model.build(expected)
    if isinstance(model, keras.Sequential | keras.Function):
        if _unbatched(model.input_shape) != expected:
            raise ValueError(
                f"Expected the model's input shape to be {expected}, for the env's observations. "
                f"Received: {model.input_shape}"
            )
        if _unbatched(model.output_shape) != (None, outputs):
            raise ValueError(
                f"Expected the model's output shape to be {(None, outputs)}, a Q-value for each "
                f"action. Received: {model.output_shape}"
            )
    return model


def clone(model: keras.Model, seed: int) -> keras.Model:
    """A copy with the same weights, in the current strategy's scope and with no optimizer."""
    with seeded(seed):
        copy = type(model).from_config(model.get_config())
        if not copy.built:
            copy.build(model.input_shape)
    copy.set_weights(model.get_weights())
    return copy


def _unbatched(shape: Any) -> tuple[Any, ...]:
    return (None, *shape[1:]) if isinstance(shape, tuple) else ()
