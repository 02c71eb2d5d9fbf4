import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_python, write

SCRIPT = """
    import fcntl, os, warnings
    import pytest, toy_envs
    import keras_rl_parallel as krp
    from keras_rl_parallel.compat.keon import DQNAgent

    os.mkdir("bare-mount")
    with pytest.raises(OSError), open("bare-mount/a", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
    with pytest.raises(OSError):
        os.symlink("a", "bare-mount/b")

    warnings.filterwarnings("error", ".*(Could not|could not|goes on without)")
    for steps in (200, 300):
        agent = krp.D3QN(toy_envs.Match, hidden=(8,))
        best = krp.callbacks.BestModels(format="h5")
        history = agent.fit(steps, run_dir="bare-mount/run", resume=True, callbacks=[best])
    assert (history.steps, len(history.evaluations)) == (300, 2)
    for name in ("bare-mount/a.keras", "bare-mount/a.weights.h5"):
        agent.save(name)
    for name in ("run", "run/best.h5", "a.keras"):
        krp.load(f"bare-mount/{name}", toy_envs.Match).export("bare-mount/saved")
    for name in ("bare-mount/old.h5", "bare-mount/old.weights.h5"):
        DQNAgent(2, 2).save(name)
        DQNAgent(2, 2).load(name)
    result = krp.sweep([krp.D3QN], [toy_envs.Match], seeds=1, steps=200, run_dir="bare-mount/sweep")
    assert result.best().predict([1, 0]) in (0, 1)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_runs_and_sweeps_work_on_a_slow_mount_without_locks_or_links(monkeypatch):
    import optuna

    source, library = Path(__file__).with_name("bare_mount.c"), Path("mount.so").absolute()
    subprocess.run(
        ["cc", "-std=gnu11", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True
    )
    monkeypatch.setenv("LD_PRELOAD", str(library))
    done = run_python(write("script.py", SCRIPT))
    assert done.returncode == 0, done.stderr
    assert len(Path("bare-mount/run/episodes.csv").read_text().splitlines()) > 50
    study = optuna.load_study(study_name="Match", storage="sqlite:///bare-mount/sweep/study.db")
    assert study.trials[0].state.name == "COMPLETE"
