import json
from importlib import metadata
from pathlib import Path

import pytest
from helpers import names_in, run_python, write
from packaging.version import Version

import keras_rl_parallel as krp
from keras_rl_parallel.cli.flags import flag_of
from keras_rl_parallel.cli.main import main
from keras_rl_parallel.training.options import FitOptions


def test_import_help_and_a_bad_setting_do_not_load_tensorflow():
    script = """
        import contextlib, sys
        import keras_rl_parallel as krp
        from keras_rl_parallel.cli.main import main

        krp.D3QN("CartPole-v1"), krp.callbacks.BestModels()
        main(["train", "CartPole-v1", "--gamma", "2"])
        with contextlib.suppress(SystemExit):
            main(["train", "--help"])
        assert not {"tensorflow", "keras", "tensorboard"} & set(sys.modules)
    """
    done = run_python(write("light.py", script))
    assert done.returncode == 0, done.stderr
    for name in [*FitOptions.names(), *krp.D3QNConfig.names()]:
        assert flag_of(name) in done.stdout


@pytest.mark.smoke
def test_train_then_evaluate(capsys):
    write("my env.py", "import toy_envs\nclass Mine(toy_envs.Match): pass")
    flags = "--steps 1e3 --hidden 16,8 --no-dueling --learning-rate 1e-2 --max-grad-norm none"
    more = "--seed 0 --gamma 0.3 --format h5 --run-dir 007"
    done = run_python(
        "-m", "keras_rl_parallel", "train", "my env.py:Mine", *f"{flags} {more}".split()
    )
    noise = done.stderr.splitlines()
    if Version(metadata.version("tensorflow")) < Version("2.20"):  # It logs XLA's start regardless.
        noise = [line for line in noise if not line.startswith(("I0000", "WARNING: All log"))]
    assert (done.returncode, noise) == (0, [])
    assert done.stdout.startswith("Training D3QN on my env.py:Mine, seed 0\n  learner: ")
    settings = json.loads(Path("007/config.json").read_text())["settings"]
    assert (settings["hidden"], settings["dueling"], settings["max_grad_norm"]) == (
        [16, 8],
        False,
        None,
    )

    assert main(["evaluate", "007/best.h5", "--env", "my env.py:Mine", "--episodes", "3"]) == 0
    assert "Mean return 5 +/- 0 (95%), std 0, over 3 episodes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("train CartPol-v1", 2, "Did you mean: `CartPole`"),
        ("train Pendulum-v1 --algorithm d3qn", 2, "cannot take the actions"),
        ("train CartPole-v1 --gamma 2", 2, "from 0 to 1"),
        ("train CartPole-v1 --steps many", 2, "whole number"),
        ("train CartPole-v1 --batchsize 8", 2, "Did you mean --batch-size?"),
        ("train CartPole-v1 --batch_size=8", 2, "Did you mean --batch-size?"),
        ("train CartPole-v1 --algorithm a2c", 2, "d3qn"),
        ("train broken.py:Broken --actors 1", 1, 'broken.py", line 4, in step'),
        ("evaluate nothing.keras --env CartPole-v1", 1, "no model at nothing.keras"),
        ("evaluate nothing.keras", 2, "--env"),
        ("", 2, "COMMAND"),
    ],
)
def test_error_is_a_message_without_our_traceback(command, code, message, capsys):
    write("broken.py", "import toy_envs\nclass Broken(toy_envs.Toy):\n def step(self, a):\n  1 / 0")
    try:
        exit_code = main(command.split())
    except SystemExit as exit:
        exit_code = exit.code
    errors = capsys.readouterr().err
    assert exit_code == code and errors.startswith("krp: error: ") and message in errors
    assert "keras_rl_parallel" not in errors


def test_algorithm_follows_the_actions_or_the_resumed_run_and_devices_are_chosen(capsys):
    train = ["train", "Pendulum-v1", "--hidden=4", "--actors=0", "--eval-every=none", "--resume"]
    assert main([*train, "--steps=20", "--run-dir=a", "--devices=cpu:1,cpu:2"]) == 0
    assert main([*train, "--steps=20", "--run-dir=b", "--algorithm=DDPG", "--noise=ou"]) == 0
    assert main([*train, "--steps=30", "--run-dir=b"]) == 0
    shown = capsys.readouterr().out
    assert "Training SAC" in shown and shown.count("Training DDPG") == 2
    assert "CPU:1, CPU:2 (MirroredStrategy, 2 replicas)" in shown
    assert main(["train", "Pendulum-v1", "--devices", "99"]) == 2
    assert main(["train", "Pendulum-v1", "--no-dueling"]) == 2
    errors = capsys.readouterr().err
    assert "TensorFlow sees only CPU:0" in errors and "SAC has no setting `dueling`" in errors


@pytest.mark.parametrize(
    "call", ["D3QN('CartPole-v1')", "sweep([krp.D3QN], ['CartPole-v1'], steps=99)"]
)
@pytest.mark.parametrize("is_in_file", [False, True])
def test_another_backend_is_refused_with_what_to_set(call, is_in_file, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(write("home/keras.json", '{"backend": "jax"}').parent))
    monkeypatch.setenv("KERAS_BACKEND", "" if is_in_file else "torch")
    error = run_python("-c", f"import keras_rl_parallel as krp; krp.{call}").stderr.splitlines()[-1]
    assert f"set to use {'jax' if is_in_file else 'torch'}" in error
    assert "KERAS_BACKEND=tensorflow" in error and names_in() == ["home"]
