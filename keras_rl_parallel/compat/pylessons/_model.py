"""The tutorials' network, and its whole-model files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_rl_parallel.agents.builtin import D3QN
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.compat._common.models import DropInModels
from keras_rl_parallel.io import model_file
from keras_rl_parallel.io.files import replacing, when_free
from keras_rl_parallel.networks.defaults import dueling_sum
from keras_rl_parallel.networks.validation import KnownNetwork

_ADVICE = "Build the network, assign it to `agent.model`, and call `agent.load_weights(name)`."


def OurModel(input_shape: Sequence[int], action_space: int, dueling: bool = False) -> keras.Model:
    """A compiled 512-256-64 network, with a Q-value for each of `action_space` actions.

    For frames, whose shape is (stack, rows, columns), three convolutions come first.
    """

    def dense(units: int, activation: str | None = None) -> Any:
        return keras.layers.Dense(units, activation, kernel_initializer="he_uniform")

    x = states = keras.Input(tuple(map(int, input_shape)))
    if len(input_shape) == 3:
        x = keras.layers.Permute((2, 3, 1))(x)  # A CPU convolves only with the channels last.
        for size, stride in ((5, 3), (4, 2), (3, 1)):
            x = keras.layers.Conv2D(64, size, stride, activation="relu")(x)
        x = keras.layers.Flatten()(keras.layers.Permute((3, 1, 2))(x))
    for units in (512, 256, 64):
        x = dense(units, "relu")(x)
    value = dense(1)(x) if dueling else None
    q = dense(int(action_space))(x)
    model = keras.Model(states, dueling_sum(value, q) if dueling else q)
    model.compile(new_optimizer(), "mean_squared_error", metrics=["accuracy"])
    return model


def new_optimizer() -> keras.Optimizer:
    return keras.optimizers.RMSprop(0.00025, rho=0.95, epsilon=0.01)


def write_whole_model(models: DropInModels, gamma: float, path: Path) -> None:
    """A file that `krp.load` reads too. A name with another ending gets the .h5 format."""
    agent = D3QN(models.spaces, model=KnownNetwork(models.models[0]), gamma=gamma)
    if path.suffix in (".h5", ".keras"):
        agent.save(path)
        return
    with replacing(path) as temporary:
        agent.save(named := temporary.with_name(f"{temporary.name}.h5"))
        when_free(named, lambda: named.replace(temporary))


def read_whole_model(path: Path) -> keras.Model | None:
    """None if the file can only give weights to a model that exists."""
    if not model_file.holds_model(path):
        return None
    metadata = model_file.read_metadata(path)
    try:
        return model_file.read_model(path, None, _ADVICE)
    except RunError:
        if metadata is None:
            raise
    return None  # We saved a model with code of its own, which the agent has again.
