"""Translates a Keras model into the program that actors run in NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policy import ACTIVATIONS, Operation, Policy, Program
from keras_rl_parallel.envs.spaces import ObservationSpec
from keras_rl_parallel.learner.runtime import keras
from keras_rl_parallel.learner.weights import read_weights

_SUPPORTED = (
    "Dense, Activation, ReLU, LeakyReLU, LayerNormalization, Dropout, Flatten, Reshape, "
    "Rescaling, CategoryEncoding, Concatenate and Add"
)


def translate(model: keras.Model, spec: ObservationSpec) -> Program:
    """Translate `model`, and check the result against Keras. Raises ValueError if it cannot."""
    translator = _Translator(model)
    output = translator.add_model(model, 0)
    program = Program(tuple(translator.operations), output, translator.weight_count)
    rng = np.random.default_rng(0)
    observations = (
        rng.normal(size=(8, *spec.shape))
        if spec.categories is None
        else spec.start + rng.integers(spec.categories, size=8)
    ).astype(np.float32)
    expected = np.asarray(model(observations, training=False))
    actual = Policy(program, read_weights(model.weights)).compile()(observations)
    # Loose, because a GPU may multiply in TensorFloat-32.
    tolerance = 1e-2 * np.abs(expected).max() + 1e-6
    if actual.shape != expected.shape or not np.allclose(actual, expected, atol=tolerance):
        raise _unsupported("its outputs in NumPy differ from those in Keras, or are not finite")
    return program


def _unsupported(reason: str) -> ValueError:
    return ValueError(
        f"Actors cannot run this model: {reason}. Use a Sequential or functional float32 model "
        f"with one input, built from {_SUPPORTED}, with the activations {', '.join(ACTIVATIONS)}."
    )


class _Translator:
    def __init__(self, model: keras.Model) -> None:
        self.operations: list[Operation] = []
        self.weight_count = 0
        self._places = {}
        for variable in model.weights:
            self._places[id(variable)] = (self.weight_count, tuple(variable.shape))
            self.weight_count += math.prod(variable.shape)

    def add_model(self, model: keras.Model, value: int) -> int:
        if isinstance(model, keras.Sequential):
            for layer in model.layers:
                value = self._add_layer(layer, [value])
            return value
        if not isinstance(model, keras.Function):
            raise _unsupported(f"{type(model).__name__} is a subclassed model")
        if len(model.inputs) != 1 or len(model.outputs) != 1:
            raise _unsupported(f"'{model.name}' has several inputs or outputs")
        return self._add_tensor(model.outputs[0], {id(model.inputs[0]): value})

    def _add_tensor(self, tensor: Any, known: dict[int, int]) -> int:
        if id(tensor) not in known:
            layer, node, _ = tensor._keras_history
            sources = layer._inbound_nodes[node].input_tensors
            inputs = [self._add_tensor(source, known) for source in sources]
            known[id(tensor)] = self._add_layer(layer, inputs)
        return known[id(tensor)]

    def _add_layer(self, layer: Any, inputs: list[int]) -> int:
        if isinstance(layer, keras.Model):
            return self.add_model(layer, inputs[0])
        kind = type(layer).__name__
        if getattr(keras.layers, kind, None) is not type(layer):
            raise _unsupported(f"'{layer.name}' is a {kind}, which is not a stock layer")
        if layer.compute_dtype != "float32":
            raise _unsupported(f"layer '{layer.name}' computes in {layer.compute_dtype}")
        config = layer.get_config()
        match kind:
            case "Dropout" | "Identity":
                return inputs[0]
            case "Dense":
                bias = {"bias": layer.bias} if layer.use_bias else {}
                value = self._add("dense", inputs, {"kernel": layer.kernel, **bias})
                return self._add_activation(config["activation"], value)
            case "Activation":
                return self._add_activation(config["activation"], inputs[0])
            case "ReLU" if layer.max_value is None and not layer.threshold:
                return self._add("leaky_relu", inputs, negative_slope=float(layer.negative_slope))
            case "LeakyReLU":
                return self._add("leaky_relu", inputs, negative_slope=float(layer.negative_slope))
            case "LayerNormalization" if len(np.ravel(layer.axis)) == 1:
                weights = {name: getattr(layer, name) for name in ("gamma", "beta")}
                weights = {name: v for name, v in weights.items() if v is not None}
                axes = tuple(np.ravel(layer.axis).tolist())
                return self._add("layer_norm", inputs, weights, axes=axes, epsilon=layer.epsilon)
            case "Flatten":
                return self._add("reshape", inputs, shape=(-1,))
            case "Reshape":
                return self._add("reshape", inputs, shape=tuple(layer.target_shape))
            case "Rescaling":
                scale, offset = np.float32(layer.scale), np.float32(layer.offset)
                return self._add("rescale", inputs, scale=scale, offset=offset)
            case "CategoryEncoding" if layer.output_mode == "one_hot":
                return self._add("one_hot", inputs, size=layer.num_tokens)
            case "Concatenate":
                return self._add("concatenate", inputs, axis=layer.axis)
            case "Add":
                return self._add("add", inputs)
        raise _unsupported(f"layer '{layer.name}' ({kind}) has no NumPy form")

    def _add_activation(self, name: Any, value: int) -> int:
        if name == "linear":
            return value
        if not isinstance(name, str) or name not in ACTIVATIONS:
            raise _unsupported(f"the activation {name!r:.80} has no NumPy form")
        return self._add(name, [value])

    def _add(
        self,
        function: str,
        inputs: list[int],
        weights: dict[str, Any] | None = None,
        **options: Any,
    ) -> int:
        if any(id(variable) not in self._places for variable in (weights or {}).values()):
            raise _unsupported("a layer computes its weights, as with LoRA")
        places = {name: self._places[id(variable)] for name, variable in (weights or {}).items()}
        self.operations.append(Operation(function, tuple(inputs), options, places))
        return len(self.operations)
