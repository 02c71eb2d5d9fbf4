"""One row: a peer on a task, evaluated as we are, on a batch of envs with our seeds."""

import importlib
import math
import time

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.common import rows
from benchmarks.common.workloads import make_env
from benchmarks.speed.zoo_settings import EPISODES, FIRST_SEED, TASKS


class Solved(BaseCallback):
    is_solved = False

    def _on_step(self) -> bool:
        if self.num_timesteps % task.eval_every == 0 and self._evaluate() >= task.score:
            self.model.save("best")
            self.is_solved = True
        is_late = time.time() - given["launched_at"] > given.get("most_seconds", math.inf)
        return not (self.is_solved or is_late)

    def _evaluate(self) -> float:
        playing = {env: env.reset(seed=FIRST_SEED + n)[0] for n, env in enumerate(evaluation_envs)}
        total, batch = 0.0, np.array(list(playing.values()))
        while playing:
            batch[: len(playing)] = list(playing.values())  # One shape, or SBX compiles for each.
            for env, action in zip(
                list(playing), self.model.predict(batch, deterministic=True)[0], strict=False
            ):
                playing[env], reward, *ends, _ = env.step(action)
                total += reward
                if any(ends):
                    del playing[env]
        return total / EPISODES


given = rows.inputs()
task = TASKS[given["env"]]
evaluation_envs = [make_env(given["env"]) for _ in range(EPISODES)]
algorithm = getattr(importlib.import_module(given["library"]), task.theirs)
model = algorithm("MlpPolicy", make_env(given["env"]), seed=given["seed"], **task.published)
model.learn(task.steps, callback=(watch := Solved()))
rows.report(
    {
        "steps": min(model.num_timesteps, task.steps),
        "seconds": round(time.time() - given["launched_at"], 1),
        "is_solved": watch.is_solved,
    }
)
