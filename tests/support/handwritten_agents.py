"""Agents with loops of their own, as users write them."""

import collections
import random

import keras
import numpy as np


def table(learning_rate=0.05):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(learning_rate), "mse")
    return model


class Matcher:
    """Learns each action's reward in `toy_envs.Match`."""

    def __init__(self):
        self.model, self.memory = table(), collections.deque(maxlen=1000)
        self.epsilon, self.decay = 1.0, 0.98

    def act(self, state):
        if random.random() < self.epsilon:
            return random.randrange(2)
        return int(self.model.predict(state[None]).argmax())

    def remember(self, state, action, reward):
        self.memory.append((state, action, reward))

    def replay(self):
        states, actions, rewards = map(np.array, zip(*random.sample(self.memory, 4), strict=True))
        values = self.model.predict(states)
        values[range(4), actions] = rewards
        self.epsilon *= self.decay
        return self.model.fit(states, values).history["loss"][0]

    def after_step(self, env):
        pass

    def after_episode(self, env):
        pass


def train(agent, env):
    while True:
        (state, _), is_over = env.reset(), False
        while not is_over:
            action = agent.act(state)
            following, reward, ended, cut, _ = env.step(action)
            agent.remember(state, action, reward)
            if len(agent.memory) >= 4:
                assert agent.replay() >= 0
            agent.after_step(env)
            state, is_over = following, ended or cut
        agent.after_episode(env)
