"""keras-rl's agents."""

from keras_rl_parallel.compat.rl._left_out import left_out
from keras_rl_parallel.compat.rl.agents.ddpg import DDPGAgent
from keras_rl_parallel.compat.rl.agents.dqn import DQNAgent

__all__ = ["DDPGAgent", "DQNAgent"]

__getattr__ = left_out(
    __name__, "SARSAAgent", "SarsaAgent", "CEMAgent", "NAFAgent", "ContinuousDQNAgent"
)
