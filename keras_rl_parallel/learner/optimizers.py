"""Copies the user's optimizers for the learner, and follows learning rates that are set on them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from keras_rl_parallel.common import internals
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.networks.weights import current_value


def rate_of(optimizer: Any) -> Any:
    """A number or a schedule, or None for what is no optimizer."""
    rate = internals.rate_holder(optimizer)
    return float(current_value(rate)) if rate is not None and hasattr(rate, "assign") else rate


def new_optimizer(optimizer: Any, learning_rate: Any = None) -> keras.Optimizer:
    """From a name, or as a copy of an optimizer, which keeps its rate unless one is given."""
    if isinstance(optimizer, str):
        options = {"learning_rate": learning_rate}
        return keras.optimizers.get({"class_name": optimizer, "config": options})
    given = getattr(optimizer, "inner_optimizer", optimizer)  # The learner scales losses itself.
    unscaled = {"loss_scale_factor": None} if getattr(given, "loss_scale_factor", None) else {}
    rate = learning_rate or rate_of(given)
    return internals.optimizer_like(given, {"learning_rate": rate} | unscaled)


class LearningRates:
    """Watches the optimizers that the user can reach, as the learner trains with copies."""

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
        if (rate := rate_of(optimizer)) is not None:
            self._seen.setdefault(optimizer, rate)

    def show(self, rate: Any) -> None:
        self._rate = rate
        if "stand_in" in vars(self) and isinstance(rate, float):
            self.stand_in.learning_rate = rate
            self._seen[self.stand_in] = rate_of(self.stand_in)

    def take_change(self) -> Any:
        """The rate that has been set since the last call, or None."""
        earlier, self._seen = self._seen, {each: rate_of(each) for each in self._seen}
        return next((rate for each, rate in self._seen.items() if rate != earlier[each]), None)
