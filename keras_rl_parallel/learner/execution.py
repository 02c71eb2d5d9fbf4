"""Chooses whether updates run under XLA and in which precision, and models their cost."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_rl_parallel.actors.programs import nodes_of
from keras_rl_parallel.common.backend import keras, suppressed_stderr, tf
from keras_rl_parallel.common.machine import has_bfloat16
from keras_rl_parallel.learner import devices
from keras_rl_parallel.learner.function_cache import shared_function
from keras_rl_parallel.learner.parameters import NetworkParameters
from keras_rl_parallel.networks.bound import BoundModel

# The cost model, by which blocks, pools and sweeps are sized. It must not consult a clock, as sync
# mode depends on it.
FORWARD_SECONDS = 25e-6  # An actor's forward pass.
_SECONDS_PER_UPDATE = 40e-6
_FLOPS_PER_MULTIPLICATION_AND_NETWORK = 4
_CPU_FLOPS = 60e9
_GPU_FLOPS = 3e12
_FIRST_GPU_WITH_BFLOAT16 = (8, 0)
_MULTIPLICATIONS_TO_GAIN_BY_HALF = 50_000  # In a network. Below, casts cost what products save.
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput")
# Asking XLA takes a good part of a second, which the usual models are spared.
_SURE_TO_COMPILE = {
    *("Placeholder", "Const", "Identity", "NoOp", "ReadVariableOp", "Cast", "Shape", "Pack"),
    *("MatMul", "BiasAdd", "AddV2", "Sub", "Mul", "RealDiv", "Rsqrt", "Mean", "Max", "OneHot"),
    *("Relu", "Tanh", "Reshape", "ConcatV2", "StridedSlice", "Transpose", "Conv2D", "MaxPool"),
}


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a learner runs its updates. `notices` tell the user of anything that slows them."""

    uses_xla: bool
    compiles_only_optimizer: bool
    dtype_policy: str | None
    scales_loss: bool
    update_seconds: float
    notices: tuple[str, ...]
    may_gain_by_half: bool


def update_seconds(multiplications: float, batch_size: int, *, on_gpu: bool = False) -> float:
    """Roughly what an update takes, if one sample's pass through all its networks has so many."""
    flops = _FLOPS_PER_MULTIPLICATION_AND_NETWORK * multiplications * batch_size
    return _SECONDS_PER_UPDATE + flops / (_GPU_FLOPS if on_gpu else _CPU_FLOPS)


def choose_execution(
    networks: Sequence[NetworkParameters],
    strategy: tf.distribute.Strategy,
    batch_size: int,
    mixed_precision: bool | str,
) -> Execution:
    bounds = {id(network.bound): network.bound for network in networks}
    with tf.device(strategy.extended.worker_devices[0]):
        profiles = {key: _profile_graph(bound) for key, bound in bounds.items()}
    layers = [layer for bound in bounds.values() for layer in bound.layers]
    on_gpu, notices = devices.uses_gpu(strategy), []

    can_use_xla = uses_xla = all(each.xla_can_compile for each in profiles.values())
    if not uses_xla:
        notices.append("XLA lacks an op of this model, so updates run in a slower graph loop")
    if not on_gpu and any(each.has_convolution for each in profiles.values()):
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
    multiplications = sum(profiles[id(network.bound)].multiplications for network in networks)
    is_wide = multiplications / len(networks) >= _MULTIPLICATIONS_TO_GAIN_BY_HALF
    return Execution(
        uses_xla=uses_xla,
        compiles_only_optimizer=can_use_xla and not uses_xla and strategy.num_replicas_in_sync == 1,
        dtype_policy=f"mixed_{half}" if half else None,
        scales_loss="float16" in (half, *(layer.compute_dtype for layer in layers)),
        update_seconds=update_seconds(multiplications, batch_size, on_gpu=on_gpu),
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


def _half_dtype(on_gpu: bool) -> str:
    gpus = tf.config.get_visible_devices("GPU") if on_gpu else []
    details = map(tf.config.experimental.get_device_details, gpus)
    is_old = any(d.get("compute_capability", (0, 0)) < _FIRST_GPU_WITH_BFLOAT16 for d in details)
    return "float16" if is_old else "bfloat16"


class _GraphProfile(NamedTuple):
    multiplications: int  # For one sample's forward pass.
    has_convolution: bool
    xla_can_compile: bool


def _profile_graph(bound: BoundModel) -> _GraphProfile:
    inputs = bound.blank_inputs()
    weights = [tf.convert_to_tensor(variable.value) for variable in bound.model.weights]

    def forward(weights: list[Any], inputs: list[Any]) -> Any:
        return bound.run(weights, inputs, [0, 0], training=True).output

    def backward(weights: list[Any], inputs: list[Any]) -> Any:
        with tf.GradientTape() as tape:
            tape.watch([weight for weight in weights if weight.dtype.is_floating])
            output = forward(weights, inputs)
        gradients = tape.gradient(output, weights)
        return sum(tf.reduce_sum(x) for x in [output, *gradients] if x is not None)

    def in_a_loop(weights: list[Any], inputs: list[Any], count: Any) -> Any:
        """As in training: outside a loop, XLA gets by with treating inputs as constants."""

        def body(index: Any, total: Any) -> tuple[Any, Any]:
            return index + 1, backward(weights, [x + index * total for x in inputs])

        return tf.while_loop(lambda index, _: index < count, body, (0.0, 0.0))

    graph = tf.function(forward, autograph=False).get_concrete_function(weights, inputs).graph
    kinds = {node.op for node in nodes_of(graph.as_graph_def())}
    convolved = sum(
        math.prod(op.outputs[0].shape[1:-1]) * math.prod(op.inputs[1].shape)
        for op in graph.get_operations()
        if op.type in _CONVOLUTIONS and op.outputs[0].shape.is_fully_defined()
    )
    can_compile = True
    if not kinds <= _SURE_TO_COMPILE:
        with suppressed_stderr():
            try:
                compiled = tf.function(in_a_loop, jit_compile=True, autograph=False)
                arguments = weights, inputs, tf.constant(1.0)
                shared_function(compiled.get_concrete_function(*arguments))(*arguments)
            except tf.errors.OpError:
                can_compile = False
    multiplications = convolved + bound.model.count_params()
    return _GraphProfile(multiplications, not kinds.isdisjoint(_CONVOLUTIONS), can_compile)
