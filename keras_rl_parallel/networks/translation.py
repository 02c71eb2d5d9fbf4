"""Translates a Keras model into the lightest program for actors that agrees with it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import importlib.util
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from keras_rl_parallel.actors import programs
from keras_rl_parallel.actors.operations import ACTIVATIONS
from keras_rl_parallel.actors.programs import (
    PYTHON_OPS,
    GraphProgram,
    LiteRtProgram,
    NumpyProgram,
    Operation,
    Program,
    float_leaves,
    nodes_of,
)
from keras_rl_parallel.common import internals
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, suppressed_logging, suppressed_stderr, tf
from keras_rl_parallel.envs.observations import ObservationSpec, split_leaves
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.weights import read_weights

Variables = Sequence[Any]
_NO_EFFECT = (
    *("Identity", "ActivityRegularization", "GaussianNoise", "GaussianDropout"),
    *("Dropout", "AlphaDropout", "SpatialDropout1D", "SpatialDropout2D"),
)
_ARITHMETIC = {
    **{kind: kind.lower() for kind in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")},
    **{"Average": "average", "Divide": "divide", "TrueDivide": "divide"},
}


def program_for(bound: BoundModel, variables: Variables, spec: ObservationSpec) -> Program:
    """NumPy if it can be, else LiteRT, else TensorFlow."""
    try:
        return numpy_program(bound, variables, spec)
    except NoNumpyForm as error:
        reason = str(error)
    has_litert = importlib.util.find_spec(programs.LITERT_MODULE.partition(".")[0]) is not None
    if has_litert:
        with (
            suppressed_stderr(),
            contextlib.suppress(Exception),
        ):  # The converter's errors have no common class.
            if _agrees(lite := litert_program(bound, variables), bound, variables, spec):
                return dataclasses.replace(lite, notice=f"{reason}, so actors run it in LiteRT")
    advice = "" if has_litert else "; `pip install ai-edge-litert` may make them much lighter"
    notice = f"{reason}, so each actor loads TensorFlow to run it{advice}"
    return dataclasses.replace(graph_program(bound, variables), notice=notice)


def numpy_program(bound: BoundModel, variables: Variables, spec: ObservationSpec) -> Program:
    """The model in NumPy. Raises `NoNumpyForm`."""
    # The model may be wired, or broadcast, in a way that the NumPy forms do not follow.
    with contextlib.suppress(ValueError, IndexError, AttributeError, TypeError):
        if _agrees(program := translate(bound, variables), bound, variables, spec):
            return program
    raise NoNumpyForm("its outputs in NumPy differ from those in Keras")


def _agrees(
    program: Program, bound: BoundModel, variables: Variables, spec: ObservationSpec
) -> bool:
    observations, rng = probe_observations(spec), np.random.default_rng(0)
    shapes = bound.shapes[len(spec.leaves) :]
    states = [rng.random((len(observations), *shape), np.float32) for shape in shapes]
    try:
        outputs = bound([*float_leaves(observations), *states], training=False)
    except tf.errors.InvalidArgumentError:  # It takes its floats for indices.
        for values, leaf in zip(split_leaves(observations), spec.leaves, strict=True):
            values[...] = values if leaf.counts else values > 0
        outputs = bound([*float_leaves(observations), *states], training=False)
    expected = np.asarray(outputs, np.float32)
    # Loose, because a GPU may multiply in TensorFloat-32, and a model in half precision.
    is_half = any(layer.compute_dtype != "float32" for layer in bound.layers)
    tolerance = (5e-2 if is_half else 1e-2) * np.abs(expected).max() + 1e-6
    actual = program.bind(read_weights(variables))([*split_leaves(observations), *states])
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance, True)


def probe_observations(spec: ObservationSpec, count: int = 8) -> Array:
    rng = np.random.default_rng(0)
    observations = np.zeros((count, *spec.shape), spec.dtype)
    for values, leaf in zip(split_leaves(observations), spec.leaves, strict=True):
        if leaf.counts:
            chosen = rng.integers(leaf.counts, size=(count, len(leaf.counts))) + leaf.starts
            values[...] = chosen.reshape(values.shape)
        elif leaf.is_float:
            values[...] = rng.normal(size=values.shape)
        else:
            values[...] = rng.integers(256 if leaf.is_pixels else 2, size=values.shape)
    return observations


def litert_program(bound: BoundModel, variables: Variables) -> LiteRtProgram:
    function = _traced(bound, variables, batch=1)
    with suppressed_logging(), contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        content = tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    return LiteRtProgram(content, *_layout(variables), notice="")


def graph_program(bound: BoundModel, variables: Variables) -> GraphProgram:
    function = _traced(bound, variables, batch=None)
    if function.captured_inputs:  # Tensors and variables that Keras does not track.
        with suppressed_stderr():
            function = internals.with_constant_captures(function)
    graph = function.graph.as_graph_def()
    tokens = [n.attr["token"].s for n in nodes_of(graph) if n.op in PYTHON_OPS]
    return GraphProgram(
        graph.SerializeToString(),
        tuple(tensor.name for tensor in function.inputs),
        function.outputs[0].name,
        tuple((token, _pickled_function(token)) for token in tokens),
        *_layout(variables),
        notice="",
    )


def _pickled_function(token: bytes) -> bytes:
    function = internals.registered_function(token.decode())
    pickler = cloudpickle.Pickler(pickled := io.BytesIO())
    try:
        pickler.dump(function)
    except Exception as error:
        raise ValueError(
            f"The model calls a Python function that cannot be sent to actors ({error}). Make it "
            "a plain function that refers to no layer, lock or connection."
        ) from None
    return pickled.getvalue()


def _layout(variables: Variables) -> tuple[tuple[tuple[int, ...], ...], int]:
    shapes = tuple(tuple(variable.shape) for variable in variables)
    return shapes, sum(map(math.prod, shapes))


def _traced(bound: BoundModel, variables: Variables, batch: int | None) -> Any:
    def forward(seed: Any, *values: Any) -> Any:
        given = dict(zip(map(id, variables), values, strict=False))
        weights = [tf.cast(given[id(own)], own.dtype) for own in bound.model.weights]
        return bound.run(weights, values[len(variables) :], seed, training=False).output

    shapes = [*_layout(variables)[0], *((batch, *shape) for shape in bound.shapes)]
    specs = [tf.TensorSpec(shape, name=f"input_{n}") for n, shape in enumerate(shapes, 1)]
    seed = tf.TensorSpec([2], tf.int32, name="input_0")
    return tf.function(forward, autograph=False).get_concrete_function(seed, *specs)


class NoNumpyForm(Exception):
    """A model cannot be run in NumPy. The message says which part of it."""


def translate(bound: BoundModel, variables: Sequence[keras.Variable]) -> NumpyProgram:
    """A program whose flat weights are `variables`, in that order."""
    translator = _Translator(variables, len(bound.shapes))
    inputs = keras.tree.flatten(bound.arrange(range(len(bound.shapes))))
    (output,) = translator.add_model(bound.model, inputs)
    return NumpyProgram(tuple(translator.operations), output, translator.weight_count)


class _Translator:
    """Walks a model's graph, and gives each layer its NumPy operation."""

    def __init__(self, variables: Sequence[keras.Variable], inputs: int) -> None:
        self.operations: list[Operation] = []
        self.weight_count = 0
        self._inputs = inputs
        self._places = {}
        for variable in variables:
            self._places[id(variable)] = (self.weight_count, tuple(variable.shape))
            self.weight_count += math.prod(variable.shape)

    def add_model(self, model: keras.Model, values: list[int]) -> list[int]:
        if not type(model).call.__module__.startswith("keras."):
            raise NoNumpyForm(f"{type(model).__name__} is a subclassed model")
        # Keras gives a scalar the axis that such an input expects.
        known = {
            id(tensor): self._add("reshape", [value], shape=(1,))
            if tensor.shape[1:] == (1,)
            else value
            for tensor, value in zip(model.inputs, values, strict=True)
        }
        return [self._add_tensor(tensor, known) for tensor in model.outputs]

    def _add_tensor(self, tensor: Any, known: dict[int, int]) -> int:
        if id(tensor) not in known:
            layer, node = internals.producer_of(tensor)
            if node.arguments.kwargs.get("training"):
                raise NoNumpyForm(f"'{layer.name}' is always in training mode")
            is_layer = isinstance(layer, keras.Layer)
            inputs = [
                self._add_tensor(source, known)
                if isinstance(source, keras.KerasTensor)
                else self._add("constant", [], value=np.asarray(source, np.float32))
                for source in (node.input_tensors if is_layer else node.arguments.args)
                if not isinstance(source, list | tuple)
            ]
            if isinstance(layer, keras.Model):
                outputs = self.add_model(layer, inputs)
            elif type(layer) in (keras.layers.LSTMCell, keras.layers.GRUCell):
                outputs = self._add_cell(layer, inputs)
            else:
                add = self._add_layer if is_layer else self._add_op
                outputs = [add(layer, inputs, node.input_tensors[0].shape)]
            known.update(zip(map(id, node.outputs), outputs, strict=True))
        return known[id(tensor)]

    def _add_cell(self, cell: Any, inputs: list[int]) -> list[int]:
        """Its output, and then each of its states."""
        weights = _weights(cell, "kernel", "recurrent_kernel", "bias")
        if isinstance(cell, keras.layers.GRUCell):
            return [self._add("gru_step", inputs, weights)] * 2
        both = self._add("lstm_step", inputs, weights)
        output = self._add("crop", [both], start=0, end=cell.units)
        return [output, output, self._add("crop", [both], start=cell.units, end=0)]

    def _add_op(self, op: Any, inputs: list[int], shape: tuple[int, ...]) -> int:
        """Such as `value + advantage - keras.ops.mean(advantage, axis=1, keepdims=True)`."""
        kind = type(op).__name__
        if kind in _ARITHMETIC and len(inputs) == 2:
            return self._add(_ARITHMETIC[kind], inputs)
        if kind in ("Mean", "Max", "Sum") and op.axis is not None:
            axes = tuple(np.ravel(op.axis).tolist())
            return self._add(kind.lower(), inputs, axis=axes, keepdims=op.keepdims)
        raise NoNumpyForm(f"the op {kind} has no NumPy form")

    def _add_layer(self, layer: Any, inputs: list[int], shape: tuple[int, ...]) -> int:
        kind = type(layer).__name__
        if getattr(keras.layers, kind, None) is not type(layer):
            raise NoNumpyForm(f"{kind} is a custom layer")
        if getattr(layer, "data_format", None) == "channels_first":
            raise NoNumpyForm(f"'{layer.name}' has its channels first")
        is_on_last_axis = np.ravel(getattr(layer, "axis", ())).tolist() in (
            [-1],
            [len(shape) - 1],
        )
        match kind:
            case _ if kind in _NO_EFFECT:
                return inputs[0]
            case _ if kind in _ARITHMETIC:
                return self._add(_ARITHMETIC[kind], inputs)
            case "Dense":
                value = self._add("dense", inputs, _weights(layer, "kernel", "bias"))
                return self._add_activation(layer.activation, value)
            case "Conv1D" | "Conv2D" if (
                layer.groups == max(layer.dilation_rate) == 1 and layer.padding != "causal"
            ):
                options = {"strides": tuple(layer.strides), "padding": layer.padding}
                value = self._add("convolve", inputs, _weights(layer, "kernel", "bias"), **options)
                return self._add_activation(layer.activation, value)
            case "MaxPooling1D" | "MaxPooling2D" | "AveragePooling1D" | "AveragePooling2D":
                options = {"sizes": tuple(layer.pool_size), "strides": tuple(layer.strides)}
                is_max = kind.startswith("Max")
                return self._add("pool", inputs, is_max=is_max, padding=layer.padding, **options)
            case _ if kind.startswith(("GlobalMaxPooling", "GlobalAveragePooling")):
                function, axes = "max" if "Max" in kind else "mean", tuple(range(1, len(shape) - 1))
                return self._add(function, inputs, axis=axes, keepdims=layer.keepdims)
            case "Activation":
                return self._add_activation(layer.activation, inputs[0])
            case "ReLU" if layer.max_value is not None and not (
                layer.threshold or layer.negative_slope
            ):
                return self._add("clip", inputs, top=float(layer.max_value))
            case "ReLU" | "LeakyReLU" if not (
                getattr(layer, "threshold", 0) or getattr(layer, "max_value", None) is not None
            ):
                return self._add("leaky_relu", inputs, negative_slope=float(layer.negative_slope))
            case "PReLU":
                return self._add("leaky_relu", inputs, {"negative_slope": layer.alpha})
            case "ELU":
                return self._add("elu", inputs, alpha=float(layer.alpha))
            case "Softmax" if is_on_last_axis:
                return self._add("softmax", inputs)
            case "LayerNormalization" if is_on_last_axis and not getattr(layer, "rms_scaling", 0):
                weights = _weights(layer, "gamma", "beta")
                return self._add("layer_norm", inputs, weights, axes=(-1,), epsilon=layer.epsilon)
            case "BatchNormalization" if is_on_last_axis:
                weights = _weights(layer, "moving_mean", "moving_variance", "gamma", "beta")
                return self._add("batch_norm", inputs, weights, epsilon=layer.epsilon)
            case "Normalization" if not layer.invert:
                scale = 1 / np.maximum(np.sqrt(layer.variance), np.float32(keras.config.epsilon()))
                centred = self._add("rescale", inputs, scale=1, offset=-np.asarray(layer.mean))
                return self._add("rescale", [centred], scale=scale, offset=0)
            case "Rescaling":
                scale, offset = np.float32(layer.scale), np.float32(layer.offset)
                return self._add("rescale", inputs, scale=scale, offset=offset)
            case "Flatten":
                return self._add("reshape", inputs, shape=(-1,))
            case "Reshape":
                return self._add("reshape", inputs, shape=tuple(layer.target_shape))
            case "Permute":
                return self._add("permute", inputs, axes=(0, *layer.dims))
            case "Cropping1D":
                return self._add("crop", inputs, start=layer.cropping[0], end=layer.cropping[1])
            case "Embedding" if not layer.mask_zero:
                return self._add("embed", inputs, _weights(layer, "embeddings"))
            case "CategoryEncoding" if layer.output_mode in ("one_hot", "multi_hot"):
                is_per_element = layer.output_mode == "one_hot" and shape[1:] != (1,)
                function = "one_hot" if is_per_element else "multi_hot"
                return self._add(function, inputs, size=layer.num_tokens)
            case "Concatenate":
                return self._add("concatenate", inputs, axis=layer.axis)
        raise NoNumpyForm(f"the {kind} layer '{layer.name}' has no NumPy form")

    def _add_activation(self, activation: Any, value: int) -> int:
        if isinstance(activation, keras.Layer):
            return self._add_layer(activation, [value], ())
        if activation is keras.activations.linear:
            return value
        for name in ACTIVATIONS:
            if activation is getattr(keras.activations, name):
                return self._add(name, [value])
        name = getattr(activation, "__name__", activation)
        raise NoNumpyForm(f"the activation {name!r:.80} has no NumPy form")

    def _add(
        self,
        function: str,
        inputs: list[int],
        weights: dict[str, Any] | None = None,
        **options: Any,
    ) -> int:
        if any(id(variable) not in self._places for variable in (weights or {}).values()):
            raise NoNumpyForm("a layer computes its weights, as with LoRA")
        places = {name: self._places[id(variable)] for name, variable in (weights or {}).items()}
        self.operations.append(Operation(function, tuple(inputs), options, places))
        return self._inputs + len(self.operations) - 1


def _weights(layer: keras.Layer, *names: str) -> dict[str, Any]:
    found = {name: getattr(layer, name, None) for name in names}
    return {name: variable for name, variable in found.items() if variable is not None}
