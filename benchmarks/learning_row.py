"""One row of learning.py: train, then score the saved best model on fresh episodes."""

import importlib

import rows

import keras_rl_parallel as krp

# Apart from the seeds that training and model selection use.
FRESH_SEED = 2_000_000_000

given = rows.inputs()
if given["env"].startswith("MinAtar"):
    importlib.import_module("minatar.gym").register_envs()
agent = getattr(krp, given["algorithm"])(given["env"], seed=given["seed"], **given["settings"])
history = agent.fit(given["steps"], run_dir="run", verbose=0)
best = krp.load("run/best.keras", env=given["env"])
result = best.evaluate(100, seed=FRESH_SEED + 100 * given["seed"], verbose=0)
rows.report(
    {
        "score": round(result.mean, 1),
        "best_step": best.history.steps,
        "seconds": round(history.seconds, 1),
        "evaluations": [round(logs["mean"]) for logs in history.evaluations],
    }
)
