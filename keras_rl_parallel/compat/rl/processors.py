"""Ready-made processors."""

from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.compat.rl._processor import Processor
from keras_rl_parallel.compat.rl.util import WhiteningNormalizer

__all__ = ["MultiInputProcessor", "Processor", "WhiteningNormalizerProcessor"]


class MultiInputProcessor(Processor):
    """Splits observations of `nb_inputs` parts into one array for each of the model's inputs."""

    def __init__(self, nb_inputs: int) -> None:
        self.nb_inputs = nb_inputs

    def process_state_batch(self, batch: Any) -> list[Array]:
        if (parts := len(batch[0][0])) != self.nb_inputs:
            raise ValueError(f"Expected observations of {self.nb_inputs} parts. Received: {parts}.")
        return [np.array([[o[part] for o in window] for window in batch]) for part in range(parts)]


class WhiteningNormalizerProcessor(Processor):
    """Standardizes states by the running mean and deviation of all that it has been given."""

    normalizer: WhiteningNormalizer | None = None

    def process_state_batch(self, batch: Any) -> Array:
        batch = np.asarray(batch, np.float32)
        self.normalizer = self.normalizer or WhiteningNormalizer(batch.shape[1:], dtype=np.float32)
        self.normalizer.update(batch)
        return self.normalizer.normalize(batch)
