"""Exploration noise for `DDPGAgent`."""

import math

import numpy as np

from keras_rl_parallel.common.arrays import Array

__all__ = [
    "AnnealedGaussianProcess",
    "GaussianWhiteNoiseProcess",
    "OrnsteinUhlenbeckProcess",
    "RandomProcess",
]


class RandomProcess:
    """Override `sample`."""

    def sample(self) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must define `sample()`.")

    def reset_states(self) -> None:
        """Called as an episode starts."""


class AnnealedGaussianProcess(RandomProcess):
    """Given `sigma_min`, sigma falls to it linearly over `n_steps_annealing` samples."""

    def __init__(
        self, mu: float, sigma: float, sigma_min: float | None, n_steps_annealing: int
    ) -> None:
        self.mu, self.sigma, self.n_steps = mu, sigma, 0
        self.sigma_min = sigma if sigma_min is None else sigma_min
        self._fall = (sigma - self.sigma_min) / n_steps_annealing

    @property
    def current_sigma(self) -> float:
        return max(self.sigma_min, self.sigma - self._fall * self.n_steps)


class GaussianWhiteNoiseProcess(AnnealedGaussianProcess):
    def __init__(
        self,
        mu: float = 0.0,
        sigma: float = 1.0,
        sigma_min: float | None = None,
        n_steps_annealing: int = 1000,
        size: int = 1,
    ) -> None:
        super().__init__(mu, sigma, sigma_min, n_steps_annealing)
        self.size = size

    def sample(self) -> Array:
        noise = np.random.normal(self.mu, self.current_sigma, self.size)
        self.n_steps += 1
        return noise


class OrnsteinUhlenbeckProcess(AnnealedGaussianProcess):
    def __init__(
        self,
        theta: float,
        mu: float = 0.0,
        sigma: float = 1.0,
        dt: float = 1e-2,
        size: int = 1,
        sigma_min: float | None = None,
        n_steps_annealing: int = 1000,
    ) -> None:
        super().__init__(mu, sigma, sigma_min, n_steps_annealing)
        self.theta, self.dt, self.size = theta, dt, size
        self.reset_states()

    def sample(self) -> Array:
        pull = self.theta * (self.mu - self.x_prev) * self.dt
        kick = self.current_sigma * math.sqrt(self.dt) * np.random.normal(size=self.size)
        self.x_prev: Array = self.x_prev + pull + kick
        self.n_steps += 1
        return self.x_prev

    def reset_states(self) -> None:
        self.x_prev = np.random.normal(self.mu, self.current_sigma, self.size)
