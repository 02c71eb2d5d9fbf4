"""What a model's graph says about how to run its updates. Nothing here consults a clock."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from keras_rl_parallel.actors.runtimes import nodes_of
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.function_cache import shared_function
from keras_rl_parallel.learner.runtime import hushed, tf

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput")
# Asking XLA takes a good part of a second, which the usual models are spared.
_SURE_TO_COMPILE = {
    *("Placeholder", "Const", "Identity", "NoOp", "ReadVariableOp", "Cast", "Shape", "Pack"),
    *("MatMul", "BiasAdd", "AddV2", "Sub", "Mul", "RealDiv", "Rsqrt", "Mean", "Max", "OneHot"),
    *("Relu", "Tanh", "Reshape", "ConcatV2", "StridedSlice", "Transpose", "Conv2D", "MaxPool"),
}


class Survey(NamedTuple):
    multiplications: int  # For one sample's forward pass.
    has_convolution: bool
    xla_can_compile: bool


def survey(bound: BoundModel) -> Survey:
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
        with hushed():
            try:
                compiled = tf.function(in_a_loop, jit_compile=True, autograph=False)
                arguments = weights, inputs, tf.constant(1.0)
                shared_function(compiled.get_concrete_function(*arguments))(*arguments)
            except tf.errors.OpError:
                can_compile = False
    multiplications = convolved + bound.model.count_params()
    return Survey(multiplications, not kinds.isdisjoint(_CONVOLUTIONS), can_compile)
