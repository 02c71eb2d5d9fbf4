"""Keras models as functions of a flat list of arrays, and of weights that they do not hold."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    state_size: int = 0  # Of a memory, which is its last input and the end of its output.

    def blank_inputs(self) -> list[Any]:
        values = zip(self.shapes, self.blanks or [0] * len(self.shapes), strict=True)
        return [tf.zeros((2, *shape)) + tf.cast(blank, tf.float32) for shape, blank in values]

    @property
    def layers(self) -> list[keras.Layer]:
        return internals.all_layers(self.model)

    def __call__(self, inputs: Sequence[Any], **options: Any) -> Any:
        with without_cudnn(self.layers):
            return self.model(self.arrange(inputs), **options)

    def run(
        self,
        weights: Sequence[Any],
        inputs: Sequence[Any],
        seed: Any,
        training: bool,
        penalizes: bool = False,
    ) -> Pass:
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
            losses = self.model.losses if training or penalizes else []
            penalty = sum(tf.cast(loss, tf.float32) for loss in losses)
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


@contextlib.contextmanager
def intercepted(wrappers: Mapping[Any, Wrapper]) -> Iterator[None]:
    """Meanwhile, each layer gives `wrapper(call, x)` in place of `call(x)`."""

    def call(wrapper: Wrapper, original: Any, *arguments: Any, **options: Any) -> Any:
        if not arguments:
            return original(**options)
        return wrapper(lambda x: original(x, *arguments[1:], **options), arguments[0])

    with contextlib.ExitStack() as undo:
        for layer, wrapper in wrappers.items():
            _set_until(undo, layer, "call", functools.partial(call, wrapper, layer.call))
        yield


@contextlib.contextmanager
def recorded_calls(layers: Iterable[Any]) -> Iterator[list[tuple[Any, Any]]]:
    """Meanwhile, each call of one of the layers adds the layer and its input to the list."""
    calls: list[tuple[Any, Any]] = []

    def record(layer: Any, call: Any, x: Any) -> Any:
        calls.append((layer, x))
        return call(x)

    with intercepted({layer: functools.partial(record, layer) for layer in layers}):
        yield calls


@contextlib.contextmanager
def without_cudnn(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Meanwhile, recurrent layers use plain ops.

    Once any GPU exists, Keras gives them an op that neither a CPU nor XLA can run.
    """
    with contextlib.ExitStack() as undo:
        for layer in layers:
            if getattr(layer, "use_cudnn", False):
                _set_until(undo, layer, "use_cudnn", False)
        yield


def _set_until(undo: contextlib.ExitStack, layer: keras.Layer, name: str, value: Any) -> None:
    """Past Keras's own `__setattr__`, which would track the value."""
    own = vars(layer)
    undo.callback(own.update, {name: own[name]}) if name in own else undo.callback(own.pop, name)
    own[name] = value
