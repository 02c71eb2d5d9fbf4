"""Chooses how updates run: under XLA or as a graph, in which precision, and at what rough cost."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras_rl_parallel.common.machine import has_bfloat16
from keras_rl_parallel.learner import devices
from keras_rl_parallel.learner.network import Network
from keras_rl_parallel.learner.runtime import keras, tf
from keras_rl_parallel.learner.survey import survey

# Rough costs, used only to size blocks and pools. They must not come from a clock: sync mode
# depends on them.
_SECONDS_PER_UPDATE = 40e-6
_FLOPS_PER_MULTIPLICATION_AND_NETWORK = 4
_CPU_FLOPS = 60e9
_GPU_FLOPS = 3e12
_FIRST_GPU_WITH_BFLOAT16 = (8, 0)
_MULTIPLICATIONS_TO_GAIN_BY_HALF = 50_000  # In a network. Below, casts cost what products save.


@dataclasses.dataclass(frozen=True)
class Engine:
    uses_xla: bool
    compiles_only_optimizer: bool
    dtype_policy: str | None
    scales_loss: bool
    update_seconds: float
    notices: tuple[str, ...]
    may_gain_by_half: bool


def choose_engine(
    networks: Sequence[Network],
    strategy: tf.distribute.Strategy,
    batch_size: int,
    mixed_precision: bool | str,
) -> Engine:
    bounds = {id(network.bound): network.bound for network in networks}
    with tf.device(strategy.extended.worker_devices[0]):
        surveys = {key: survey(bound) for key, bound in bounds.items()}
    layers = [layer for bound in bounds.values() for layer in bound.layers]
    on_gpu, notices = devices.uses_gpu(strategy), []

    can_use_xla = uses_xla = all(each.xla_can_compile for each in surveys.values())
    if not uses_xla:
        notices.append("XLA lacks an op of this model, so updates run in a slower graph loop")
    if not on_gpu and any(each.has_convolution for each in surveys.values()):
        uses_xla = False  # On a CPU, XLA's convolutions are up to ten times slower inside a loop.
    has_batch_norm = any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers)
    if strategy.num_replicas_in_sync > 1 and has_batch_norm:
        uses_xla = False  # It sums over the replicas in mid-pass.

    half = _half_dtype(on_gpu) if mixed_precision is True else mixed_precision
    if half and not all(_runs_in(f"mixed_{half}", network) for network in networks):
        half = False
        notices.append("this model does not run in mixed precision, so it trains in float32")
    if half and not on_gpu and not (half == "bfloat16" and has_bfloat16()):
        notices.append(f"this processor lacks {half}, so mixed precision is likely to be slower")
    multiplications = sum(surveys[id(network.bound)].multiplications for network in networks)
    flops = _FLOPS_PER_MULTIPLICATION_AND_NETWORK * multiplications * batch_size
    is_wide = multiplications / len(networks) >= _MULTIPLICATIONS_TO_GAIN_BY_HALF
    return Engine(
        uses_xla=uses_xla,
        compiles_only_optimizer=can_use_xla and not uses_xla and strategy.num_replicas_in_sync == 1,
        dtype_policy=f"mixed_{half}" if half else None,
        scales_loss="float16" in (half, *(layer.compute_dtype for layer in layers)),
        update_seconds=_SECONDS_PER_UPDATE + flops / (_GPU_FLOPS if on_gpu else _CPU_FLOPS),
        notices=tuple(notices),
        may_gain_by_half=is_wide and not (mixed_precision or on_gpu) and has_bfloat16(),
    )


def _runs_in(policy: str, network: Network) -> bool:
    def forward() -> Any:
        weights = [tf.zeros(variable.shape, variable.dtype) for variable in network.variables]
        return network.bound.run(weights, network.bound.blank_inputs(), [0, 0], True).output

    try:
        with network.as_trained(replicas=1, policy=policy):
            tf.function(forward, autograph=False).get_concrete_function()
    except (TypeError, ValueError):
        return False
    return True


def _half_dtype(on_gpu: bool) -> str:
    gpus = tf.config.get_visible_devices("GPU") if on_gpu else []
    details = map(tf.config.experimental.get_device_details, gpus)
    is_old = any(d.get("compute_capability", (0, 0)) < _FIRST_GPU_WITH_BFLOAT16 for d in details)
    return "float16" if is_old else "bfloat16"
