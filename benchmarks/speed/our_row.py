"""One row: a workload with our run folder, checkpoints and TensorBoard on."""

import atexit
import subprocess
import sys
import threading
import time

import psutil

from benchmarks.common import rows, workloads
from benchmarks.speed.agent import agent_for, default_agent


def note_start() -> None:
    """Waits for the untimed steps. It uses only public names, so it runs on any release."""
    while not agent.history.updates:
        time.sleep(0.02)
    actors = psutil.Process().children()
    for _ in range(given.get("busy_processes", 0)):
        atexit.register(subprocess.Popen([sys.executable, "-S", "-c", "while 1: pass"]).kill)
    while agent.history.steps < untimed_steps:
        time.sleep(0.02)
    sizes = [actor.memory_info().rss for actor in actors if actor.is_running()]
    start.extend([time.time(), time.process_time(), agent.history.steps, agent.history.updates])
    start.append(max(sizes, default=0))


def storage_bytes() -> int:
    if "checkout" in given:
        return 0
    from keras_rl_parallel.agents.agent import run_of

    run = run_of(agent)
    return run.buffer.storage.rows * run.buffer.storage.row_bytes(run.algorithm.spaces)


given = rows.inputs()
if "cores" in given:
    psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[: given["cores"]])
if given.get("after_a_small_agent"):
    agent_for(workloads.SMALL, given["seed"]).fit(2000, actors=0, eval_every=None, verbose=0)
if given["workload"] in workloads.DEFAULTS:
    agent = default_agent(given["workload"], given["seed"], learner=given["learner"])
    warmup, steps = 1000, int(workloads.DEFAULTS[given["workload"]][2] * given.get("share", 1))
else:
    work = workloads.WORKLOADS[given["workload"]]
    if rows_to_fill := given.get("replay"):
        work = work._replace(buffer_size=rows_to_fill, warmup_steps=rows_to_fill)
    agent = agent_for(work, given["seed"], given.get("all_of_d3qn", False))
    warmup, steps = work.warmup_steps, work.steps
untimed_steps, start = warmup + workloads.UNTIMED_SHARE * steps, []
threading.Thread(target=note_start, daemon=True).start()
history = agent.fit(
    warmup + steps,
    actors=given.get("actors", "auto"),
    eval_every=None,
    verbose=0,
)
# The time runs until the last checkpoint is written. Updates count too, as steps may lead them.
started_at, cpu, steps, updates, actor_bytes = start
seconds, cpu = time.time() - started_at, time.process_time() - cpu
steps = min(history.steps - steps, (history.updates - updates) / agent.config.updates_per_step)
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
