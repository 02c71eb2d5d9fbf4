"""An algorithm from outside the package, in actors, in a sweep and from the shell."""

import csv
import shutil
from pathlib import Path

from helpers import ROOT, run_python, write

KRP = "-m", "keras_rl_parallel"


def test_it_trains_resumes_and_is_evaluated_from_the_shell():
    shutil.copy(ROOT / "tests/released/qrdqn.py", ".")
    train = *KRP, "train", "toy_envs:Match", "--import", "qrdqn.py", "--run-dir", "run", "--resume"
    assert "--import" in run_python(*KRP, "train", "toy_envs:Match", "--algorithm", "qrdqn").stderr
    first = run_python(*train, "--algorithm", "qrdqn", "--quantiles", 4, "--steps", 600)
    assert first.returncode == 0, first.stderr
    assert "Training QRDQN" in run_python(*train, "--steps", 1200).stdout
    evaluate = *KRP, "evaluate", "run", "--env", "toy_envs:Match"
    assert "not registered" in run_python(*evaluate).stderr
    assert "5" in run_python(*evaluate, "--import", "qrdqn.py").stdout.splitlines()[-1].split()


def test_one_that_is_defined_in_the_running_script_sweeps():
    source = (ROOT / "tests/released/qrdqn.py").read_text().partition("if __name__")[0]
    sweep = """
import toy_envs
space = {"learning_rate": [1e-9, 1e-2], "quantiles": [4], "hidden": [(16,)], "gamma": [0.3]}
result = krp.sweep([QRDQN], [toy_envs.Recall], space=space, steps=1500, seeds=1, run_dir="sweep")
print(type(best := result.best()).__name__, best.evaluate(2, verbose=0).mean)
"""
    done = run_python(write("script.py", source + sweep))
    assert done.stdout.endswith("QRDQN 6.0\n"), done.stdout + done.stderr
    with Path("sweep/leaderboard.csv").open(newline="") as file:
        assert [row["learning_rate"] for row in csv.DictReader(file)] == ["0.01", "1e-09"]
