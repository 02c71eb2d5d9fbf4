"""One row of speed.py: keras_rl_parallel on the small workload, run folder and TensorBoard on."""

import time

import psutil
import rows
import workloads as small

import keras_rl_parallel as krp


class Stopwatch(krp.callbacks.Callback):
    def __init__(self, untimed_steps: float) -> None:
        self.untimed_steps = untimed_steps
        self.first_update_at: float | None = None
        self.start: tuple[float, int, int] | None = None
        self.actor_bytes = 0

    def on_episode_end(self, episode: int, logs: dict) -> None:
        if self.start:
            return
        history = self.agent.history
        if self.first_update_at is None and history.updates:
            self.first_update_at = time.time()
        if history.steps >= self.untimed_steps:
            actors = psutil.Process().children()
            self.actor_bytes = max((actor.memory_info().rss for actor in actors), default=0)
            self.start = (time.time(), history.steps, history.updates)


given = rows.inputs()
full = given.get("all_of_d3qn", False)
agent = krp.D3QN(
    small.ENV,
    seed=given["seed"],
    hidden=small.HIDDEN,
    batch_size=small.BATCH_SIZE,
    updates_per_step=small.UPDATES_PER_STEP,
    learning_rate=small.LEARNING_RATE,
    reward_scale=small.REWARD_SCALE,
    buffer_size=small.BUFFER_SIZE,
    warmup_steps=small.WARMUP_STEPS,
    target_update_interval=small.TARGET_INTERVAL_UPDATES,
    epsilon_end=small.EPSILON_END,
    epsilon_decay_steps=int(small.EPSILON_DECAY_SHARE * given["steps"]),
    double=full,
    dueling=full,
    prioritized=full,
    n_step=3 if full else 1,
)
watch = Stopwatch(small.UNTIMED_SHARE * given["steps"])
history = agent.fit(
    given["steps"],
    actors=given.get("actors", "auto"),
    eval_every=given.get("eval_every"),
    callbacks=[watch],
    verbose=0,
)
started_at, steps, updates = watch.start
seconds = time.time() - started_at
best = krp.load(history.run_dir / "best.keras", env=small.ENV)
rows.report(
    {
        "steps_per_second": round((history.steps - steps) / seconds),
        "updates_per_step": round((history.updates - updates) / (history.steps - steps), 4),
        "startup_seconds": round(watch.first_update_at - given["launched_at"], 2),
        "actor_megabytes": round(watch.actor_bytes / 1e6, 1),
        "peak_return": small.peak_return(history.history["episode_return"]),
        "score": best.evaluate(100, verbose=0).mean,
    }
)
