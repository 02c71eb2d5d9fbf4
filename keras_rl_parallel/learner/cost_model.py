"""What an update is likely to cost, by the size of its networks.

Blocks, pools and sweeps are sized by this. It must not consult a clock, as sync mode depends on it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_rl_parallel.actors.programs import nodes_of
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.networks.bound import BoundModel

FORWARD_SECONDS = 25e-6  # An actor's forward pass.
_FLOPS_PER_MULTIPLICATION_AND_NETWORK = 4
_SECONDS_PER_CPU_UPDATE = 40e-6
_FLOPS_PER_CORE = 30e9
_SECONDS_PER_GPU_UPDATE = 200e-6  # Starting its many small kernels.
_GPU_FLOPS = 3e12
_SECONDS_PER_ALL_REDUCE = 500e-6  # With the host's part in driving several GPUs.
_BYTES_PER_SECOND_BETWEEN_GPUS = 8e9
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput")


class UpdateSize(NamedTuple):
    multiplications: float  # In one sample's pass through all networks, with the targets.
    batch_size: int
    weights: float = 0  # Of all those networks.
    has_convolution: bool = False

    @classmethod
    def of(cls, networks: Sequence[BoundModel], batch_size: int) -> UpdateSize:
        """A model is listed once for each set of weights that it runs with."""
        bounds = {id(network): network for network in networks}
        passes = {key: _forward_pass(bound) for key, bound in bounds.items()}
        return cls(
            sum(passes[id(network)][0] for network in networks),
            batch_size,
            sum(network.model.count_params() for network in networks),
            any(has_convolution for _, has_convolution in passes.values()),
        )

    def seconds_on_cores(self, cores: int = 2) -> float:
        """Each further core adds less than the one before."""
        return _SECONDS_PER_CPU_UPDATE + self._flops / (_FLOPS_PER_CORE * math.sqrt(2 * cores))

    def seconds_on_gpus(self, count: int = 1) -> float:
        seconds = _SECONDS_PER_GPU_UPDATE + self._flops / (_GPU_FLOPS * count)
        if count == 1:
            return seconds
        sent = 4 * self.weights  # About half of them are trained, and each goes out and back.
        return seconds + _SECONDS_PER_ALL_REDUCE + sent / _BYTES_PER_SECOND_BETWEEN_GPUS

    @property
    def _flops(self) -> float:
        return _FLOPS_PER_MULTIPLICATION_AND_NETWORK * self.multiplications * self.batch_size


def _forward_pass(bound: BoundModel) -> tuple[int, bool]:
    """Its multiplications for one sample, and whether it has a convolution."""

    def forward() -> Any:
        weights = [tf.zeros(variable.shape, variable.dtype) for variable in bound.model.weights]
        return bound.run(weights, bound.blank_inputs(), [0, 0], training=True).output

    graph = tf.function(forward, autograph=False).get_concrete_function().graph
    kinds = {node.op for node in nodes_of(graph.as_graph_def())}
    convolved = sum(
        math.prod(op.outputs[0].shape[1:-1]) * math.prod(op.inputs[1].shape)
        for op in graph.get_operations()
        if op.type in _CONVOLUTIONS and op.outputs[0].shape.is_fully_defined()
    )
    return convolved + bound.model.count_params(), not kinds.isdisjoint(_CONVOLUTIONS)
