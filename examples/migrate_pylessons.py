"""A PyLessons subclass with its own `run`, on a slow env. The import and the last call are new.

python examples/migrate_pylessons.py [ACTORS]
"""

import sys
import time

import gymnasium
import numpy as np

from keras_rl_parallel.compat.pylessons import DQNAgent


class Lamps:
    """An env with the old API: one of three rows of lamps is lit, and its switch pays 1."""

    observation_space = gymnasium.spaces.Box(-9, 9, (24,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self):
        self.presses = 0
        return self.light()

    def light(self):
        self.lit = np.random.randint(3)
        return np.repeat(np.eye(3)[self.lit], 8) + np.random.normal(0, 0.5, 24)

    def step(self, command):
        switch, is_slow = command
        time.sleep(0.02 * is_slow)
        self.presses += 1
        reward = float(switch == self.lit)
        return self.light(), reward, self.presses == 20, {}


gymnasium.register("Lamps-v0", Lamps)


class LampAgent(DQNAgent):
    def __init__(self, env_name):
        super().__init__(env_name)
        self.EPISODES = 96
        self.epsilon_decay = 0.003
        self.gamma = 0.5
        self.is_slow = True

    def standardized(self, observation):
        state = np.reshape(observation, (1, 24))
        return (state - state.mean()) / state.std()

    def run(self):
        decay_step = 0
        for e in range(self.EPISODES):
            state, done, score = self.standardized(self.env.reset()), False, 0
            while not done:
                decay_step += 1
                action, chance = self.act(state, decay_step)
                observation, reward, done, _ = self.env.step([action, self.is_slow])
                next_state = self.standardized(observation)
                self.remember(state, action, reward, next_state, done)
                state, score = next_state, score + reward
                if done:
                    self.update_target_model()
                    average = self.PlotModel(score, e)
                    print(f"episode {e}: score {score}, average {average}, epsilon {chance:.2}")
                self.replay(done)
        self.save("lamps.h5")


if __name__ == "__main__":
    agent = LampAgent("Lamps-v0")
    agent.run_parallel(actors=int(sys.argv[1]) if sys.argv[1:] else 8)  # Was: agent.run()
    print(f"Last 10 episodes, out of 20: {np.mean(agent.scores[-10:]):.1f}")
