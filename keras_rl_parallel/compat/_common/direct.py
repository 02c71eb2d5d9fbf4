"""Updates for a loop that waits for each, on Keras models that stay in the user's hands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.learner.keras_learner import KerasLearner
from keras_rl_parallel.replay.buffers import Sample

# One of the learner's variables, and the user's that it stands for.
Mirror = tuple[Any, Any]


class DirectUpdates:
    """Runs updates at once. Each starts from the user's variables and ends in them."""

    def __init__(self, learner: KerasLearner, mirrors: Sequence[Mirror]) -> None:
        self._learner = learner
        self._mirrors = mirrors

    @functools.cached_property
    def pull(self) -> Callable[[], object]:
        """Gives the learner the values of the user's variables."""
        return self._learner.compiled(self._pull)

    @functools.cached_property
    def push(self) -> Callable[[], object]:
        return self._learner.compiled(self._push)

    def run(self, sample: Sample, count: int) -> tuple[Array, Array]:
        """Update on the first `count` batches. Returns their TD errors and the metrics' means."""
        sample = sample.part(slice(count)) if count < len(sample.weights) else sample
        self.pull()
        result = self._learner.run_block(None, sample)()
        means = np.array([*result.metric_sums.values()]) / count
        if np.isfinite(means).all():
            self.push()
        return result.outputs["td_error"], means

    def _pull(self) -> None:
        for own, users in self._mirrors:
            own.assign(users)
        for gradient_step in self._learner.update.gradient_steps:
            gradient_step.reload()

    def _push(self) -> None:
        for own, users in self._mirrors:
            users.assign(own)
