"""Picks the lightest way for actors to run a model, of those that agree with Keras."""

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

from keras_rl_parallel.actors import runtimes
from keras_rl_parallel.actors.policy import Program, float_leaves
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import ObservationSpec, split_leaves
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.runtime import hushed, tf, without_advice
from keras_rl_parallel.learner.translate import NoNumpyForm, translate
from keras_rl_parallel.learner.weights import read_weights

Variables = Sequence[Any]


def program_for(bound: BoundModel, variables: Variables, spec: ObservationSpec) -> Program:
    """NumPy if it can be, else LiteRT, else TensorFlow."""
    try:
        return numpy_program(bound, variables, spec)
    except NoNumpyForm as error:
        reason = str(error)
    has_litert = importlib.util.find_spec(runtimes.LITERT_MODULE.partition(".")[0]) is not None
    if has_litert:
        with (
            hushed(),
            contextlib.suppress(Exception),
        ):  # The converter's errors have no common class.
            if _agrees(lite := litert_program(bound, variables), bound, variables, spec):
                return dataclasses.replace(lite, notice=f"{reason}, so actors run it in LiteRT")
    advice = "" if has_litert else "; `pip install ai-edge-litert` may make them much lighter"
    notice = f"{reason}, so each actor loads TensorFlow to run it{advice}"
    return dataclasses.replace(graph_program(bound, variables), notice=notice)


def numpy_program(bound: BoundModel, variables: Variables, spec: ObservationSpec) -> Program:
    """Raises `NoNumpyForm`."""
    # The model may be wired, or broadcast, in a way that the NumPy forms do not follow.
    with contextlib.suppress(ValueError, IndexError, AttributeError, TypeError):
        if _agrees(program := translate(bound, variables), bound, variables, spec):
            return program
    raise NoNumpyForm("its outputs in NumPy differ from those in Keras")


def _agrees(
    program: Program, bound: BoundModel, variables: Variables, spec: ObservationSpec
) -> bool:
    observations = trial_observations(spec)
    try:
        outputs = bound(float_leaves(observations), training=False)
    except tf.errors.InvalidArgumentError:  # It takes its floats for indices.
        for values, leaf in zip(split_leaves(observations), spec.leaves, strict=True):
            values[...] = values if leaf.counts else values > 0
        outputs = bound(float_leaves(observations), training=False)
    expected = np.asarray(outputs, np.float32)
    # Loose, because a GPU may multiply in TensorFloat-32, and a model in half precision.
    is_half = any(layer.compute_dtype != "float32" for layer in bound.layers)
    tolerance = (5e-2 if is_half else 1e-2) * np.abs(expected).max() + 1e-6
    actual = program.bind(read_weights(variables))(observations)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance, True)


def trial_observations(spec: ObservationSpec, count: int = 8) -> Array:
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


def litert_program(bound: BoundModel, variables: Variables) -> runtimes.LiteRtProgram:
    function = _traced(bound, variables, batch=1)
    with without_advice(), contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        content = tf.lite.TFLiteConverter.from_concrete_functions([function]).convert()
    return runtimes.LiteRtProgram(content, *_layout(variables), notice="")


def graph_program(bound: BoundModel, variables: Variables) -> runtimes.GraphProgram:
    function = _traced(bound, variables, batch=None)
    if function.captured_inputs:  # Tensors and variables that Keras does not track.
        freezer = importlib.import_module("tensorflow.python.framework.convert_to_constants")
        with hushed():
            function = freezer.convert_variables_to_constants_v2(function, lower_control_flow=False)
    graph = function.graph.as_graph_def()
    tokens = [n.attr["token"].s for n in runtimes.nodes_of(graph) if n.op in runtimes.PYTHON_OPS]
    return runtimes.GraphProgram(
        graph.SerializeToString(),
        tuple(tensor.name for tensor in function.inputs),
        function.outputs[0].name,
        tuple((token, _pickled_function(token)) for token in tokens),
        *_layout(variables),
        notice="",
    )


def _pickled_function(token: bytes) -> bytes:
    function = runtimes.python_function_registry()._funcs[token.decode()]
    # TensorFlow wraps it in a closure that holds TensorFlow's own state.
    if hasattr(function, "_func"):
        function = type(function)(function._func.__wrapped__, function._out_dtypes, False)
    pickler = cloudpickle.Pickler(pickled := io.BytesIO())
    try:
        pickler.dump(getattr(function, "__wrapped__", function))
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
