"""One row. CartPole's score is the best mean of 10 episodes in a row."""

import contextlib
import io

import gymnasium
import keras
import numpy as np

from benchmarks.common import rows
from benchmarks.drop_in_learning import reference
from keras_rl_parallel.compat import keon, pylessons
from keras_rl_parallel.compat.rl.agents import CEMAgent, DDPGAgent, DQNAgent, NAFAgent, SARSAAgent
from keras_rl_parallel.compat.rl.core import Agent, Processor
from keras_rl_parallel.compat.rl.memory import EpisodeParameterMemory, SequentialMemory
from keras_rl_parallel.compat.rl.policy import BoltzmannQPolicy
from keras_rl_parallel.compat.rl.random import OrnsteinUhlenbeckProcess


class OutOfSteps(Exception):
    pass


def seeded_env(name: str) -> gymnasium.Env:
    env = gymnasium.make(name)
    env.reset(seed=given["seed"])
    return env


def dense(x: keras.KerasTensor, width: int, outputs: int) -> keras.KerasTensor:
    for _ in range(3):
        x = keras.layers.Dense(width, "relu")(x)
    return keras.layers.Dense(outputs)(x)


def run_pylessons() -> list[int]:
    class Limited(pylessons.DQNAgent):
        def act(self, state: np.ndarray, decay_step: int) -> tuple[int, float]:
            if decay_step > given["steps"]:
                raise OutOfSteps
            return super().act(state, decay_step)

    agent = Limited("CartPole-v1")
    agent.env.seed(given["seed"])
    with contextlib.suppress(OutOfSteps), contextlib.redirect_stdout(io.StringIO()):
        agent.run()
    return agent.scores


def run_keon() -> list[int]:
    env, agent, lengths = seeded_env("CartPole-v1"), keon.DQNAgent(4, 2), [0]
    state = env.reset()[0][None]
    for _ in range(given["steps"]):
        action = agent.act(state)
        observation, reward, fell, cut, _ = env.step(action)
        agent.memorize(state, action, -10 if fell else reward, observation[None], fell)
        state, lengths[-1] = observation[None], lengths[-1] + 1
        if fell or cut:
            state, lengths = env.reset()[0][None], [*lengths, 0]
        if len(agent.memory) > 32:
            agent.replay(32)
    return lengths[:-1]


def run_keras_rl() -> list[int]:
    state = keras.Input((1, 4))
    agent = DQNAgent(
        keras.Model(state, dense(keras.layers.Flatten()(state), 16, 2)),
        nb_actions=2,
        memory=SequentialMemory(50_000, window_length=1),
        policy=BoltzmannQPolicy(),
        nb_steps_warmup=10,
        target_model_update=0.01,
    )
    agent.compile(keras.optimizers.Adam(1e-3))
    history = agent.fit(seeded_env("CartPole-v1"), given["steps"], verbose=0)
    return history.history["nb_episode_steps"]


def new_ddpg() -> Agent:
    state, action = keras.Input((1, 3)), keras.Input((1,))
    flat = keras.layers.Flatten()(state)
    agent = DDPGAgent(
        1,
        keras.Model(state, dense(flat, 16, 1)),
        keras.Model([action, state], dense(keras.layers.Concatenate()([action, flat]), 32, 1)),
        action,
        SequentialMemory(100_000, window_length=1),
        nb_steps_warmup_critic=100,
        nb_steps_warmup_actor=100,
        random_process=OrnsteinUhlenbeckProcess(theta=0.15, sigma=0.3),
    )
    agent.compile(keras.optimizers.Adam(1e-3, clipnorm=1.0))
    return agent


def new_sarsa() -> Agent:
    state = keras.Input((1, 4))
    model = keras.Model(state, dense(keras.layers.Flatten()(state), 16, 2))
    agent = SARSAAgent(model, 2, BoltzmannQPolicy())
    agent.compile(keras.optimizers.Adam(1e-3))
    return agent


def new_cem() -> Agent:
    layers = [keras.Input((1, 4)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")]
    memory = EpisodeParameterMemory(1000, window_length=1)
    agent = CEMAgent(keras.Sequential(layers), 2, memory, nb_steps_warmup=2000)
    agent.compile()
    return agent


class SmallerRewards(Processor):
    def process_reward(self, reward: float) -> float:
        return reward / 100


def new_naf() -> Agent:
    def of_state() -> keras.Model:
        state = keras.Input((1, 3))
        return keras.Model(state, dense(keras.layers.Flatten()(state), 16, 1))

    state, action = keras.Input((1, 3)), keras.Input((1,))
    both = keras.layers.Concatenate()([action, keras.layers.Flatten()(state)])
    agent = NAFAgent(
        of_state(),
        keras.Model([action, state], dense(both, 32, 1)),
        of_state(),
        OrnsteinUhlenbeckProcess(theta=0.15, sigma=0.3),
        nb_actions=1,
        memory=SequentialMemory(100_000, window_length=1),
        nb_steps_warmup=100,
        target_model_update=1e-3,
        processor=SmallerRewards(),
    )
    agent.compile(keras.optimizers.Adam(1e-3, clipnorm=1.0))
    return agent


def tested(agent: Agent, name: str) -> float:
    """The mean of 50 test episodes after training, in the env's own rewards."""
    agent.fit(env := seeded_env(name), given["steps"], verbose=0)
    agent.processor = None
    return float(np.mean(agent.test(env, 50, visualize=False, verbose=0).history["episode_reward"]))


given = rows.inputs()
keras.utils.set_random_seed(given["seed"])
makers = {"DDPG": new_ddpg, "SARSA": new_sarsa, "CEM": new_cem, "NAF": new_naf}
if given["family"] in makers:
    rows.report({"score": tested(makers[given["family"]](), given["env"])})
else:
    ours = {"pylessons": run_pylessons, "keon": run_keon, "keras-rl": run_keras_rl}
    lengths = (
        ours[given["family"]]()
        if given["side"] == "ours"
        else reference.train(given["family"], given["steps"], given["seed"])
    )
    rows.report({"score": float(np.convolve(lengths, np.ones(10) / 10, "valid").max())})
