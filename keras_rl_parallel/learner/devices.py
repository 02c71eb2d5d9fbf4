"""The devices that a learner may run on: what `devices` and `strategy` ask for, and what exists."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import numbers
import re
from collections.abc import Iterator, Sequence
from typing import Any

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import keras, suppressed_logging, suppressed_stderr, tf
from keras_rl_parallel.common.settings import Rule
from keras_rl_parallel.networks.weights import components

HOST = "/device:CPU:0"
_WORDS = ("auto", "all", "cpu")

Devices = str | int | Sequence[int | str]

_strategies: dict[tuple[str, ...], Any] = {}  # By their devices.
_default: contextvars.ContextVar[Devices] = contextvars.ContextVar("devices", default="auto")


def _devices(value: Any) -> str | tuple[str, ...]:
    """One of the words, or names such as "GPU:0"."""
    is_single = isinstance(value, str | numbers.Integral)
    parts = [value] if is_single else list(value)
    if any(isinstance(p, bool) or not isinstance(p, str | numbers.Integral) for p in parts):
        raise TypeError
    words = " ".join(map(str, parts)).replace(",", " ").lower().split()
    if len(words) == 1 and words[0] in _WORDS:
        return words[0]
    found = [re.fullmatch(r"/?(?:device:)?(?:(cpu|gpu):)?([0-9]+)", word) for word in words]
    names = [f"{(match[1] or 'gpu').upper()}:{int(match[2])}" for match in found if match]
    if len(set(names)) < len(words) or len({name[:3] for name in names}) != 1:
        raise ValueError
    return tuple(names)


DEVICES = Rule("'auto', 'all', 'cpu', or a list of GPUs' numbers, each once", _devices)


class Placement:
    """Where the user wants the learner. TensorFlow is loaded only if that names its devices.

    Attributes:
        is_users_strategy: Whether they gave a strategy, which means TensorFlow even on a CPU.
    """

    def __init__(self, devices: Any = "auto", strategy: Any = None) -> None:
        self.devices = DEVICES.check("devices", devices)
        if strategy is None and self.devices == "auto" and internals.is_in_scope():
            strategy = tf.distribute.get_strategy()
        self._given = _checked(strategy)
        self.is_users_strategy = self._given is not None
        if self.is_users_strategy and self.devices != "auto":
            raise ValueError("A `strategy` names its own devices. Pass either it or `devices`.")
        if self.devices == "auto" and not self.is_users_strategy:
            self.devices = DEVICES.check("devices", _default.get())
        if self.devices not in ("auto", "cpu"):
            self._given = mirrored(_named(self.devices))

    @property
    def is_automatic(self) -> bool:
        return self._given is None and self.devices == "auto"

    @property
    def names_gpus(self) -> bool:
        return self._given is not None and uses_gpu(self._given)

    @property
    def strategy(self) -> Any:
        """The one that was asked for. None stands for the CPU, or for a choice yet to be made."""
        return self._given

    @property
    def replicas(self) -> int:
        return self._given.num_replicas_in_sync if self._given else 1

    @property
    def home(self) -> str | None:
        """The device of the Keras models. With "auto" that is None, for TensorFlow's own choice."""
        if self.is_automatic:
            return None
        return self._given.extended.worker_devices[0] if self._given else HOST


def keep_predict_working(model: keras.Model) -> None:
    """Keras compiles `predict` and `fit` for the first GPU, which fails on weights elsewhere."""
    places = {short_name(components(weight.value)[0].device) for weight in model.weights}
    if gpu_names() and places != {short_name(gpu_names()[0])}:
        model.jit_compile = False


@contextlib.contextmanager
def by_default(devices: Devices) -> Iterator[None]:
    """What "auto" stands for meanwhile, for agents whose constructors are the user's own."""
    token = _default.set(devices)
    try:
        yield
    finally:
        _default.reset(token)


def gpu_names() -> tuple[str, ...]:
    return _logical_devices("GPU")


def gpu_models() -> list[str]:
    gpus = tf.config.get_visible_devices("GPU")
    return [tf.config.experimental.get_device_details(g).get("device_name", g.name) for g in gpus]


def short_name(device: str) -> str:
    return device.rpartition("device:")[2]


