"""A model's `predict`, `fit` and the like, without the dataset that Keras builds for each call.

They run the model's own `predict_step` and `train_step` on its own variables.
"""

from __future__ import annotations

import functools
import inspect
import math
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.handwritten import nesting
from keras_rl_parallel.handwritten.traced import TracedCall
from keras_rl_parallel.networks.weights import beside

METHODS = ("predict", "predict_on_batch", "fit", "train_on_batch", "get_weights", "set_weights")
_KERAS_BATCH_SIZE = 32


class _NotExact(Exception):
    """Raised before a call has changed anything. The message says what only Keras can do."""


class FastModel:
    """Holds the methods that take the place of one model's.

    Attributes:
        loss: That of the latest batch or epoch that it has trained on.
    """

    def __init__(self, model: keras.Model, name: str) -> None:
        self.loss: float | None = None
        self._model, self._name = model, name
        with internals.outside_any_scope():
            self._no_strategy = tf.distribute.get_strategy()
        self._copies: tuple[TracedCall, TracedCall, list[keras.Variable]] | None = None
        self._said: set[str] = set()
        # Each with the function of Keras's that `compile` resets, as it outdates ours too.
        self._traces: dict[Any, tuple[object, TracedCall | _NotExact]] = {}

    @staticmethod
    def of(model: keras.Model) -> FastModel | None:
        return getattr(vars(model).get("predict"), "fast_model", None)

    def install(self) -> None:
        """On the instance, past Keras's tracking, so that its class and its files stay plain."""
        for name in METHODS:
            vars(self._model)[name] = self._with_fallback(name)

    def _with_fallback(self, name: str) -> Callable[..., Any]:
        own, fast = getattr(self._model, name), getattr(self, name)
        is_stock = getattr(own, "__func__", None) is getattr(keras.Model, name)
        signature = inspect.signature(own)

        @functools.wraps(own)
        def method(*arguments: Any, **options: Any) -> Any:
            try:
                if not is_stock:
                    raise _NotExact("the model has its own")
                if not tf.executing_eagerly():
                    return own(*arguments, **options)
                return fast(*arguments, **options)
            except _NotExact as reason:
                message = f"`{self._name}.{name}` is left to Keras, and is slow, where {reason}."
            if message not in self._said:
                self._said.add(message)
                warnings.warn(message, stacklevel=2)
            given = signature.bind(*arguments, **options)
            if "verbose" in signature.parameters:
                given.arguments["verbose"] = 0
            return own(*given.args, **given.kwargs)

        vars(method)["fast_model"] = self
        return method

    def predict(
        self, x: Any, batch_size: int | None = None, verbose: Any = 0, *more: Any, **others: Any
    ) -> Any:
        _refuse_others(more, others)
        layout, arrays = _split((x,), as_dataset=True)
        call = self._predicting(layout, arrays)
        outputs = [*map(call, _batches(arrays, batch_size))]
        if len(outputs) > 1:
            outputs = [[*map(np.concatenate, zip(*outputs, strict=True))]]
        return call.structured(outputs[0])

    def predict_on_batch(self, x: Any) -> Any:
        layout, arrays = _split((x,), as_dataset=False)
        call = self._predicting(layout, arrays)
        return call.structured(call(arrays))

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = 0,
        *more: Any,
        shuffle: bool = True,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        **others: Any,
    ) -> keras.callbacks.History:
        _refuse_others(more, others)
        model = self._model
        if shuffle not in (True, False):
            raise _NotExact(f"it gets shuffle={shuffle!r}")
        if isinstance(y, list | tuple | dict) and hasattr(sample_weight, "shape"):
            sample_weight = keras.tree.map_structure(lambda _: sample_weight, y)
        data = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        layout, arrays = _split(data, as_dataset=True)
        count = math.ceil(len(arrays[0]) / (batch_size or _KERAS_BATCH_SIZE))
        calls = [self._training(layout, arrays, resets=not n) for n in range(min(count, 2))]
        history = keras.callbacks.History()
        history.set_params({"verbose": 0, "epochs": epochs, "steps": count})
        history.on_train_begin()
        history.set_model(types.SimpleNamespace())  # Setting the real one's attributes is slow.
        for epoch in range(initial_epoch, epochs):
            order = internals.shuffled_as_in_fit(len(arrays[0])) if shuffle else slice(None)
            for number, batch in enumerate(_batches([x[order] for x in arrays], batch_size)):
                call = calls[min(number, 1)]
                outputs = call(batch)
            logs, results, _ = self._logs(call, outputs)
            history.on_epoch_end(epoch, results if results.keys() == logs.keys() else logs)
        history.set_model(model)
        vars(model).update(history=history, stop_training=False)
        if epochs > 0 and getattr(model.optimizer, "inner_optimizer", model.optimizer).use_ema:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        return history

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        _refuse_others((), {"class_weight": class_weight})
        layout, arrays = _split((x, y, sample_weight), as_dataset=False)
        call = self._training(layout, arrays, resets=internals.train_on_batch_resets_metrics())
        logs, _, in_order = self._logs(call, call(arrays))
        return logs if return_dict else in_order

    def get_weights(self) -> list[Array]:
        return [*map(np.asarray, self._copying()[0]([]))]

    def set_weights(self, weights: Sequence[Any]) -> None:
        _, write, variables = self._copying()
        if [np.shape(each) for each in weights] != [each.shape for each in variables]:
            type(self._model).set_weights(self._model, weights)  # It says what does not fit.
            return
        write([np.array(x, v.dtype)[None] for x, v in zip(weights, variables, strict=True)])

    def _copying(self) -> tuple[TracedCall, TracedCall, list[keras.Variable]]:
        """What reads all weights, and what writes them."""

        def write(*values: Any) -> list[Any]:
            for variable, value in zip(weights, values, strict=True):
                variable.value.assign(value[0])
            return []

        self._refuse_strategies()
        weights = self._model.weights
        if self._copies is None or [*map(id, weights)] != [*map(id, self._copies[2])]:
            examples = [np.zeros((0, *each.shape), each.dtype) for each in weights]
            with beside(weights):
                read = TracedCall(
                    lambda: [tf.identity(w.value) for w in weights], [], uses_xla=False
                )
                self._copies = read, TracedCall(write, examples, uses_xla=False), weights
        return self._copies

    def _predicting(self, layout: nesting.Layout, arrays: list[Array]) -> TracedCall:
        def step(*tensors: Any) -> Any:
            return self._model.predict_step(nesting.joined(layout, iter(tensors))[0])

        self._refuse_other_modes()
        self._model.make_predict_function()
        return self._traced(layout, self._model.predict_function, step, arrays)

    def _training(self, layout: nesting.Layout, arrays: list[Array], *, resets: bool) -> TracedCall:
        """It gives the step's logs, the metrics' results, and the logs as a list."""

        def step(*tensors: Any) -> Any:
            logs = model.train_step(nesting.joined(layout, iter(tensors)))
            return logs, model.get_metrics_result(), internals.in_order_of_metrics(model, logs)

        def reset_and_step(*tensors: Any) -> Any:
            model.reset_metrics()
            return plain.concrete(*tensors)

        model = self._model
        self._refuse_other_modes()
        if not model.compiled:
            raise _NotExact("the model is not compiled")
        model.make_train_function()
        # The plain step comes first in any case, as it builds the metrics.
        plain = self._traced((layout, False), model.train_function, step, arrays)
        if not resets:
            return plain
        return self._traced((layout, True), model.train_function, reset_and_step, arrays)

    def _traced(
        self, key: Any, version: object, step: Callable[..., Any], arrays: list[Array]
    ) -> TracedCall:
        known, call = self._traces.get(key, (None, _NotExact()))
        if known is not version:
            try:
                call = TracedCall(step, arrays, uses_xla=bool(self._model.jit_compile))
                outputs = tf.nest.flatten(call.concrete.structured_outputs)
                if not all(isinstance(each, tf.Tensor) for each in outputs):
                    call = _NotExact("its step gives other things than plain tensors")
            except Exception as error:
                call = _NotExact(f"its step cannot be traced ({type(error).__name__})")
            self._traces[key] = version, call
        if isinstance(call, _NotExact):
            raise _NotExact(*call.args)
        return call

    def _logs(self, call: TracedCall, outputs: list[Array]) -> tuple[Any, ...]:
        logs = call.structured([x.item() if x.size == 1 else x for x in outputs])
        self.loss = logs[0].get("loss")
        return logs

    def _refuse_other_modes(self) -> None:
        self._refuse_strategies()
        if self._model.run_eagerly or tf.config.functions_run_eagerly():
            raise _NotExact("it is set to run eagerly")
        if self._model.steps_per_execution != 1:
            raise _NotExact("the model has `steps_per_execution`")

    def _refuse_strategies(self) -> None:
        if self._model.distribute_strategy is not self._no_strategy or tf.distribute.has_strategy():
            raise _NotExact("it runs under a strategy")


