"""Replaces the PyLessons `DQNAgent` of tutorials 01 to 06. `krp.D3QN` is its native equivalent."""

from keras_rl_parallel.compat.pylessons._agent import DQNAgent
from keras_rl_parallel.compat.pylessons._model import OurModel
from keras_rl_parallel.compat.pylessons._per import Memory, SumTree

__all__ = ["DQNAgent", "Memory", "OurModel", "SumTree"]
