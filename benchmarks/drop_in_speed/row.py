"""One row. Every row runs the example's `run`, unchanged."""

import contextlib
import io
import random
import sys
import time

import numpy as np

from benchmarks.common import rows

sys.path.append(str(rows.ROOT / "examples"))
import keras
from migrate_pylessons import LampAgent

import keras_rl_parallel as krp
from keras_rl_parallel.compat.pylessons import OurModel

STEPS_PER_EPISODE = 20


class PlainKeras(LampAgent):
    """The same double DQN on Keras's own calls. It draws no picture."""

    def __init__(self, env_name: str) -> None:
        super().__init__(env_name)
        self.steps: list[tuple] = []
        self.online, self.target = (OurModel((24,), 3, True) for _ in range(2))

    def act(self, state: np.ndarray, decay_step: int) -> tuple[int, float]:
        chance = 0.01 + 0.99 * np.exp(-self.epsilon_decay * decay_step)
        if random.random() < chance:
            return random.randrange(3), chance
        return int(self.online.predict(state, verbose=0).argmax()), chance

    def remember(self, *step: object) -> None:
        self.steps.append(step)

    def replay(self, done: bool) -> None:
        if len(self.steps) >= 32:
            state, action, reward, after, ended = map(
                np.array, zip(*random.sample(self.steps, 32), strict=True)
            )
            q, each = self.online.predict(state[:, 0], verbose=0), np.arange(32)
            choice = self.online.predict(after[:, 0], verbose=0).argmax(axis=1)
            value = self.target.predict(after[:, 0], verbose=0)[each, choice]
            q[each, action] = reward + self.gamma * value * ~ended
            self.online.fit(state[:, 0], q, batch_size=32, verbose=0)

    def update_target_model(self) -> None:
        self.target.set_weights(self.online.get_weights())

    def PlotModel(self, score: float, episode: int) -> str:
        self.scores.append(score)
        return ""

    def save(self, name: str) -> None:
        pass


class TimedList(list):
    def append(self, score: float) -> None:
        super().append(score)
        ends.append(time.perf_counter())


given, ends = rows.inputs(), []
keras.utils.set_random_seed(given["seed"])
agent = (PlainKeras if given["way"] == "keras" else LampAgent)("Lamps-v0")
agent.EPISODES, agent.is_slow = given["episodes"], given.get("is_slow", False)
started = time.perf_counter()
if given["way"] == "parallel":

    class Clock(krp.callbacks.Callback):
        def on_episode_end(self, episode: int, logs: dict) -> None:
            ends.append(time.perf_counter())

    agent.run_parallel(actors=8, callbacks=[Clock()], verbose=0)
else:
    agent.scores = TimedList()
    with contextlib.redirect_stdout(io.StringIO()):
        agent.run()
seconds = time.perf_counter() - started
first = max(2, len(ends) // 5) - 1  # Timed over the last four fifths, when all is compiled.
rows.report(
    {
        "rate": STEPS_PER_EPISODE * (len(ends) - 1 - first) / (ends[-1] - ends[first]),
        "whole_rate": STEPS_PER_EPISODE * len(ends) / seconds,
        "score": float(np.mean(agent.scores[:96])) if len(ends) >= 96 else None,
    }
)
