"""Writes the run, the sweep and the models of released/format-N/ into the working folder.

Run it in the environment of `make test-oldest`, as an older Keras cannot read a newer one's files.
"""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import toy_envs

import keras_rl_parallel as krp
from keras_rl_parallel.compat.keon import DQNAgent

CUES = np.eye(2, dtype=np.float32)


def sweep():
    agents = {"small": functools.partial(krp.D3QN, hidden=(8,), learning_rate=0.01)}
    options = {"space": {"gamma": [0.0, 0.3]}, "seeds": 1, "steps": 300, "parallel": 1}
    return krp.sweep(agents, [toy_envs.Match], run_dir="sweep", resume=True, verbose=0, **options)


if __name__ == "__main__":
    agent = krp.D3QN(toy_envs.Match, hidden=(8,), seed=0, learning_rate=0.01, gamma=0.3)
    history = agent.fit(300, actors=0, run_dir="run", eval_every=100, keep_best=2, verbose=0)
    (sac := krp.SAC(toy_envs.Aim, hidden=(8,), seed=0)).fit(100, run_dir=None, verbose=0)
    for name in ("sac.keras", "sac.h5"):
        sac.save(name)
    (drop_in := DQNAgent(2, 2)).save("drop_in.h5")
    expected = {
        "run": {
            "q": agent.model(CUES).numpy().tolist(),
            "returns": history.history["episode_return"],
            "updates": history.updates,
        },
        "sac": sac.predict(CUES).tolist(),
        "drop_in": drop_in.model(CUES).numpy().tolist(),
        "sweep": [[row["settings"], row["score"]] for row in sweep().leaderboard],
    }
    Path("expected.json").write_text(json.dumps(expected))

    # Leave out the views, and whatever names this machine.
    for pattern in ("logs", "tensorboard", "hparams", "report.html", "study.db", "leaderboard.csv"):
        for path in list(Path().rglob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in Path().rglob("config.json"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
