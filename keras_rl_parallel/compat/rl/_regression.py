"""The update of SARSA and NAF: one compiled step that moves Q-values towards their targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.errors import DivergenceError
from keras_rl_parallel.compat._common.algorithms import Huber, named_metrics
from keras_rl_parallel.handwritten import nesting
from keras_rl_parallel.handwritten.traced import TracedCall


class Regression:
    """`compare` takes a batch, and gives the targets and the predictions, both [batch, n]."""

    def __init__(
        self,
        model: keras.Model,
        compare: Callable[..., tuple[Any, Any]],
        optimizer: Any,
        metrics: Sequence[Any],
        delta_clip: float,
        afterwards: Callable[[], None] = lambda: None,
    ) -> None:
        self.optimizer = keras.optimizers.get(optimizer)
        self._metrics = dict(named_metrics(metrics))
        self.names = ["loss", *self._metrics, "mean_q"]
        self._model, self._compare, self._afterwards = model, compare, afterwards
        self._loss = Huber(float(delta_clip))
        self._calls: dict[nesting.Layout, TracedCall] = {}

    def __call__(self, *batch: Any) -> list[float]:
        """Returns a value for each of `names`."""
        arrays: list[Any] = []
        layout = nesting.split(batch, arrays, floats_as="float32")
        if layout not in self._calls:
            self._calls[layout] = TracedCall(
                lambda *x: self._step(nesting.joined(layout, iter(x))), arrays, uses_xla=False
            )
        values = self._calls[layout](arrays)[0].tolist()
        if not math.isfinite(values[0]):
            raise DivergenceError(
                "The loss stopped being finite, so this update was dropped. Try a lower learning "
                "rate, or smaller states and rewards."
            )
        return values

    def _step(self, batch: Any) -> Any:
        def descend() -> None:
            self.optimizer.apply(gradients, variables)
            self._afterwards()

        with tf.GradientTape() as tape:
            targets, q = self._compare(*batch)
            targets = tf.stop_gradient(targets)
            loss = tf.reduce_mean(self._loss(targets, q)) + sum(self._model.losses)
        gradients = tape.gradient(loss, variables := self._model.trainable_variables)
        if not self.optimizer.built:
            self.optimizer.build(variables)
        tf.cond(tf.math.is_finite(loss), descend, lambda: None)
        means = [*(each(targets, q) for each in self._metrics.values()), tf.reduce_max(q, axis=1)]
        return tf.stack([loss, *(tf.reduce_mean(tf.cast(each, tf.float32)) for each in means)])


def check_outputs(model: keras.Model, name: str, width: int, what: str) -> None:
    shapes = [tuple(each.shape) for each in getattr(model, "outputs", None) or ()]
    if shapes not in ([(None, width)], []):
        raise ValueError(
            f"Expected {name}'s output shape to be {(None, width)}, {what}. Received: {shapes}"
        )


def checked_delta_clip(value: float) -> float:
    if not value > 0:
        raise ValueError(f"Expected `delta_clip` to be above 0. Received: {value}")
    return value
