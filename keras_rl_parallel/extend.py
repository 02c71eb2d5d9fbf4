"""All that an algorithm of your own is made from.

Subclass `Algorithm`, name it with `register`, and get its agent from `agent_class`. That agent
trains, resumes, saves, loads, sweeps and has flags like the built-in ones.
"""

from keras_rl_parallel.actors.policies import ActionNoise, EpsilonGreedy, Policy
from keras_rl_parallel.agents.builtin import agent_class
from keras_rl_parallel.algorithms.base import Algorithm, new_gradient_step, register
from keras_rl_parallel.algorithms.config import AgentConfig, reward_factor, with_default
from keras_rl_parallel.algorithms.schedules import RunProgress, epsilon_at, epsilon_greedy
from keras_rl_parallel.common.backend import keras, tf
from keras_rl_parallel.common.settings import FLAG, FRACTION, POSITIVE, one_of, setting, whole
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.learner.gradient_step import Batch, GradientStep, TrainingPasses, Update
from keras_rl_parallel.learner.parameters import NetworkParameters, Parameters
from keras_rl_parallel.networks.bound import BoundModel
from keras_rl_parallel.networks.defaults import build_network
from keras_rl_parallel.replay.buffers import ReplayBuffer
from keras_rl_parallel.replay.storage import Transitions
from keras_rl_parallel.replay.update_schedule import UpdateSchedule

__all__ = [
    "FLAG",
    "FRACTION",
    "POSITIVE",
    "ActionNoise",
    "AgentConfig",
    "Algorithm",
    "Batch",
    "BoundModel",
    "BoxActions",
    "DiscreteActions",
    "EpsilonGreedy",
    "GradientStep",
    "NetworkParameters",
    "Parameters",
    "Policy",
    "ReplayBuffer",
    "RunProgress",
    "TrainingPasses",
    "Transitions",
    "Update",
    "UpdateSchedule",
    "agent_class",
    "build_network",
    "epsilon_at",
    "epsilon_greedy",
    "keras",
    "new_gradient_step",
    "one_of",
    "register",
    "reward_factor",
    "setting",
    "tf",
    "whole",
    "with_default",
]
