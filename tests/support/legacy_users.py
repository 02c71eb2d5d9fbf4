"""Programs as the users of the older classes write them. Importing it loads no TensorFlow."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from keras_rl_parallel.compat.pylessons import DQNAgent


class Signals:
    """Old API. It takes [action, flag], and pays 1 for naming the higher half of 24 numbers."""

    observation_space = spaces.Box(-9, 9, (24,))
    action_space = spaces.Discrete(2)

    def __init__(self, seconds=0.0, length=5):
        self.seconds, self.length = seconds, length

    def reset(self):
        self.steps = 0
        return self.observe()

    def observe(self):
        self.side = np.random.randint(2)
        return np.repeat([1 - self.side, self.side], 12) + 0.1 * np.random.normal(size=24)

    def step(self, command):
        action, _ = command
        time.sleep(self.seconds)
        self.steps += 1
        reward = float(action == self.side)
        return self.observe(), reward, self.steps == self.length, {"pid": os.getpid()}


gymnasium.register("Signals-v0", Signals)


class Typical(DQNAgent):
    def standardize(self, state):
        state = np.reshape(state, (1, 24))
        return (state - state.mean()) / state.std()

    def after_step(self, episode, step):
        pass

    def run(self):
        decay_step = 0
        for e in range(self.EPISODES):
            state, done, i = self.standardize(self.env.reset()), False, 0
            while not done:
                decay_step += 1
                action, explore = self.act(state, decay_step)
                next_state, reward, done, _ = self.env.step([action, True])
                next_state = self.standardize(next_state)
                self.remember(state, action, reward, next_state, done)
                state, i = next_state, i + reward
                self.after_step(e, decay_step)
                if done:
                    self.update_target_model()
                    average = self.PlotModel(i, e)
                    print(f"episode: {e}/{self.EPISODES}, e: {explore:.2}, average: {average}")
                self.replay(done)
        self.save("final.h5")


class Watched(Typical):
    note = "class"

    def after_step(self, episode, step):
        with Path(f"{os.getpid()}.log").open("a") as log:
            entry = [
                self.EPISODES,
                self.note,
                "tensorflow" in sys.modules,
                self._explore_probability,
            ]
            print(json.dumps(entry), file=log)


class Fragile(Typical):
    def after_step(self, episode, step):
        if step == 13 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 17:
            raise OSError("The simulator went away.")


class Mistaken(Typical):
    def after_step(self, episode, step):
        return 1 / (step - 3)


class Connected(Typical):
    def __init__(self, env_name):
        super().__init__(env_name)
        self.lock, self.plotted = threading.Lock(), []

    def after_step(self, episode, step):
        with self.lock:
            assert self.model.predict(np.zeros((1, 24)), verbose=0).shape == (1, 2)

    def PlotModel(self, score, episode):
        self.plotted.append(episode)
        return super().PlotModel(score, episode)


class Freezing(Typical):
    def after_step(self, episode, step):
        if step == 7 and not Path("froze").exists():
            Path("froze").touch()
            time.sleep(1000)
