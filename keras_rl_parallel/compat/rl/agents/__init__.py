"""keras-rl's agents."""

from keras_rl_parallel.compat.rl.agents.cem import CEMAgent
from keras_rl_parallel.compat.rl.agents.ddpg import DDPGAgent
from keras_rl_parallel.compat.rl.agents.dqn import ContinuousDQNAgent, DQNAgent, NAFAgent
from keras_rl_parallel.compat.rl.agents.sarsa import SARSAAgent, SarsaAgent

__all__ = [
    "CEMAgent",
    "ContinuousDQNAgent",
    "DDPGAgent",
    "DQNAgent",
    "NAFAgent",
    "SARSAAgent",
    "SarsaAgent",
]
