"""The policy as a file for another runtime: LiteRT, ONNX or a SavedModel."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.actors.programs import PYTHON_OPS, nodes_of
from keras_rl_parallel.algorithms.base import Algorithm
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import suppressed_logging, suppressed_stderr, tf
from keras_rl_parallel.common.errors import RunError, require
from keras_rl_parallel.io.files import replacing, replacing_folder
from keras_rl_parallel.networks.defaults import input_names
from keras_rl_parallel.networks.live_model import LiveModel
from keras_rl_parallel.networks.recurrent import STATE_INPUT
from keras_rl_parallel.networks.validation import bind

_ONNX_OPSET = 15  # Old enough for the runtimes that boards come with.
_STATE_OUTPUT = "next_state"
_MOST_ROUNDING = 0.02  # In deviations.
_SAVED_MODEL_PARTS = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


def export_policy(live: LiveModel, algorithm: Algorithm[Any], path: Path) -> None:
    converter = {".tflite": _as_litert, ".onnx": _as_onnx}.get(path.suffix.lower())
    if converter is None:
        _check_folder(path)
    with tf.device("CPU:0"), _quiet():
        policy = _frozen(live, algorithm)
        is_wide = any(spec.dtype == tf.float64 for spec in policy.input_signature)
        if is_wide and converter is _as_litert:
            raise RunError(
                "An element of the observation is too large for float32 to show its changes, and "
                "LiteRT cannot compute in float64. Export to .onnx or to a folder, or train on an "
                "env that subtracts the element's offset or gives it as an integer."
            )
        if converter is None:
            with replacing_folder(path) as temporary:
                _save(policy, temporary)
            return
        try:
            content = converter(policy)
        except ImportError:
            raise
        except Exception as error:  # The converters' errors have no common class.
            raise RunError(
                f"This model cannot be written as {path.suffix}: {str(error).strip()[:600]}\n"
                "Use other layers, or export to a folder, as a SavedModel has all TensorFlow's ops."
            ) from None
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def _check_folder(path: Path) -> None:
    if path.suffix[1:].isalpha() or path.suffix == ".h5" or path.is_file():
        raise ValueError(
            "Expected a path ending in .tflite or .onnx, or a folder for a SavedModel. "
            f"Received: {path}. For .keras and .h5, use `save`."
        )
    if path.is_dir() and not {each.name for each in path.iterdir()} <= _SAVED_MODEL_PARTS:
        raise RunError(f"{path} holds other files than a SavedModel. Name a new folder.")


def _frozen(live: LiveModel, algorithm: Algorithm[Any]) -> Any:
    """A function of one named input for each leaf, with the weights as constants."""
    model, origins = live.model_after_origins(), _origins(live)
    bound = bind(model, spec := algorithm.spaces.observation, algorithm.state_size)
    names = [name.replace("-", "_").replace(".", "_") for name in input_names(spec)]
    names += [STATE_INPUT] * bool(algorithm.state_size)
    outputs = algorithm.output_name, _STATE_OUTPUT
    weights = [variable.numpy() for variable in model.weights]

    def policy(*leaves: Any) -> dict[str, Any]:
        given = [
            tf.cast(x - origins[i], tf.float32) if i in origins else x for i, x in enumerate(leaves)
        ]
        result = bound.run([*map(tf.constant, weights)], given, [0, 0], training=False).output
        named = zip(outputs, tf.nest.flatten(result), strict=False)
        return {name: tf.identity(value, name=name) for name, value in named}

    specs = [
        tf.TensorSpec((None, *shape), origins[i].dtype if i in origins else tf.float32, name)
        for i, (shape, name) in enumerate(zip(bound.shapes, names, strict=True))
    ]
    function = tf.function(policy, input_signature=specs, autograph=False)
    graph = function.get_concrete_function().graph.as_graph_def()
    if any(node.op in PYTHON_OPS for node in nodes_of(graph)):
        raise RunError(
            "The model calls a Python function, which no exported file can hold. Write that layer "
            "with `keras.ops`."
        )
    return function


def _origins(live: LiveModel) -> dict[int, Array]:
    """What to subtract from each wide leaf, in the dtype that the file takes it in.

    That is float32, which every runtime has, unless rounding to it would hide an element's changes.
    """
    origins = {}
    for leaf, weights in (
        live.standardization.split(live.statistics()) if live.standardization else ()
    ):
        if leaf.has_origin:
            low, high, _, deviation = leaf.summary_of(weights)
            rounding = np.spacing(np.maximum(-low, high).astype(np.float32)) * (deviation > 0)
            is_needed = (rounding > _MOST_ROUNDING * deviation).any()
            dtype = "float32" if not is_needed else "float64" if leaf.spec.is_float else "int64"
            origins[leaf.index] = weights[: leaf.features].reshape(leaf.spec.shape).astype(dtype)
    return origins


def _save(policy: Any, folder: Path | str) -> None:
    def serve(*leaves: Any) -> Any:
        outputs = dict(policy(*leaves))
        state = outputs.pop(_STATE_OUTPUT, None)
        (output,) = outputs.values()
        return output if state is None else (output, state)

    module = tf.Module()
    module.serve = tf.function(serve, input_signature=policy.input_signature, autograph=False)
    module.untracked = list(policy.get_concrete_function().variables)  # That Keras does not know.
    tf.saved_model.save(module, str(folder), signatures=policy.get_concrete_function())


def _as_litert(policy: Any) -> bytes:
    # By way of a SavedModel, which gives the file a signature with the inputs' names.
    with tempfile.TemporaryDirectory() as folder:
        _save(policy, folder)
        return tf.lite.TFLiteConverter.from_saved_model(folder).convert()


def _as_onnx(policy: Any) -> bytes:
    tf2onnx = require("tf2onnx", "Export to ONNX", "tf2onnx")
    model, _ = tf2onnx.convert.from_function(policy, policy.input_signature, opset=_ONNX_OPSET)
    # An op that it cannot translate is only logged, and left in the file.
    importlib.import_module("onnx.checker").check_model(model)
    return model.SerializeToString()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    with (
        suppressed_stderr(),
        suppressed_logging(),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
