"""The arrays that a learner takes for a block of batches."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner.gradient_step import Batch, Update
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.storage import Transitions


class BatchLayout:
    """The shape and the type of each field of a batch. `standardized` leaves come as float32."""

    def __init__(self, spaces: Spaces, update: Update, standardized: Container[int]) -> None:
        self._spaces, self._standardized = spaces, standardized
        self._extras, self._noise_size = dict(update.extras), update.noise_size

    def zeros(self, *leading: int) -> Batch:
        """A batch of zeros, with these axes before those of a step."""

        def zeros(shape: tuple[int, ...] = (), dtype: str = "float32") -> Array:
            return np.zeros((*leading, *shape), dtype)

        action = self._spaces.action
        leaves = tuple(
            zeros(leaf.shape, "float32" if i in self._standardized or leaf.is_float else leaf.dtype)
            for i, leaf in enumerate(self._spaces.observation.leaves)
        )
        actions = zeros(action.stored_shape, action.stored_dtype)
        masked = zeros((action.mask_size,), "bool")
        extras = {name: zeros(shape) for name, shape in self._extras.items()}
        transitions = Transitions(leaves, actions, zeros(), zeros(), leaves, masked, masked, extras)
        return Batch(transitions, zeros(), zeros((self._noise_size,)))

    def fields(self, sample: Sample) -> list[Array | None]:
        """A sample's arrays, in the order of a flattened batch. None stands for zeros."""
        recorded = dict(sample.transitions.extras)
        steps = sample.transitions._replace(extras={n: recorded.get(n) for n in self._extras})
        return tf.nest.flatten(Batch(steps, sample.weights, sample.noise))
