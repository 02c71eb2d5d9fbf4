"""One row: a workload with our run folder, checkpoints and TensorBoard on."""

import threading
import time

import psutil

from benchmarks.common import rows, workloads
from benchmarks.speed.agent import agent_for


def note_start() -> None:
    """Waits for the untimed steps. It uses only public names, so it runs on any release."""
    while agent.history.steps < untimed_steps or not agent.history.updates:
        time.sleep(0.02)
    sizes = [actor.memory_info().rss for actor in psutil.Process().children()]
    start.extend([time.time(), time.process_time(), agent.history.steps, agent.history.updates])
    start.append(max(sizes, default=0))


def storage_bytes() -> int:
    if "checkout" in given:
        return 0
    from keras_rl_parallel.agents.agent import run_of

    run = run_of(agent)
    return run.buffer.storage.rows * run.buffer.storage.row_bytes(run.algorithm.spaces)


given = rows.inputs()
work = workloads.WORKLOADS[given["workload"]]
if rows_to_fill := given.get("replay"):
    work = work._replace(buffer_size=rows_to_fill, warmup_steps=rows_to_fill)
untimed_steps = work.warmup_steps + workloads.UNTIMED_SHARE * work.steps
agent, start = agent_for(work, given["seed"], given.get("all_of_d3qn", False)), []
threading.Thread(target=note_start, daemon=True).start()
history = agent.fit(
    work.warmup_steps + work.steps,
    actors=given.get("actors", "auto"),
    eval_every=None,
    verbose=0,
)
# The time runs until the last checkpoint is written. Updates count too, as steps may lead them.
started_at, cpu, steps, updates, actor_bytes = start
seconds, cpu = time.time() - started_at, time.process_time() - cpu
steps = min(history.steps - steps, (history.updates - updates) / work.updates_per_step)
stored = storage_bytes()
rows.report(
    {
        "steps_per_second": round(steps / seconds, 1),
        "cpu_microseconds_per_step": round(1e6 * cpu / steps, 1),
        "megabytes_beside_storage": round((psutil.Process().memory_info().rss - stored) / 1e6),
        "actor_megabytes": round(actor_bytes / 1e6, 1),
        "busy": {part: round(share, 2) for part, share in history.busy.items()},
    }
)
