"""Chooses the strategy that the learner runs under."""

from __future__ import annotations

import functools
from typing import Any

from keras_rl_parallel.learner.runtime import hushed, tf


def resolve_strategy(strategy: Any) -> tf.distribute.Strategy:
    """The user's strategy, checked; by default a MirroredStrategy over all GPUs, else the CPU."""
    if strategy is None:
        with hushed():
            devices = tf.config.list_logical_devices("GPU")
            devices = devices or tf.config.list_logical_devices("CPU")[:1]
        return _mirrored(tuple(device.name for device in devices))
    if type(strategy) is tf.distribute.MirroredStrategy:
        chose_ops = isinstance(
            getattr(strategy.extended, "_cross_device_ops", None),
            tf.distribute.ReductionToOneDevice
            | tf.distribute.NcclAllReduce
            | tf.distribute.HierarchicalCopyAllReduce,
        )
        return strategy if chose_ops else _mirrored(tuple(strategy.extended.worker_devices))
    if isinstance(strategy, tf.distribute.OneDeviceStrategy):
        return _mirrored(tuple(strategy.extended.worker_devices))
    if strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
        return resolve_strategy(None)
    raise TypeError(
        "Expected `strategy` to be a `tf.distribute.MirroredStrategy` or `OneDeviceStrategy`. "
        f"Received: {strategy!r}"
    )


def describe(strategy: tf.distribute.Strategy) -> str:
    names = [device.rpartition("device:")[2] for device in strategy.extended.worker_devices]
    replicas = "1 replica" if len(names) == 1 else f"{len(names)} replicas"
    return f"{', '.join(names)} (MirroredStrategy, {replicas})"


def uses_gpu(strategy: tf.distribute.Strategy) -> bool:
    return "GPU" in strategy.extended.worker_devices[0].upper()


@functools.cache
def _mirrored(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    # The default collective ops clash between two strategies with different networks, and then
    # no TensorFlow op in the process works again.
    with hushed():
        return tf.distribute.MirroredStrategy(
            list(devices), cross_device_ops=tf.distribute.ReductionToOneDevice()
        )
