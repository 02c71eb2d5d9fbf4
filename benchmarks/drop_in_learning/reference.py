"""The three DQNs as plain loops on CartPole, compiled but using nothing of this package."""

import collections
import math
import random

import gymnasium
import keras
import numpy as np
import tensorflow as tf

BATCH_SIZE = 32


def network(family: str) -> keras.Model:
    widths = {"pylessons": (512, 256, 64), "keon": (24, 24), "keras-rl": (16, 16, 16)}[family]
    start = {"kernel_initializer": "he_uniform" if family == "pylessons" else "glorot_uniform"}
    x = state = keras.Input((4,))
    for width in widths:
        x = keras.layers.Dense(width, "relu", **start)(x)
    q = keras.layers.Dense(2, **start)(x)
    if family == "pylessons":
        q = keras.layers.Dense(1, **start)(x) + q - keras.ops.mean(q, axis=1, keepdims=True)
    return keras.Model(state, q)


def train(family: str, steps: int, seed: int) -> list[int]:
    """Returns the lengths of the finished episodes."""
    online, target = network(family), network(family)
    target.set_weights(online.get_weights())
    rmsprop = keras.optimizers.RMSprop(0.00025, rho=0.95, epsilon=0.01)
    optimizer = rmsprop if family == "pylessons" else keras.optimizers.Adam(1e-3)
    optimizer.build(online.trainable_weights)
    gamma = 0.99 if family == "keras-rl" else 0.95

    def update(state, action, reward, after, goes_on):
        values = (online if family == "keon" else target)(after)
        choice = tf.argmax(online(after) if family == "pylessons" else values, axis=1)
        wanted = reward + gamma * goes_on * tf.reduce_sum(values * tf.one_hot(choice, 2), axis=1)
        with tf.GradientTape() as tape:
            q = tf.reduce_sum(online(state) * tf.one_hot(tf.cast(action, tf.int32), 2), axis=1)
            loss = tf.reduce_mean(tf.square(wanted - q)) / 2  # Also the MSE over two actions.
        optimizer.apply(tape.gradient(loss, online.trainable_weights))
        if family == "keras-rl":
            for own, theirs in zip(target.weights, online.weights, strict=True):
                own.assign(0.99 * own + 0.01 * theirs)

    def update_on_each(*batch):
        for number in tf.range(BATCH_SIZE):
            update(*(tf.gather(column, [number]) for column in batch))

    learn = tf.function(update_on_each if family == "keon" else update, jit_compile=True)
    q_values = tf.function(lambda state: online(state[None])[0], jit_compile=True)
    env = gymnasium.make("CartPole-v1", max_episode_steps=4000 if family == "pylessons" else 500)
    memory = collections.deque(maxlen=50_000 if family == "keras-rl" else 2000)
    state, lengths = env.reset(seed=seed)[0], [0]
    for step in range(1, steps + 1):
        action = choose(family, q_values(state).numpy(), step)
        after, reward, fell, cut, _ = env.step(action)
        penalty = {"pylessons": -100, "keon": -10, "keras-rl": reward}[family]
        memory.append((state, action, penalty if fell else reward, after, not fell))
        state, lengths[-1] = after, lengths[-1] + 1
        if fell or cut:
            state, lengths = env.reset()[0], [*lengths, 0]
            if family == "pylessons":
                target.set_weights(online.get_weights())
        if len(memory) > BATCH_SIZE:
            columns = zip(*random.sample(memory, BATCH_SIZE), strict=True)
            learn(*(np.array(column, np.float32) for column in columns))
    return lengths[:-1]


def choose(family: str, q: np.ndarray, step: int) -> int:
    if family == "keras-rl":
        return int(random.random() < 0.5 + 0.5 * math.tanh((q[1] - q[0]) / 2))
    decayed = 0.01 + 0.99 * math.exp(-0.0005 * step)
    epsilon = decayed if family == "pylessons" else max(0.01, 0.995 ** (step - BATCH_SIZE - 1))
    return random.randrange(2) if random.random() < epsilon else int(q.argmax())
