"""Takes on a model: builds it, finds which of its inputs takes what, and checks its shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_rl_parallel.agents.networks import input_names, seeded
from keras_rl_parallel.common.errors import users_traceback
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.runtime import keras, tf

Shape = tuple[int, ...]


class Misfit(ValueError):
    """An algorithm or a model is not made for the env's spaces."""


class KnownNetwork(NamedTuple):
    """A network from one of our files or from a drop-in class. Its outputs are not checked."""

    model: Any
    is_default: bool = False


def is_users_own(given: Any) -> bool:
    return given is not None and not (isinstance(given, KnownNetwork) and given.is_default)


def is_new(given: Any) -> bool:
    return given is not None and not isinstance(given, KnownNetwork)


def adopt(
    given: Any,
    role: str,
    spec: ObservationSpec,
    outputs: Mapping[Any, str] | None,
    seed: int,
    action_size: int | None = None,
) -> BoundModel:
    """`given` is a model or builds one. `outputs` says what each allowed output shape means.

    With None for it, a vector of any size is allowed.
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
            expected = _natural(spec, action_size)([(None, *shape) for shape in bound.shapes])
            raise Misfit(
                f"The {role} cannot be called on one argument of shape {expected}:\n\n"
                f"{users_traceback(error)}"
            ) from None
    shapes = [(None, *tensor.shape[1:]) for tensor in tf.nest.flatten(output)]
    fits = len(shapes[0]) == 2 if outputs is None else shapes[0][1:] in outputs
    if tf.nest.is_nested(output) or not fits:
        allowed = [f"{(None, *shape)}, {what}" for shape, what in (outputs or {}).items()]
        expected = "; or ".join(allowed) or "(None, actions), a value for each action"
        raise Misfit(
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
    natural = _natural(spec, action_size)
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
        raise Misfit(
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


def graph_of(model: keras.Model) -> keras.Model | None:
    """The functional model that does its work, unless it is subclassed."""
    graph = getattr(model, "_functional", None) or model
    return graph if isinstance(graph, keras.Function) else None


def _natural(spec: ObservationSpec, action_size: int | None) -> Callable[[Sequence[Any]], Any]:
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
