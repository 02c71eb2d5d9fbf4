"""One row of time to solve: until an evaluation reaches the score, when its model is on disk."""

import time

import keras_rl_parallel as krp
from benchmarks.common import rows
from benchmarks.speed.zoo_settings import EPISODES, TASKS

given = rows.inputs()
assert krp.__file__.startswith(given.get("checkout", ""))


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
