"""How a model's outputs become actions."""

import dataclasses

import numpy as np

from keras_rl_parallel.common.arrays import Array


@dataclasses.dataclass(frozen=True)
class EpsilonGreedy:
    epsilon: float = 0.0

    def choose(self, q_values: Array, rng: np.random.Generator) -> list[int]:
        """Action indices for a batch of Q-values."""
        greedy: list[int] = q_values.argmax(axis=1).tolist()
        epsilon = self.epsilon
        if not epsilon:
            return greedy
        # A draw below epsilon is itself uniform there, so it also picks the action.
        count = q_values.shape[1]
        return [
            int(draw / epsilon * count) % count if draw < epsilon else best
            for draw, best in zip(rng.random(len(greedy)).tolist(), greedy, strict=True)
        ]

    def scalars(self) -> dict[str, float]:
        """What TensorBoard and the progress display show of it."""
        return {"epsilon": self.epsilon}
