"""One row: the time to import TensorFlow, or to a first step and update."""

import importlib
import time
from pathlib import Path

from benchmarks.common import rows

given = rows.inputs()
if given["what"] == "import":
    importlib.import_module("tensorflow")
    rows.report({"import": round(time.time() - given["launched_at"], 2)})
else:
    from gymnasium.envs.classic_control import CartPoleEnv

    import keras_rl_parallel as krp
    from keras_rl_parallel.callbacks.base import BuiltInCallback

    class Stamping(CartPoleEnv):
        def step(self, action: int) -> tuple:
            if not Path("stepped").exists():
                Path("stepped").write_text(str(time.time()))
            self.step = super().step
            return self.step(action)

    class FirstUpdate(BuiltInCallback):
        at = 0.0

        def on_episode_end(self, *_: object) -> None:
            if self.agent.history.updates and not self.at:
                self.at, self.agent.stop_training = time.time(), True

        on_progress = on_episode_end

    krp.D3QN(Stamping).fit(
        100_000, max_episode_steps=500, callbacks=[first := FirstUpdate()], verbose=0
    )
    times = {"step": float(Path("stepped").read_text()), "update": first.at}
    rows.report({name: round(at - given["launched_at"], 2) for name, at in times.items()})