def uses_gpu(strategy: tf.distribute.Strategy) -> bool:
    return short_name(strategy.extended.worker_devices[0]) in map(short_name, gpu_names())


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    names = [*map(short_name, strategy.extended.worker_devices)]
    replicas = "1 replica" if len(names) == 1 else f"{len(names)} replicas"
    is_nccl = isinstance(internals.cross_device_ops(strategy), tf.distribute.NcclAllReduce)
    return f"{', '.join(names)} (MirroredStrategy, {replicas}{', NCCL' * is_nccl})"


def mirrored(devices: Sequence[str]) -> tf.distribute.Strategy:
    """A strategy that sums over NCCL where that works, and otherwise on its first device.

    TensorFlow's default, its collective ops, clash between two strategies with different networks,
    and then no op in the process works again.
    """
    if (key := tuple(map(short_name, devices))) not in _strategies:
        tf.get_logger()  # Its first call sets the level.
        with suppressed_logging(), internals.outside_any_scope():
            gpu_names()  # Starts TensorFlow quietly.
            nccl = _with_nccl(devices) if len(devices) > 1 and _are_whole_gpus(key) else None
            copying = tf.distribute.ReductionToOneDevice()
            _strategies[key] = nccl or tf.distribute.MirroredStrategy(list(devices), copying)
    return _strategies[key]


@functools.cache
def _logical_devices(kind: str) -> tuple[str, ...]:
    with suppressed_stderr():
        return tuple(device.name for device in tf.config.list_logical_devices(kind))


def _named(devices: str | tuple[str, ...]) -> list[str]:
    found = {f"GPU:{number}": name for number, name in enumerate(gpu_names())}
    wanted = list(found if devices == "all" else devices)
    found = {short_name(name): name for name in _logical_devices("CPU")} | found
    if not wanted or not set(wanted) <= found.keys():
        raise ValueError(
            f"`devices` asks for {', '.join(wanted) or 'all GPUs'}, but TensorFlow sees only "
            f"{', '.join(found)}. Leave it out to use what there is; `krp doctor` explains a GPU "
            "that is missing."
        )
    return [found[name] for name in wanted]


def _checked(strategy: Any) -> Any:
    """The user's strategy or its equivalent, or None if they gave none."""
    if strategy is None:
        return None
    if type(strategy) is tf.distribute.MirroredStrategy:
        chose_ops = isinstance(
            internals.cross_device_ops(strategy),
            tf.distribute.ReductionToOneDevice
            | tf.distribute.NcclAllReduce
            | tf.distribute.HierarchicalCopyAllReduce,
        )
        return strategy if chose_ops else mirrored(strategy.extended.worker_devices)
    if isinstance(strategy, tf.distribute.OneDeviceStrategy):
        return mirrored(strategy.extended.worker_devices)
    if strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
        return None
    raise TypeError(
        "Expected `strategy` to be a `tf.distribute.MirroredStrategy` or `OneDeviceStrategy`. "
        f"Received: {strategy!r}"
    )


def _are_whole_gpus(names: Sequence[str]) -> bool:
    """NCCL may hang between logical devices that share a GPU."""
    is_split = len(gpu_names()) != len(tf.config.get_visible_devices("GPU"))
    return not is_split and all(name.startswith("GPU") for name in names)


def _with_nccl(devices: Sequence[str]) -> tf.distribute.Strategy | None:
    """None if a trial sum fails or comes out wrong, as it does on some boards and builds."""
    strategy = tf.distribute.MirroredStrategy(list(devices), tf.distribute.NcclAllReduce())

    def part(context: Any) -> Any:
        with tf.device(devices[number := context.replica_id_in_sync_group]):
            return tf.fill([1024], number + 1.0)

    def add() -> Any:
        parts = strategy.experimental_distribute_values_from_function(part)
        with strategy.scope():
            (total,) = strategy.extended.batch_reduce_to("SUM", [(parts, parts)])
        return strategy.experimental_local_results(total)

    expected = sum(range(len(devices) + 1))
    with contextlib.suppress(tf.errors.OpError), tf.device(devices[0]):
        if all((own.numpy() == expected).all() for own in tf.function(add, autograph=False)()):
            return strategy
    return None
