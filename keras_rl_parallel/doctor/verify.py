"""Runs the same updates on the CPU, on one GPU and on all, and compares the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.agents.builtin import D3QN
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.text import gist
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner import devices
from keras_rl_parallel.learner.keras_learner import KerasLearner

UPDATES = 11
MOST_DIFFERENCE = 0.01  # Rounding gives far less, and a lost or doubled share far more.
_BATCH_SIZE = 32
_ACTIONS = 4


def _recurrent() -> keras.Model:
    return keras.Sequential([keras.layers.LSTM(64), keras.layers.Dense(_ACTIONS)])


_NETWORKS: dict[str, tuple[ArraySpec, Callable[[], keras.Model] | None]] = {
    "dense": (ArraySpec((8,), "float32"), None),
    "convolutional": (ArraySpec((4, 84, 84), "uint8", is_pixels=True), None),
    "recurrent": (ArraySpec((8, 8), "float32"), _recurrent),
}


class Check(NamedTuple):
    """One network on one set of devices."""

    network: str
    learner: str
    seconds: float | None = None  # Of an update.
    # The largest from the CPU's weights, as a share of the largest change that the updates made.
    difference: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def has_passed(self) -> bool:
        return self.difference is not None and self.difference <= MOST_DIFFERENCE


def verify() -> Iterator[Check]:
    """With no GPU, it compares the two learners on the CPU."""
    gpus = len(devices.gpu_names())
    others: dict[str, dict[str, Any]] = {"one GPU": {"devices": [0]}} if gpus else {}
    others |= {f"{gpus} GPUs": {"devices": "all"}} if gpus > 1 else {}
    others = others or {"the CPU, in TensorFlow": {"devices": "cpu", "learner": "tensorflow"}}
    batch_size = _BATCH_SIZE + -_BATCH_SIZE % max(1, gpus)
    with _in_full_precision():
        for network in _NETWORKS:
            learner, _ = _new_learner(network, batch_size, {"devices": "cpu"})
            first, expected = learner.weights(), _trained(learner)
            yield Check(network, "the CPU", learner.measure(0.3), 0.0)
            for name, where in others.items():
                try:
                    learner, failures = _new_learner(network, batch_size, where)
                    if failures:
                        yield Check(network, name, notes=tuple(failures))
                        continue
                    learner.load_weights(first)
                    error = np.abs(_trained(learner) - expected).max()
                    difference = float(error / np.abs(expected - first).max())
                    yield Check(network, name, learner.measure(0.3), difference, learner.notices)
                except tf.errors.OpError as error:
                    yield Check(network, name, notes=(gist(error.message),))


def _new_learner(
    network: str, batch_size: int, where: dict[str, Any]
) -> tuple[KerasLearner, list[str]]:
    observation, model = _NETWORKS[network]
    agent = D3QN(
        Spaces(observation, DiscreteActions((_ACTIONS,), (0,))),
        model=model,
        seed=0,
        batch_size=batch_size,
        target_update_interval=4,
        # With its usual epsilon, Adam makes a whole step of a gradient that is only rounding.
        optimizer=keras.optimizers.Adam(1e-3, epsilon=0.1),
        **where,
    )
    run = run_of(agent)
    return run.prepare_learner(), run.choice.failures


def _trained(learner: KerasLearner) -> Array:
    whole = learner.made_up_sample(UPDATES)
    with contextlib.closing(learner.new_feed()) as feed:
        for first in range(0, UPDATES, learner.block_capacity):
            feed.put(sample := whole.part(slice(first, first + learner.block_capacity)))
            learner.run_block(feed, sample)()
    return learner.weights()


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """TensorFloat-32, a newer GPU's default, rounds enough to hide a small fault."""
    experimental = tf.config.experimental
    was_enabled = experimental.tensor_float_32_execution_enabled()
    experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        experimental.enable_tensor_float_32_execution(was_enabled)
