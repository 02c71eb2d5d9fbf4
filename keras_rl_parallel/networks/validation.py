"""Builds a user's model, finds which of its inputs takes what, and checks what it puts out."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.errors import users_traceback
from keras_rl_parallel.common.internals import graph_of
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.defaults import input_names, seeded

Shape = tuple[int, ...]
_DRAWS = 3
_JUST_OVER_ONE = 1.001
_LINEAR_OUTPUT = "End it with a linear layer: a `Dense` with no `activation`."
_ROWS, _MOST_VALUES = 64, 1 << 17


class SpaceMismatch(ValueError):
    """An algorithm or a model is not made for the env's spaces."""


class KnownNetwork(NamedTuple):
    """A network from one of our files or from a drop-in class. Its outputs are not checked."""

    model: Any
    is_default: bool = False


def is_users_own(given: Any) -> bool:
    return given is not None and not (isinstance(given, KnownNetwork) and given.is_default)


def is_new(given: Any) -> bool:
    return given is not None and not isinstance(given, KnownNetwork)


def validate_model(
    given: Any,
    role: str,
    spec: ObservationSpec,
    outputs: Mapping[Any, str] | None,
    seed: int,
    action_size: int | None = None,
) -> BoundModel:
    """Bind and check `given`, which is a model or builds one.

    `outputs` says what each allowed output shape means. With None, any vector is allowed.
    """
    given = given.model if isinstance(given, KnownNetwork) else given
    with seeded(seed):
        model = given() if callable(given) and not isinstance(given, keras.Layer) else given
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"Expected `{role}` to be a Keras model, or a function that takes no arguments and "
                f"returns one. Received: {model!r:.200}"
            )
        bound = bind(model, spec, action_size, role)
        try:
            output = bound(bound.blank_inputs())
        except Exception as error:
            expected = natural_nesting(spec, action_size)(
                [(None, *shape) for shape in bound.shapes]
            )
            raise SpaceMismatch(
                f"The {role} cannot be called on one argument of shape {expected}:\n\n"
                f"{users_traceback(error)}"
            ) from None
    shapes = [(None, *tensor.shape[1:]) for tensor in tf.nest.flatten(output)]
    fits = len(shapes[0]) == 2 if outputs is None else shapes[0][1:] in outputs
    if tf.nest.is_nested(output) or not fits:
        allowed = [f"{(None, *shape)}, {what}" for shape, what in (outputs or {}).items()]
        expected = "; or ".join(allowed) or "(None, actions), a value for each action"
        raise SpaceMismatch(
            f"Expected the {role}'s output shape to be {expected}. "
            f"Received: {shapes if tf.nest.is_nested(output) else shapes[0]}"
        )
    if not model.trainable_weights:
        raise ValueError(f"The {role} has no trainable weights. Set `trainable = True` on it.")
    return bound


def bind(
    model: keras.Model, spec: ObservationSpec, action_size: int | None = None, role: str = "model"
) -> BoundModel:
    shapes = (*(leaf.shape for leaf in spec.leaves), *([(action_size,)] if action_size else []))
    natural = natural_nesting(spec, action_size)
    blanks = (*(leaf.blank() for leaf in spec.leaves), 0)[: len(shapes)]
    if isinstance(model, keras.Sequential) and not model.built and len(shapes) == 1:
        try:
            model.build((None, *shapes[0]))
        except ValueError:
            return BoundModel(model, shapes, natural, blanks)  # Calling it will say what is wrong.
    graph = graph_of(model)
    if graph is None:
        return BoundModel(model, shapes, natural, blanks)

    order = _input_order(graph, spec, natural(range(len(shapes))), len(shapes))
    if len(graph.inputs) != len(shapes) or not all(
        _takes(tensor.shape[1:], shapes[i]) for tensor, i in zip(graph.inputs, order, strict=True)
    ):
        meaning = "[observation, action]" if action_size else "the env's observations"
        raise SpaceMismatch(
            f"Expected the {role}'s input shape to be {natural([(None, *s) for s in shapes])}, "
            f"for {meaning}. Received: {graph.input_shape}"
        )
    structure = graph.input
    return BoundModel(
        model,
        shapes,
        lambda given: keras.tree.pack_sequence_as(structure, [given[i] for i in order]),
        blanks,
    )


def natural_nesting(
    spec: ObservationSpec, action_size: int | None
) -> Callable[[Sequence[Any]], Any]:
    if action_size:
        return lambda values: [spec.nest(iter(values)), values[-1]]
    return lambda values: spec.nest(iter(values))


def _input_order(graph: keras.Model, spec: ObservationSpec, natural: Any, count: int) -> list[int]:
    """For each input, its leaf: by place in the same nesting, by key, by name, or else in turn."""
    places = [tuple(path) for path, _ in keras.tree.flatten_with_path(graph.input)]
    natural_places = {leaf: tuple(path) for path, leaf in keras.tree.flatten_with_path(natural)}
    names = [tensor.name for tensor in graph.inputs]
    attempts: list[tuple[list[Any], list[Any]]] = [
        ([natural_places[leaf] for leaf in range(count)], places),
        (["_".join(path) for path in spec.paths], [place and place[-1] for place in places]),
        (input_names(spec), names),
    ]
    is_flat = all(isinstance(key, int) for place in places for key in place)
    if is_flat and len(names) == count and (by_words := _order_by_words(spec, names)):
        return by_words
    for wanted, labels in attempts:
        # A critic's one input that is no leaf is its action.
        order = [wanted.index(label) if label in wanted else len(spec.paths) for label in labels]
        if sorted(order) == list(range(count)):
            return order
    return list(range(len(places)))


