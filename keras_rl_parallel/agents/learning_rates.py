"""Notices a learning rate that the user sets on an optimizer, in a callback or between runs."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from keras_rl_parallel.learner.runtime import keras
from keras_rl_parallel.learner.weights import current_value


def rate_of(optimizer: Any) -> Any:
    """A number, or a schedule."""
    rate = getattr(optimizer, "inner_optimizer", optimizer)._learning_rate
    return float(current_value(rate)) if isinstance(rate, keras.Variable) else rate


class LearningRates:
    """Watches the optimizers that the user can reach. The learner trains with copies."""

    def __init__(self, rate: Any, optimizers: Iterable[Any]) -> None:
        self._rate = rate
        self._seen: dict[Any, Any] = {}
        for optimizer in optimizers:
            self.watch(optimizer)

    @functools.cached_property
    def stand_in(self) -> Any:
        """What a Keras callback gets as `self.model.optimizer`."""
        self.watch(optimizer := keras.optimizers.SGD(self._rate))
        return optimizer

    def watch(self, optimizer: Any) -> None:
        if hasattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate"):
            self._seen.setdefault(optimizer, rate_of(optimizer))

    def show(self, rate: Any) -> None:
        self._rate = rate
        if "stand_in" in vars(self) and isinstance(rate, float):
            self.stand_in.learning_rate = rate
            self._seen[self.stand_in] = rate_of(self.stand_in)

    def take_change(self) -> Any:
        """The rate that has been set since the last call, or None."""
        earlier, self._seen = self._seen, {each: rate_of(each) for each in self._seen}
        return next((rate for each, rate in self._seen.items() if rate != earlier[each]), None)
