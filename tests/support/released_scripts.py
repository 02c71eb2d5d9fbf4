"""Users' scripts, whose runs are in released/format-N/scripts/.

Run in a new folder with a release on the path, this writes those runs, and what the release
itself makes of them when it trains on.
"""

import functools
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import toy_envs

import keras_rl_parallel as krp

STATES = np.array([[-0.5, 0.3, 0.5], [0.5, 0.3, 0.5]])
CONTINUOUS = functools.partial(toy_envs.Slope, is_continuous=True)


def own_model():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dense(2, "relu")])


AGENTS = {
    "d3qn": lambda: krp.D3QN(toy_envs.Slope, seed=0, hidden=(8,)),
    "own": lambda: krp.D3QN(toy_envs.Slope, model=own_model(), seed=0, normalize_observations=True),
    "td3": lambda: krp.TD3(CONTINUOUS, seed=0, hidden=(8,)),
    "sac": lambda: krp.SAC(CONTINUOUS, seed=0, hidden=(8,)),
}


def train(agent, name, steps):
    quiet = {"eval_every": None, "keep_best": 0, "tensorboard": False, "verbose": 0}
    agent.fit(steps, actors=0, mode="sync", run_dir=f"scripts/{name}", resume=True, **quiet)


if __name__ == "__main__":
    expected = {}
    for name, make in AGENTS.items():
        train(make(), name, 200)
        shutil.copytree(f"scripts/{name}", f"kept/{name}", ignore=shutil.ignore_patterns("logs"))
        for steps in (240, 260):
            train(agent := make(), name, steps)
        expected[name] = agent.model(STATES).numpy().tolist()
    shutil.rmtree("scripts")
    Path("kept").rename("scripts")
    Path("scripts/expected.json").write_text(json.dumps(expected))
