"""One row: PPO's steps a second in any library, over a window that begins after a few rounds."""

import functools
import importlib
import threading
import time

import gymnasium

from benchmarks.common import rows, workloads
from benchmarks.common.workloads import PPO_BATCH_SIZE, PPO_ENVS, PPO_EPOCHS, PPO_ROUND_STEPS

UNTIMED_STEPS, SECONDS = 10 * PPO_ROUND_STEPS, 6
marks: list[tuple[float, int]] = []


def is_over(steps: int) -> bool:
    """Call it with the steps that have been learned from."""
    if steps >= UNTIMED_STEPS:
        marks.append((time.monotonic(), steps))
    return bool(marks) and marks[-1][0] - marks[0][0] > SECONDS


def ours() -> None:
    import keras_rl_parallel as krp

    def watch() -> None:
        while not is_over(agent.history.updates * PPO_BATCH_SIZE // PPO_EPOCHS):
            time.sleep(0.05)
        agent.stop_training = True

    env, layout = "CartPole-v1", {"actors": 1, "envs_per_actor": PPO_ENVS}
    if given.get("is_vector"):
        env, layout = functools.partial(gymnasium.make_vec, env, PPO_ENVS), {}
    agent = krp.PPO(
        env,
        seed=given["seed"],
        rollout_steps=PPO_ROUND_STEPS,
        epochs=PPO_EPOCHS,
        batch_size=PPO_BATCH_SIZE,
    )
    threading.Thread(target=watch, daemon=True).start()
    agent.fit(10**7, **layout, eval_every=None, verbose=0)


def peer() -> None:
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Stopwatch(BaseCallback):
        def _on_rollout_start(self) -> None:
            self.goes_on = not is_over(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return self.goes_on

    torch.set_num_threads(given["threads"])
    importlib.import_module(given["library"]).PPO(
        "MlpPolicy",
        DummyVecEnv([functools.partial(workloads.make_env, "CartPole-v1")] * PPO_ENVS),
        seed=given["seed"],
        n_steps=PPO_ROUND_STEPS // PPO_ENVS,
        n_epochs=PPO_EPOCHS,
        batch_size=PPO_BATCH_SIZE,
    ).learn(10**9, callback=Stopwatch())


given = rows.inputs()
(peer if "library" in given else ours)()
(started_at, first), (ended_at, last) = marks[0], marks[-1]
rows.report({"steps_per_second": round((last - first) / (ended_at - started_at), 1)})
