"""Translates a Keras model into the program that actors run in NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.operations import ACTIVATIONS
from keras_rl_parallel.actors.policy import NumpyProgram, Operation
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.runtime import keras

_NO_EFFECT = (
    *("Identity", "ActivityRegularization", "GaussianNoise", "GaussianDropout"),
    *("Dropout", "AlphaDropout", "SpatialDropout1D", "SpatialDropout2D"),
)
_ARITHMETIC = {
    **{kind: kind.lower() for kind in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")},
    **{"Average": "average", "Divide": "divide", "TrueDivide": "divide"},
}


class NoNumpyForm(Exception):
    """The message says which part of the model has none."""


def translate(bound: BoundModel, variables: Sequence[keras.Variable]) -> NumpyProgram:
    """A program whose flat weights are `variables`, in that order."""
    translator = _Translator(variables, len(bound.shapes))
    inputs = keras.tree.flatten(bound.arrange(range(len(bound.shapes))))
    (output,) = translator.add_model(bound.model, inputs)
    return NumpyProgram(tuple(translator.operations), output, translator.weight_count)


class _Translator:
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
            layer, index, _ = tensor._keras_history
            node = layer._inbound_nodes[index]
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
            else:
                add = self._add_layer if is_layer else self._add_op
                outputs = [add(layer, inputs, node.input_tensors[0].shape)]
            known.update(zip(map(id, node.outputs), outputs, strict=True))
        return known[id(tensor)]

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
