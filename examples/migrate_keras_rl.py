"""A keras-rl script, on Keras 3 and Gymnasium.

python examples/migrate_keras_rl.py [STEPS]
"""

import sys

import gymnasium
import keras

from keras_rl_parallel.compat.rl.agents import DQNAgent
from keras_rl_parallel.compat.rl.memory import SequentialMemory
from keras_rl_parallel.compat.rl.policy import BoltzmannQPolicy

env = gymnasium.make("CartPole-v1")
model = keras.Sequential([keras.Input((1, *env.observation_space.shape)), keras.layers.Flatten()])
for _ in range(3):
    model.add(keras.layers.Dense(16, activation="relu"))
model.add(keras.layers.Dense(int(env.action_space.n)))

agent = DQNAgent(
    model,
    nb_actions=env.action_space.n,
    memory=SequentialMemory(50_000, window_length=1),
    policy=BoltzmannQPolicy(),
    nb_steps_warmup=100,
    target_model_update=0.01,
)
agent.compile(keras.optimizers.Adam(learning_rate=1e-3), metrics=["mae"])
# Without `actors`, it trains in this process, as it did.
agent.fit(env, nb_steps=int(sys.argv[1]) if sys.argv[1:] else 30_000, actors=2)
agent.save_weights("cartpole.h5f", overwrite=True)
agent.test(env, nb_episodes=3)
