"""One row. It times a window once every env is running."""

import functools
import time

from benchmarks.common import rows
from benchmarks.common.workloads import SMALL
from benchmarks.slow_envs.env import Slow, summed_pss_megabytes

WINDOW_SECONDS = 30


class Window:
    def __init__(self) -> None:
        self._start: tuple[float, int] | None = None

    def is_over(self, steps: int) -> bool:
        if self._start is None:
            self._start = time.monotonic(), steps
            print("timing", flush=True)
        seconds = time.monotonic() - self._start[0]
        if seconds >= WINDOW_SECONDS:
            rate = round((steps - self._start[1]) / seconds, 1)
            rows.report({"steps_per_second": rate, "megabytes": summed_pss_megabytes()})
            print("timed", flush=True)
        return seconds >= WINDOW_SECONDS


def ours(envs: int, cluster: str | None = None, is_ppo: bool = False) -> None:
    import keras_rl_parallel as krp

    window, seen = Window(), set()

    def is_over(logs: dict) -> bool:
        seen.add(logs["actor"])
        history = agent.history
        return len(seen) == envs and history.updates > 50 and window.is_over(history.steps)

    plain = {"double": False, "dueling": False, "prioritized": False, "n_step": 1}
    small = {"hidden": SMALL.hidden, "batch_size": SMALL.batch_size, "warmup_steps": 100}
    small["updates_per_step"] = SMALL.updates_per_step
    agent = krp.PPO(Slow) if is_ppo else krp.D3QN(Slow, **plain, **small)
    stop = krp.callbacks.StopOn(is_over, 1)
    agent.fit(100_000, actors=envs, eval_every=None, cluster=cluster, callbacks=[stop], verbose=0)


def peer(envs: int) -> None:
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.vec_env import SubprocVecEnv

    torch.set_num_threads(1)
    window, vector = Window(), SubprocVecEnv([Slow] * envs)
    model = DQN(
        "MlpPolicy",
        vector,
        policy_kwargs={"net_arch": SMALL.hidden},
        batch_size=SMALL.batch_size,
        buffer_size=SMALL.buffer_size,
        train_freq=1,
        gradient_steps=int(envs * SMALL.updates_per_step),
        learning_starts=100,
    )
    model.learn(
        100_000, lambda *_: not (model._n_updates > 4 and window.is_over(model.num_timesteps))
    )
    vector.close()


if __name__ == "__main__":
    given = rows.inputs()
    over_ray = functools.partial(ours, cluster="auto")
    runs = {"ours": ours, "ray": over_ray, "stable_baselines3": peer}
    runs["our PPO"] = functools.partial(ours, is_ppo=True)
    runs[given["library"]](given["envs"])
