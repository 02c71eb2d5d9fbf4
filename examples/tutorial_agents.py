"""Agents in the styles of the widespread tutorials. None of them knows of this package.

Run it to train the first of them on CartPole, accelerated and in four actors.
"""

import random
from collections import deque

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from keras import layers


def dense_network(inputs, outputs, activation=None, width=32):
    hidden = [layers.Dense(width, activation="relu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs, activation)])


class FitDQN:
    """Calls `predict` twice and `fit` once for each batch."""

    def __init__(self, state_size=4, action_size=2):
        self.action_size = action_size
        self.memory = deque(maxlen=5000)
        self.discount_factor, self.batch_size = 0.95, 32
        self.epsilon, self.epsilon_min, self.epsilon_decay = 1.0, 0.05, 0.998
        self.model = dense_network(state_size, action_size)
        self.model.compile(keras.optimizers.Adam(0.001), "mse")

    def act(self, state):
        if np.random.rand() < self.epsilon:
            return random.randrange(self.action_size)
        return int(np.argmax(self.model.predict(state[None], verbose=0)[0]))

    def remember(self, state, action, reward, next_state, done):
        self.memory.append((state, action, reward, next_state, done))

    def replay(self):
        self.fit(random.sample(self.memory, self.batch_size))
        if self.epsilon > self.epsilon_min:
            self.epsilon *= self.epsilon_decay

    def fit(self, batch):
        states, actions, rewards, following, done = map(np.array, zip(*batch, strict=True))
        values = self.model.predict(states, verbose=0)
        future = self.model.predict(following, verbose=0).max(axis=1)
        values[np.arange(len(batch)), actions] = rewards + self.discount_factor * future * ~done
        self.model.fit(states, values, epochs=1, verbose=0)


class SampleDQN(FitDQN):
    """Makes those three calls for each transition of a small batch."""

    def __init__(self):
        super().__init__()
        self.batch_size = 4

    def fit(self, batch):
        for transition in batch:
            super().fit([transition])


class BatchDQN:
    """Has a target network and calls `train_on_batch`. Its epsilon decays as it acts."""

    def __init__(self, state_size=4, action_size=2):
        self.action_size = action_size
        self.memory = deque(maxlen=20_000)
        self.gamma, self.batch_size, self.updates = 0.95, 32, 0
        self.epsilon, self.epsilon_min, self.epsilon_decay = 1.0, 0.05, 0.998
        self.model, self.target = self.build(state_size), self.build(state_size)
        self.model.compile(keras.optimizers.Adam(0.001), keras.losses.Huber())
        self.target.set_weights(self.model.get_weights())

    def build(self, state_size):
        return dense_network(state_size, self.action_size, width=64)

    def act(self, state):
        self.epsilon = max(self.epsilon_min, self.epsilon * self.epsilon_decay)
        if random.random() < self.epsilon:
            return random.randrange(self.action_size)
        return int(self.model.predict_on_batch(state[None]).argmax())

    def remember(self, *transition):
        self.memory.append(transition)

    def replay(self):
        batch = random.sample(self.memory, self.batch_size)
        states, actions, rewards, following, done = map(np.array, zip(*batch, strict=True))
        values = self.model.predict_on_batch(states)
        future = self.target.predict_on_batch(following).max(axis=1)
        values[np.arange(len(batch)), actions] = rewards + self.gamma * future * ~done
        self.updates += 1
        if self.updates % 50 == 0:
            self.target.set_weights(self.model.get_weights())
        return self.model.train_on_batch(states, values)


class ImageDQN(BatchDQN):
    """Convolutions over frames of bytes, trained by `fit`."""

    def build(self, frame_shape):
        frames = keras.Input(frame_shape)
        x = layers.Rescaling(1 / 255)(frames)
        x = layers.Conv2D(16, 4, strides=2, activation="relu")(x)
        x = layers.Conv2D(16, 3, activation="relu")(x)
        x = layers.Dense(64, activation="relu")(layers.Flatten()(x))
        return keras.Model(frames, layers.Dense(self.action_size)(x))

    def replay(self):
        batch = random.sample(self.memory, self.batch_size)
        frames, actions, rewards, following, done = map(np.array, zip(*batch, strict=True))
        values = self.model.predict(frames, verbose=0)
        future = self.target.predict(following, verbose=0).max(axis=1)
        values[np.arange(len(batch)), actions] = rewards + self.gamma * future * ~done
        self.model.fit(frames, values, batch_size=self.batch_size, shuffle=False, verbose=0)
        self.updates += 1
        if self.updates % 50 == 0:
            self.target.set_weights(self.model.get_weights())


class TapeDDPG:
    """Trains its actor and its critic under `GradientTape`s of its own."""

    def __init__(self, state_size=3, bound=2.0):
        self.bound, self.noise_std = bound, 0.2
        self.memory = deque(maxlen=50_000)
        self.gamma, self.tau, self.batch_size = 0.98, 0.01, 64
        self.actor, self.target_actor = (dense_network(state_size, 1, "tanh", 64) for _ in range(2))
        self.critic, self.target_critic = (self.build_critic(state_size) for _ in range(2))
        self.optimizers = {name: keras.optimizers.Adam(0.002) for name in ("actor", "critic")}
        self.move_targets(1.0)

    def build_critic(self, state_size):
        inputs = [keras.Input((state_size,)), keras.Input((1,))]
        values = dense_network(state_size + 1, 1, width=64)(layers.Concatenate()(inputs))
        return keras.Model(inputs, values)

    def act(self, state):
        action = self.actor(state[None]).numpy()[0] + np.random.normal(0, self.noise_std)
        return self.bound * np.clip(action, -1, 1)

    def remember(self, state, action, reward, next_state, done):
        self.memory.append((state, action / self.bound, [reward], next_state, [done]))

    def replay(self):
        columns = zip(*random.sample(self.memory, self.batch_size), strict=True)
        states, actions, rewards, following, done = (np.array(c, "float32") for c in columns)
        future = self.target_critic([tf.constant(following), self.target_actor(following)])
        targets = rewards + self.gamma * (1 - done) * future
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(targets - self.critic([states, actions])))
        self.descend("critic", tape, loss, self.critic.trainable_variables)
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(self.critic([tf.constant(states), self.actor(states)]))
        self.descend("actor", tape, loss, self.actor.trainable_variables)
        self.move_targets(self.tau)

    def descend(self, name, tape, loss, variables):
        gradients = tape.gradient(loss, variables)
        self.optimizers[name].apply_gradients(zip(gradients, variables, strict=True))

    def move_targets(self, tau):
        for target, model in ((self.target_actor, self.actor), (self.target_critic, self.critic)):
            pairs = zip(target.get_weights(), model.get_weights(), strict=True)
            target.set_weights([(1 - tau) * old + tau * new for old, new in pairs])


class A2C:
    """Learns from each whole episode, by a loss of its own with advantages as sample weights."""

    def __init__(self, state_size=4, action_size=2):
        self.action_size, self.gamma, self.entropy_weight = action_size, 0.97, 0.01
        self.states, self.actions, self.rewards = [], [], []
        self.actor = dense_network(state_size, action_size, "softmax")
        self.critic = dense_network(state_size, 1)
        self.actor.compile(keras.optimizers.Adam(0.003), self.actor_loss)
        self.critic.compile(keras.optimizers.Adam(0.01), "mse")

    def actor_loss(self, taken, probabilities):
        logs = keras.ops.log(probabilities + 1e-8)
        return keras.ops.sum((self.entropy_weight * probabilities - taken) * logs, axis=1)

    def act(self, state):
        probabilities = self.actor.predict(state[None], verbose=0)[0].astype(float)
        return np.random.choice(self.action_size, p=probabilities / probabilities.sum())

    def store(self, state, action, reward):
        self.states.append(state)
        self.actions.append(action)
        self.rewards.append(reward)

    def learn(self):
        returns, total = np.zeros(len(self.rewards)), 0.0
        for step in reversed(range(len(returns))):
            returns[step] = total = self.rewards[step] + self.gamma * total
        states, taken = np.array(self.states), np.eye(self.action_size)[self.actions]
        advantages = returns - self.critic.predict(states, verbose=0)[:, 0]
        self.actor.fit(states, taken, sample_weight=advantages, batch_size=512, verbose=0)
        self.critic.fit(states, returns, batch_size=512, verbose=0)
        self.states, self.actions, self.rewards = [], [], []


def train_from_replay(agent, env):
    """The loop of the DQNs and of DDPG."""
    for _ in range(10_000):
        (state, _), is_over = env.reset(), False
        while not is_over:
            action = agent.act(state)
            next_state, reward, terminated, truncated, _ = env.step(action)
            agent.remember(state, action, reward, next_state, terminated)
            if len(agent.memory) >= agent.batch_size:
                agent.replay()
            state, is_over = next_state, terminated or truncated


def train_from_episodes(agent, env):
    """The loop of A2C."""
    for _ in range(10_000):
        (state, _), is_over = env.reset(), False
        while not is_over:
            action = agent.act(state)
            next_state, reward, terminated, truncated, _ = env.step(action)
            agent.store(state, action, reward)
            state, is_over = next_state, terminated or truncated
        agent.learn()


class Catch(gym.Env):
    """A paddle at the foot of a frame of 16 by 16 must get under a falling ball."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(8), 4
        return self.frame(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, int(np.clip(self.paddle + action - 1, 0, 7))
        is_over = self.row == 7
        return self.frame(), float(is_over and self.paddle == self.column), is_over, False, {}

    def frame(self):
        cells = np.zeros((8, 8, 1), np.uint8)
        cells[self.row, self.column], cells[7, self.paddle] = 255, 128
        return cells.repeat(2, axis=0).repeat(2, axis=1)


# By name: what makes the agent, what makes its env, its loop, and its methods that learn.
AGENTS = {
    "fit_dqn": (FitDQN, "CartPole-v1", train_from_replay, ["remember", "replay"]),
    "sample_dqn": (SampleDQN, "CartPole-v1", train_from_replay, ["remember", "replay"]),
    "batch_dqn": (BatchDQN, "CartPole-v1", train_from_replay, ["remember", "replay"]),
    "image_dqn": (
        lambda: ImageDQN((16, 16, 1), 3),
        Catch,
        train_from_replay,
        ["remember", "replay"],
    ),
    "tape_ddpg": (TapeDDPG, "Pendulum-v1", train_from_replay, ["remember", "replay"]),
    "a2c": (A2C, "CartPole-v1", train_from_episodes, ["store", "learn"]),
}

if __name__ == "__main__":
    import keras_rl_parallel as krp

    krp.run_parallel(
        train_from_replay,
        FitDQN(),
        "CartPole-v1",
        learner_methods=["remember", "replay"],
        actors=4,
        episodes=60,
    )
