"""Keras models as functions of a flat list of arrays, and of weights that they do not hold."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf

# From a layer's call and its input to its output.
Wrapper = Callable[[Callable[[Any], Any], Any], Any]


class Pass(NamedTuple):
    output: Any
    penalty: Any  # From regularizers and `add_loss`.
    new_weights: dict[int, Any]  # By position, those that the pass changed, such as moving means.


class FirstLayer(NamedTuple):
    """A layer whose inputs the learner standardizes. Weights are named by their position."""

    layer: Any
    places: dict[str, int]  # Of its kernel and bias, or of a batch normalization's weights.
    width: int  # How many inputs it has.
    features: Array  # Those of its inputs that are standardized.
    start: int  # Of those features, among all of an agent's.
    dropouts: tuple[Any, ...]  # The dropout layers that its inputs pass through.

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.features))


class ValueHead(NamedTuple):
    """The layers by which a Q-network's outputs are rescaled."""

    layers: tuple[Any, ...]
    scaled: tuple[int, ...]  # The outputs are proportional to these weights.
    shifted: int | None  # Adding 1 to this weight adds `gain` to every output.
    gain: float


@dataclasses.dataclass(frozen=True)
class BoundModel:
    """A model that takes a flat list of inputs, which `arrange` turns into its own argument."""

    model: keras.Model
    shapes: tuple[tuple[int, ...], ...]
    arrange: Callable[[Sequence[Any]], Any]
    blanks: tuple[Any, ...] = ()  # A valid value of each input, where zero may not be one.
    first_layers: tuple[FirstLayer, ...] = ()
    value_head: ValueHead | None = None

    def blank_inputs(self) -> list[Any]:
        values = zip(self.shapes, self.blanks or [0] * len(self.shapes), strict=True)
        return [tf.zeros((2, *shape)) + tf.cast(blank, tf.float32) for shape, blank in values]

    @property
    def layers(self) -> list[keras.Layer]:
        return internals.all_layers(self.model)

    def __call__(self, inputs: Sequence[Any], **options: Any) -> Any:
        return self.model(self.arrange(inputs), **options)

    def run(self, weights: Sequence[Any], inputs: Sequence[Any], seed: Any, training: bool) -> Pass:
        """Run with other weights, and leave the model as it is.

        So no model is ever cloned, which would need every layer to rebuild from its config.
        `seed` is two integers, from which layers such as Dropout draw.
        """
        own = self.model.weights
        owned = set(map(id, own))
        generators = [variable for variable in self.model.variables if id(variable) not in owned]
        seeds = [
            (state, tf.cast(tf.add(seed, [7919 * number, 0]), state.dtype))
            for number, state in enumerate(generators)
        ]
        mapping = [*zip(own, weights, strict=True), *seeds]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            before = [scope.get_current_value(variable) for variable in own]
            output = self(inputs, training=training)
            penalty = (
                sum(tf.cast(loss, tf.float32) for loss in self.model.losses) if training else 0
            )
        after = enumerate(map(scope.get_current_value, own))
        changed = {place: value for place, value in after if value is not before[place]}
        output = tf.nest.map_structure(lambda value: tf.cast(value, tf.float32), output)
        return Pass(output, penalty, changed)

    def describe(self) -> str:
        """What tells one architecture from another, apart from the layers' names."""
        words = []
        for layer in self.layers:
            if not isinstance(layer, keras.Model | keras.layers.InputLayer):
                shapes = "".join(str(list(weight.shape)) for weight in layer.weights)
                activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
                words += [type(layer).__name__ + shapes, *{activation} - {"linear"}]
        return " ".join(words) or str([list(weight.shape) for weight in self.model.weights])


class _InterceptedCall:
    """A layer's `call`, with a wrapper for each thread, as replicas are traced in threads."""

    def __init__(self, layer: Any) -> None:
        self.wrappers: dict[int, Wrapper] = {}
        self.replaced = vars(layer).get("call")
        self._call = layer.call

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        wrapper = self.wrappers.get(threading.get_ident())
        if wrapper is None or not arguments:
            return self._call(*arguments, **options)
        return wrapper(lambda x: self._call(x, *arguments[1:], **options), arguments[0])


@contextlib.contextmanager
def intercepted(wrappers: Mapping[Any, Wrapper]) -> Iterator[None]:
    """Meanwhile, in this thread, each layer gives `wrapper(call, x)` in place of `call(x)`."""
    thread = threading.get_ident()
    for layer, wrapper in wrappers.items():
        if not isinstance(layer.call, _InterceptedCall):
            vars(layer)["call"] = _InterceptedCall(layer)
        layer.call.wrappers[thread] = wrapper
    try:
        yield
    finally:
        for layer in wrappers:
            del layer.call.wrappers[thread]
            if not layer.call.wrappers and (replaced := vars(layer).pop("call").replaced):
                vars(layer)["call"] = replaced