def _refuse_others(more: tuple[Any, ...], others: dict[str, Any]) -> None:
    if more:
        raise _NotExact("it gets arguments after `verbose` by position")
    for name, value in others.items():
        if not (value is None or (name in ("callbacks", "validation_split") and not value)):
            raise _NotExact(f"it gets `{name}`")


def _split(data: Any, *, as_dataset: bool) -> tuple[nesting.Layout, list[Array]]:
    """`as_dataset` converts it as Keras does for a dataset: floats to floatx, lists to tuples."""
    arrays: list[Array] = []
    if as_dataset:
        layout = nesting.split(data, arrays, floats_as=keras.config.floatx(), lists_as="tuple")
    else:
        layout = nesting.split(data, arrays)
    sizes = {len(each) if each.ndim and each.dtype.kind in "biuf" else 0 for each in arrays}
    has_others = any(each is not None for each in nesting.leaves(layout, "constant"))
    if len(sizes) != 1 or 0 in sizes or has_others:
        raise _NotExact("its data is not arrays of numbers with the same number of rows")
    return layout, arrays


def _batches(arrays: list[Array], batch_size: int | None) -> Iterator[list[Array]]:
    size = batch_size or _KERAS_BATCH_SIZE
    for start in range(0, len(arrays[0]), size):
        yield [each[start : start + size] for each in arrays]
