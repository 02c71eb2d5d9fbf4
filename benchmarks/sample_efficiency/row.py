"""One row: train, then score the saved best model on fresh episodes."""

import keras_rl_parallel as krp
from benchmarks.common import rows
from benchmarks.learning.tasks import FRESH_EPISODES, FRESH_SEED, maker, own_envs, score_of


class Scores(krp.callbacks.Callback):
    def on_evaluation_end(self, logs: dict) -> None:
        evaluations.append(score_of(given["env"], "usual", logs["returns"], logs["infos"]))


given, evaluations = rows.inputs(), list[float]()
env = (lambda: own_envs.Robot("hard")) if given["env"] == "Robot" else maker(given["env"])
teacher = given["teacher"] and getattr(own_envs, given["teacher"])
settings = {} if teacher else {"preset": "sample_efficient"}
agent = getattr(krp, given["algorithm"])(env, seed=given["seed"], **settings)
options = {"demonstrations": teacher, "demonstration_episodes": 30} if teacher else {}
history = agent.fit(given["steps"], run_dir="run", verbose=0, callbacks=[Scores()], **options)
fresh = {"episodes": FRESH_EPISODES, "seed": FRESH_SEED + FRESH_EPISODES * given["seed"]}
results = [krp.load("run/best.keras", env=env).evaluate(**fresh, verbose=0)]
results += [krp.evaluate(teacher, env, **fresh, verbose=0)] if teacher else []
score, *of_teacher = (score_of(given["env"], "usual", r.returns, r.infos) for r in results)
rows.report(
    {
        "score": score,
        "teachers_score": of_teacher[0] if teacher else None,
        "seconds": round(history.seconds, 1),
        "evaluations": [float(f"{each:.4g}") for each in evaluations],
    }
)
