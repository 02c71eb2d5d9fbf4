"""Small agents of the keras-rl drop-in classes."""

import keras
from keras import layers

from keras_rl_parallel.compat.rl.agents import DDPGAgent, DQNAgent
from keras_rl_parallel.compat.rl.memory import SequentialMemory


def dqn(shape=(1, 2), optimizer=None, **options):
    model = keras.Sequential([keras.Input(shape), layers.Flatten(), layers.Dense(2, None, False)])
    memory = SequentialMemory(limit=1000, window_length=shape[0])
    agent = DQNAgent(model, **{"nb_actions": 2, "memory": memory, "nb_steps_warmup": 5} | options)
    agent.compile(optimizer or keras.optimizers.Adam(0.02), metrics=["mae"])
    return agent


def ddpg(optimizer, inputs=1, **options):
    state, action = keras.Input((1, inputs)), keras.Input((1,))
    flat = layers.Flatten()(state)
    actor = keras.Model(state, layers.Dense(1, None, False)(flat))
    q = layers.Dense(1, None, False)(layers.Concatenate()([action, flat]))
    memory = SequentialMemory(limit=100, window_length=1)
    agent = DDPGAgent(1, actor, keras.Model([action, state], q), action, memory, **options)
    agent.compile(optimizer)
    return agent
