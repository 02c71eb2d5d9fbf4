"""The memory of 100,000 stacked Atari frames, then a few thousand steps of training on them.

Exits with 1 if the replay takes 0.9 GB.
"""

import sys
import tempfile

import ale_py
import gymnasium
import psutil

import keras_rl_parallel as krp

TRANSITIONS, LIMIT = 100_000, 0.9e9


def breakout() -> gymnasium.Env:
    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Breakout-v5", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


class Unrepeating(gymnasium.Env):
    """The worst case: a game often shows the same frame again, and that is stored once too."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), "uint8")
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: None = None) -> tuple:
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action: int) -> tuple:
        return self.np_random.integers(256, size=(84, 84), dtype="uint8"), 0.0, False, False, {}


def main() -> int:
    agent = krp.D3QN(
        lambda: gymnasium.wrappers.FrameStackObservation(Unrepeating(), 4),
        buffer_size=TRANSITIONS + 1000,  # The last observation of each episode takes a row too.
        updates_per_step=1e-4,
    )
    options = {"max_episode_steps": 200, "run_dir": None, "eval_every": None, "verbose": 0}
    agent.fit(200, **options)
    before = psutil.Process().memory_info().rss
    agent.fit(TRANSITIONS, **options)
    growth = psutil.Process().memory_info().rss - before
    print(f"{TRANSITIONS:,} transitions grew the process by {growth / 1e9:.2f} GB.")
    with tempfile.TemporaryDirectory() as folder:
        krp.D3QN(breakout).fit(4000, max_episode_steps=500, run_dir=folder)
        krp.load(f"{folder}/best.keras", breakout).evaluate(2, max_episode_steps=500)
    return int(growth >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
