"""Chooses how the TensorFlow learner runs its updates, and in which precision."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.machine import has_bfloat16
from keras_rl_parallel.learner import devices
from keras_rl_parallel.learner.cost_model import UpdateSize
from keras_rl_parallel.learner.parameters import NetworkParameters

_FIRST_GPU_WITH_BFLOAT16 = (8, 0)
_MULTIPLICATIONS_TO_GAIN_BY_HALF = 50_000  # In a network. Below, casts cost what products save.
_UPDATES_BETWEEN_WAITS = 8
# Of an update. Beyond it, running a branch in vain costs a GPU more than waiting for the host.
_SECONDS_TO_KEEP_BRANCHES = 1e-3


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a learner runs its updates. `notices` tell the user of anything that slows them."""

    uses_xla: bool
    may_fuse: bool  # Whether the loop over a block's updates may be inside XLA.
    is_on_gpu: bool
    dtype_policy: str | None
    scales_loss: bool
    update_seconds: float
    notices: tuple[str, ...]
    may_gain_by_half: bool

    @property
    def is_fused(self) -> bool:
        return self.uses_xla and self.may_fuse

    @property
    def avoids_host_waits(self) -> bool:
        """Whether branches are predicated, and short recurrent layers unrolled."""
        return self.uses_xla and self.is_on_gpu

    @property
    def keeps_costly_branches(self) -> bool:
        return self.update_seconds > _SECONDS_TO_KEEP_BRANCHES

    def group_size(self, capacity: int) -> int:
        """How many updates run in a loop of fixed length.

        On a GPU, XLA waits for the host at each turn of any other loop.
        """
        return min(_UPDATES_BETWEEN_WAITS, capacity) if self.is_fused and self.is_on_gpu else 1


def choose_execution(
    networks: Sequence[NetworkParameters],
    strategy: tf.distribute.Strategy,
    batch_size: int,
    mixed_precision: bool | str,
) -> Execution:
    size, replicas = (
        UpdateSize.of([n.bound for n in networks], batch_size),
        strategy.num_replicas_in_sync,
    )
    layers = [layer for network in networks for layer in network.bound.layers]
    on_gpu, notices = devices.uses_gpu(strategy), []
    half = _half_dtype(strategy) if mixed_precision is True else mixed_precision
    if half and not all(_runs_in(f"mixed_{half}", network) for network in networks):
        half = False
        notices.append("this model does not run in mixed precision, so it trains in float32")
    if half and not on_gpu and not (half == "bfloat16" and has_bfloat16()):
        notices.append(f"this processor lacks {half}, so mixed precision is likely to be slower")
    is_wide = size.multiplications / len(networks) >= _MULTIPLICATIONS_TO_GAIN_BY_HALF
    return Execution(
        uses_xla=True,
        # On a CPU, XLA's convolutions are up to ten times slower inside a loop.
        may_fuse=replicas == 1 and (on_gpu or not size.has_convolution),
        is_on_gpu=on_gpu,
        dtype_policy=f"mixed_{half}" if half else None,
        scales_loss="float16" in (half, *(layer.compute_dtype for layer in layers)),
        update_seconds=size.seconds_on_gpus(replicas) if on_gpu else size.seconds_on_cores(),
        notices=tuple(notices),
        may_gain_by_half=is_wide and not (mixed_precision or on_gpu) and has_bfloat16(),
    )


def _runs_in(policy: str, network: NetworkParameters) -> bool:
    def forward() -> Any:
        weights = [tf.zeros(variable.shape, variable.dtype) for variable in network.variables]
        return network.bound.run(weights, network.bound.blank_inputs(), [0, 0], True).output

    try:
        with network.as_trained(replicas=1, policy=policy):
            tf.function(forward, autograph=False).get_concrete_function()
    except (TypeError, ValueError):
        return False
    return True


def _half_dtype(strategy: tf.distribute.Strategy) -> str:
    gpus = tf.config.get_visible_devices("GPU") if devices.uses_gpu(strategy) else []
    details = map(tf.config.experimental.get_device_details, gpus)
    is_old = any(d.get("compute_capability", (0, 0)) < _FIRST_GPU_WITH_BFLOAT16 for d in details)
    return "float16" if is_old else "bfloat16"
