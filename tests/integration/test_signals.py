"""Whole runs that are stopped and killed from outside."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import toy_envs
from helpers import QUIET, eventually, is_gone, run_python, small_agent, user_environment, write

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals")


# Once "freeze" exists, each actor starts a child and then sticks in C code, mid-step.
ENV = """
    import ctypes, os, subprocess, sys, toy_envs

    class Freezing(toy_envs.Match):
        def reward(self, action):
            if os.path.exists("freeze"):
                subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
                open(f"frozen-{os.getpid()}", "w").close()
                ctypes.PyDLL(None).sleep(300)
            return super().reward(action)
"""

TRAIN = ["train", "env.py:Freezing", "--run-dir=run", "--resume"]


@contextlib.contextmanager
def detached_run(*more_flags, freeze):
    write("env.py", ENV)
    flags = ["--steps=1e9", "--actors=2", "--hidden=8", "--checkpoint-every=0.3"]
    with subprocess.Popen(
        [sys.executable, "-m", "keras_rl_parallel", *TRAIN, *flags, *more_flags],
        env=user_environment(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as run:
        try:
            eventually(lambda: any(Path("run").glob("checkpoints/*[3-9].json")))
            if freeze:
                Path("freeze").touch()
                eventually(lambda: len(list(Path().glob("frozen-*"))) == 2)
            process_tree = [child.pid for child in psutil.Process(run.pid).children(recursive=True)]
            yield run
            run.wait(timeout=20)
        finally:
            run.kill()
    assert len(process_tree) >= 3
    eventually(lambda: all(map(is_gone, process_tree)), seconds=15)
    Path("freeze").unlink(missing_ok=True)


def status(capsys):
    assert main(["status", "run"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
def test_signal_checkpoints_and_stops_while_envs_are_mid_step(name, code, capsys):
    with detached_run(freeze=True) as run:
        run.send_signal(getattr(signal, name))
    history = krp.load("run").history
    assert run.returncode == code and Path("run/best.keras").exists()
    assert history.stop_reason == ("interrupted" if name == "SIGINT" else "terminated")
    assert len(Path("run/episodes.csv").read_text().splitlines()) == 1 + len(
        history.history["step"]
    )
    assert "state: stopped" in status(capsys)


def test_killed_run_leaves_no_process_shows_as_dead_and_resumes(capsys):
    with detached_run(freeze=True) as run:
        run.kill()
    assert "state: dead" in status(capsys)
    total = krp.load("run").history.steps + 100
    assert main([*TRAIN, f"--steps={total}", "--verbose=0"]) == 0  # `hidden` is the run's own.
    assert f"state: finished (steps)\nprogress: 100%, step {total:,}" in status(capsys)


def test_machine_that_sleeps_is_not_taken_for_a_hang(capsys):
    with detached_run("--step-timeout=2", freeze=False) as run:
        everyone = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        for process in everyone:
            process.suspend()
        time.sleep(4)
        for process in everyone:  # The run wakes first, and finds its actors silent.
            process.resume()
            time.sleep(0.1)
        assert main(["stop", "run"]) == 0
    assert "faults: 0" in capsys.readouterr().out


def test_killed_evaluation_goes_on_from_its_finished_episodes():
    source = """
        import os, time, toy_envs

        class Noted(toy_envs.Match):
            def reset(self, *, seed=None):
                print(seed, file=open("seeds", "a"), flush=True)
                if seed == 3 and toy_envs.is_first("killed"):
                    time.sleep(0.5)
                    os.kill(os.getppid(), 9)
                    time.sleep(300)
                return super().reset(seed=seed)
    """
    write("noted.py", source)
    small_agent().save("model.keras")
    command = ["evaluate", "model.keras", "--env=noted.py:Noted", "--episodes=5", "--seed=0"]
    command += ["--actors=1", "--run-dir=run"]
    assert run_python("-m", "keras_rl_parallel", *command).returncode == -9
    assert main(command) == 0
    assert Path("seeds").read_text().split() == list("012334")


def test_krp_stop_ends_a_detached_run(capsys):
    with detached_run(freeze=False) as run:
        assert f"state: running (process {run.pid})" in status(capsys)
        assert main(["stop", "run"]) == 0
    assert run.returncode == 0 and "state: stopped" in capsys.readouterr().out
    assert krp.load("run").history.stop_reason == "stopped"


def test_status_of_a_failed_run_names_the_cause_and_the_faults(capsys):
    def fail(logs):
        if logs["step"] > 30:
            raise KeyError("mine")

    agent = small_agent(lambda: toy_envs.Faulty(lambda env: 1 / 0, at=28))
    with pytest.raises(KeyError):
        agent.fit(99, actors=0, run_dir="run", verbose=0, callbacks=[krp.callbacks.StopOn(fail, 1)])
    shown = status(capsys)
    for expected in ("failed (KeyError: 'mine')", "best: average return", "faults: 1", "ZeroDiv"):
        assert expected in shown
    assert main(["status", "nowhere"]) == 1


def interrupt_after(*seconds):
    class Timer(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            for delay in seconds if episode == 0 else ():
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()

    return [Timer()]


def test_interrupt_breaks_into_an_env_in_this_process():
    agent = small_agent(lambda: toy_envs.Faulty(lambda env: time.sleep(300), at=30))
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        agent.fit(
            99, actors=0, send_every=1, callbacks=interrupt_after(1), **QUIET | {"run_dir": "r"}
        )
    assert agent.history.stop_reason == "interrupted"
    assert krp.load("r").history.steps == agent.history.steps > 0
    assert signal.getsignal(signal.SIGINT) is handler


def test_second_interrupt_does_not_wait_for_envs_to_close(monkeypatch):
    monkeypatch.setattr("keras_rl_parallel.training.fit.CLOSE_SECONDS", 10_000)
    agent = small_agent(lambda: toy_envs.Faulty(lambda env: ctypes.PyDLL(None).sleep(3000), at=30))
    with pytest.raises(KeyboardInterrupt):
        agent.fit(99, actors=1, send_every=1, callbacks=interrupt_after(1, 2), **QUIET)
    assert agent.history.stop_reason == "interrupted"
