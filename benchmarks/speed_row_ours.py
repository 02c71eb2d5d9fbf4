"""One row of speed.py: a workload with our run folder, checkpoints and TensorBoard on."""

import time

import psutil
import rows
import workloads
from speed_agent import agent_for

from keras_rl_parallel.callbacks.base import BuiltIn, Progress


class Stopwatch(BuiltIn):
    """It runs until the last checkpoint is written. Updates are counted too, as steps may lead."""

    start: tuple[float, float, int, int] | None = None
    actor_bytes = 0

    def _on_progress(self, progress: Progress) -> None:
        history = self.agent.history
        if not self.start and history.steps >= untimed_steps and history.updates:
            actors = psutil.Process().children()
            self.actor_bytes = max((actor.memory_info().rss for actor in actors), default=0)
            self.start = time.time(), time.process_time(), history.steps, history.updates


given = rows.inputs()
work = workloads.WORKLOADS[given["workload"]]
if rows_to_fill := given.get("replay"):
    work = work._replace(buffer_size=rows_to_fill, warmup_steps=rows_to_fill)
untimed_steps = work.warmup_steps + workloads.UNTIMED_SHARE * work.steps
agent, watch = agent_for(work, given["seed"], given.get("all_of_d3qn", False)), Stopwatch()
history = agent.fit(
    work.warmup_steps + work.steps,
    actors=given.get("actors", "auto"),
    eval_every=None,
    callbacks=[watch],
    verbose=0,
)
started_at, cpu, steps, updates = watch.start
seconds, cpu = time.time() - started_at, time.process_time() - cpu
steps = min(history.steps - steps, (history.updates - updates) / work.updates_per_step)
storage = agent._experience[0].storage
stored = storage.rows * storage.row_bytes(agent._spaces)
rows.report(
    {
        "steps_per_second": round(steps / seconds, 1),
        "cpu_microseconds_per_step": round(1e6 * cpu / steps, 1),
        "megabytes_beside_storage": round((psutil.Process().memory_info().rss - stored) / 1e6),
        "actor_megabytes": round(watch.actor_bytes / 1e6, 1),
        "busy": {part: round(share, 2) for part, share in history.busy.items()},
    }
)
