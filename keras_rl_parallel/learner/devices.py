"""Chooses the strategy that the learner runs under."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import suppressed_logging, suppressed_stderr, tf

_strategies: dict[tuple[str, ...], Any] = {}  # By their devices.


def resolve_strategy(strategy: Any) -> tf.distribute.Strategy:
    """The user's strategy, checked; by default a MirroredStrategy over all GPUs, else the CPU."""
    if strategy is None:
        with suppressed_stderr():
            devices = tf.config.list_logical_devices("GPU")
            devices = devices or tf.config.list_logical_devices("CPU")[:1]
        return _mirrored(tuple(device.name for device in devices))
    if type(strategy) is tf.distribute.MirroredStrategy:
        chose_ops = isinstance(
            internals.cross_device_ops(strategy),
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


def strategy_on(names: Sequence[object]) -> tf.distribute.Strategy:
    """A strategy over devices named as on a command line: "cpu", 0 or "gpu:0"."""
    with suppressed_stderr():
        found = {d.name.rpartition("device:")[2]: d.name for d in tf.config.list_logical_devices()}
    words = [str(name).upper().lstrip("/") for name in names]
    wanted = [f"GPU:{w}" if w.isdecimal() else w if ":" in w else f"{w}:0" for w in words]
    kinds = {name.partition(":")[0] for name in wanted}
    if not set(wanted) <= found.keys() or len(set(wanted)) < len(wanted) or len(kinds) != 1:
        raise ValueError(
            f"Expected `--devices` to be 'cpu', or GPUs' numbers, each once. Received: "
            f"{' '.join(map(str, names))}. TensorFlow sees {', '.join(found)}; "
            "`krp doctor` explains a GPU that is missing."
        )
    return _mirrored(tuple(found[name] for name in wanted))


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    names = [device.rpartition("device:")[2] for device in strategy.extended.worker_devices]
    replicas = "1 replica" if len(names) == 1 else f"{len(names)} replicas"
    return f"{', '.join(names)} (MirroredStrategy, {replicas})"


def uses_gpu(strategy: tf.distribute.Strategy) -> bool:
    return "GPU" in strategy.extended.worker_devices[0].upper()


def is_users(strategy: Any) -> bool:
    """Whether the user made this strategy, rather than naming devices or leaving them to us."""
    return strategy is not None and all(strategy is not own for own in _strategies.values())


def _mirrored(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    if devices not in _strategies:
        _strategies[devices] = _new_mirrored(devices)
    return _strategies[devices]


def _new_mirrored(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    # The default collective ops clash between two strategies with different networks, and then
    # no TensorFlow op in the process works again.
    tf.get_logger()  # Its first call sets the level.
    with suppressed_stderr(), suppressed_logging(), internals.outside_any_scope():
        return tf.distribute.MirroredStrategy(
            list(devices), cross_device_ops=tf.distribute.ReductionToOneDevice()
        )
