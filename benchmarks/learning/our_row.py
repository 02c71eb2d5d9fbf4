"""One row: train, then score the saved best model on fresh episodes."""

import keras_rl_parallel as krp
from benchmarks.common import rows
from benchmarks.learning.tasks import FRESH_EPISODES, FRESH_SEED, maker, score_of

given = rows.inputs()
env = maker(given["env"], given["units"])
agent = getattr(krp, given["algorithm"])(env, seed=given["seed"], **given["settings"])
history = agent.fit(given["steps"], run_dir="run", verbose=0)
best = krp.load("run/best.keras", env=env)
result = best.evaluate(FRESH_EPISODES, seed=FRESH_SEED + FRESH_EPISODES * given["seed"], verbose=0)
rows.report(
    {
        "score": score_of(given["env"], given["units"], result.returns, result.infos),
        "best_step": best.history.steps,
        "seconds": round(history.seconds, 1),
        "verdict": history.verdict,
        "evaluations": [float(f"{logs['mean']:.4g}") for logs in history.evaluations],
    }
)
