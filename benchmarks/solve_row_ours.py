"""One row of time to solve: until an evaluation reaches the score, when its model is on disk."""

import importlib
import sys
import time

import rows
from tasks import EPISODES, TASKS

given = rows.inputs()
sys.path[:0] = given.get("checkout", [])  # Of another version, to compare with.
krp = importlib.import_module("keras_rl_parallel")
assert all(krp.__file__.startswith(folder) for folder in given.get("checkout", []))


class Solved(krp.callbacks.Callback):
    result: dict | None = None

    def on_evaluation_end(self, logs: dict) -> None:
        if logs["mean"] >= task.score and not self.result:
            assert (self.agent.history.run_dir / "best.keras").is_file()
            self.result = {"steps": logs["step"], "seconds": time.time() - given["launched_at"]}
            self.agent.stop_training = True


task = TASKS[given["env"]]
agent = getattr(krp, task.ours)(given["env"], seed=given["seed"], **given["settings"])
schedule = {"eval_every": task.eval_every, "eval_episodes": EPISODES}
agent.fit(task.steps, **schedule, callbacks=[watch := Solved()], verbose=0)
result = watch.result or {"steps": task.steps, "seconds": time.time() - given["launched_at"]}
rows.report(result | {"seconds": round(result["seconds"], 1), "is_solved": bool(watch.result)})