def _order_by_words(spec: ObservationSpec, names: list[str]) -> list[int] | None:
    """A name such as "goal_input" claims the leaf that it mentions. The others go in turn."""
    wanted = [*input_names(spec), "action"][: len(names)]
    claims = []
    for name in names:
        mentioned = [word for word in wanted if f"_{word}_".lower() in f"_{name}_".lower()]
        is_claim = mentioned and not name.startswith("input_layer")
        claims.append(wanted.index(max(mentioned, key=len)) if is_claim else None)
    claimed = [leaf for leaf in claims if leaf is not None]
    if not claimed or len(set(claimed)) < len(claimed):
        return None
    free = (leaf for leaf in range(len(names)) if leaf not in claimed)
    return [next(free) if leaf is None else leaf for leaf in claims]


def _takes(declared: tuple[int | None, ...], shape: Shape) -> bool:
    if declared == (1,) and not shape:
        return True
    sizes = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(own in (None, size) for own, size in sizes)


def check_actor(actor: BoundModel, spec: ObservationSpec) -> None:
    """Refuse an actor that scales its own output, or has no bound at all."""
    low, high = _output_range(actor, spec)
    if (largest := max(-low, high)) > _JUST_OVER_ONE:
        raise ValueError(
            f"Expected the actor's output to stay in [-1, 1], but it can reach {largest:.4g}. "
            'End it with `activation="tanh"`; the agent scales that to the env\'s bounds.'
        )
    if 0 <= low < 1e-3 and high > 0.999:
        warnings.warn(
            "The actor's output seems to stay in [0, 1], which is the upper half of the env's "
            'range. End it with `activation="tanh"`.',
            stacklevel=1,
        )


def refuse_bounded_values(network: BoundModel, spec: ObservationSpec, role: str) -> None:
    low, high = _output_range(network, spec)
    if max(-low, high) <= _JUST_OVER_ONE:
        raise ValueError(
            f"Expected the {role} to give Q-values, which may be any number, but its output stays "
            f"in [{-(low < 0)}, 1], as after a softmax, sigmoid or tanh. {_LINEAR_OUTPUT}"
        )


def gives_probabilities(actor: BoundModel, spec: ObservationSpec) -> bool:
    """Whether it ends in a softmax rather than in logits. Any other bound is refused."""
    low, high = _output_range(actor, spec)
    if max(-low, high) > _JUST_OVER_ONE:
        return False
    outputs = actor.run(random_weights(actor, 0, 0.3), probe_inputs(actor, spec), [0, 0], False)
    if not np.allclose(np.sum(outputs.output, axis=1), 1, atol=0.02):
        raise ValueError(
            "Expected the actor to give logits, or probabilities from one softmax, but its output "
            f"stays in [{-(low < 0)}, 1] and does not sum to 1. {_LINEAR_OUTPUT}"
        )
    return True


def refuse_values_of_one_sign(network: BoundModel, spec: ObservationSpec, role: str) -> None:
    low, high = _output_range(network, spec)
    if low >= 0 or high <= 0:
        raise ValueError(
            f"Expected the {role} to give Q-values, which may be any number, but its output is "
            f"never {'negative, as after a ReLU' if low >= 0 else 'positive'}. {_LINEAR_OUTPUT} "
            "If every return has that sign, you may instead set `reward_scale` to a number."
        )


def _output_range(network: BoundModel, spec: ObservationSpec) -> tuple[float, float]:
    """The least and the most that it puts out with large weights. Fresh ones keep any small."""
    inputs, outputs = probe_inputs(network, spec), []
    model = network.model
    last = {id(weight) for weight in model.trainable_weights[-2:]}
    for seed in range(_DRAWS):
        weights = random_weights(network, seed, 10)
        pairs = zip(weights, model.weights, strict=True)
        for signed in (weights, [-x if id(own) in last else x for x, own in pairs]):
            outputs.append(np.nan_to_num(network.run(signed, inputs, [0, 0], False).output))
        if np.min(outputs) < -_JUST_OVER_ONE and np.max(outputs) > _JUST_OVER_ONE:
            break
    return float(np.min(outputs)), float(np.max(outputs))


def probe_inputs(bound: BoundModel, spec: ObservationSpec) -> list[Any]:
    """Observations that vary, and are valid even where a model takes them for indices.

    Any further input, such as a critic's action, is the same in every row.
    """
    rng, inputs = np.random.default_rng(0), list[Any]()
    rows = int(np.clip(_MOST_VALUES // spec.nbytes, 4, _ROWS))
    for leaf in spec.leaves:
        if leaf.counts:
            values = rng.integers(leaf.counts, size=(rows, len(leaf.counts))) + leaf.starts
            inputs.append(values.reshape(rows, *leaf.shape))
        else:
            inputs.append(rng.uniform(0, 2, (rows, *leaf.shape)))
    inputs += [np.full((rows, *shape), 0.5) for shape in bound.shapes[len(inputs) :]]
    return [tf.constant(values, tf.float32) for values in inputs]


def random_weights(bound: BoundModel, seed: int, deviation: float) -> list[Any]:
    """The model's weights, with those that training changes drawn anew."""
    rng = np.random.default_rng(seed)
    means = {id(getattr(layer, "moving_mean", None)) for layer in bound.layers if layer.trainable}
    return [
        tf.cast(deviation * rng.standard_normal(w.shape, np.float32), w.dtype)
        if w.trainable or id(w) in means
        else tf.constant(w.numpy())
        for w in bound.model.weights
    ]
