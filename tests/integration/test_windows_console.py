"""The Windows builds, under Wine. A pseudo-terminal gives them a console, and a real Ctrl-C."""

import contextlib
import json
import os
import re
import subprocess
import threading
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, eventually, user_environment, write

from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.training.plan import WAITING_SHARE

FOLDER = os.environ.get("KRP_WINDOWS_PYTHON")
pytestmark = [
    pytest.mark.wine,
    pytest.mark.skipif(not FOLDER, reason="run `make test-windows`"),
    pytest.mark.timeout(600),  # Importing TensorFlow takes half a minute there.
]

OPENING = """
import ctypes, json, os, subprocess, sys, time, toy_envs, warnings
import keras_rl_parallel as krp
assert sys.platform == "win32" and type(sys.stderr.buffer.raw).__name__ == "_WindowsConsoleIO"
SMALL = {"gamma": 0.3, "hidden": [16], "batch_size": 16, "warmup_steps": 20, "learning_rate": 1e-2}
def tell(**facts):
    with open("told.json", "w") as file:
        json.dump(facts, file)
"""


class Console:
    def __init__(self, *arguments):
        import fcntl
        import pty
        import struct
        import termios

        self._terminal, other_end = pty.openpty()
        fcntl.ioctl(other_end, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
        paths = {"PYTHONPATH": f"Z:{ROOT / 'tests/support'}"}
        self.process = subprocess.Popen(
            ["setsid", "--ctty", ROOT / ".ci/wine-python", FOLDER, *arguments],
            env=user_environment() | paths,
            **dict.fromkeys(("stdin", "stdout", "stderr"), other_end),
        )
        os.close(other_end)
        self._output = bytearray()
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def text(self):
        spaced = re.sub(r"\x1b\[\d*C", " ", self._output.decode(errors="replace"))
        return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", spaced)

    def press_ctrl_c(self):
        os.write(self._terminal, b"\x03")

    def finish(self):
        """Its exit code, once none of its processes is left."""
        try:
            code = self.process.wait(500)
            eventually(lambda: not pythons_here(), 20)
        finally:
            print(self.text)
            for process in pythons_here():
                process.kill()
        return code

    def _read(self):
        with contextlib.suppress(OSError):
            while chunk := os.read(self._terminal, 1 << 16):
                self._output += chunk
        os.close(self._terminal)


def pythons_here():
    found = psutil.process_iter(["cmdline", "cwd"])
    here = [each for each in found if each.info["cwd"] == str(Path.cwd())]
    return [each for each in here if "python.exe" in "".join(each.info["cmdline"][:1])]


def told_by(script):
    write("user.py", script)
    write("user.py", OPENING + Path("user.py").read_text("utf-8"))
    console = Console("user.py")
    assert console.finish() == 0
    return json.loads(Path("told.json").read_text()), console.text


def test_it_trains_natively_with_actors_that_print_any_text_while_files_are_held_open():
    told, shown = told_by("""
        import threading

        class Talkative(toy_envs.Match):
            def reset(self, **options):
                print("ready ✓")
                return super().reset(**options)

        class Reader(krp.callbacks.Callback):
            def on_evaluation_end(self, logs):
                if os.path.exists("run é/best.keras"):
                    threading.Timer(1, open("run é/best.keras", "rb").close).start()

        warnings.simplefilter("error", UserWarning)
        agent = krp.D3QN(Talkative, seed=0, **SMALL | {"learning_rate": 1e-3})
        history = agent.fit(900, actors=2, run_dir="run é", eval_every=30, callbacks=[Reader()])
        best = krp.load("run é/best.keras")
        held = open("copy.keras", "wb")
        threading.Timer(1, held.close).start()
        best.save("copy.keras")
        best.export("policy")
        actions = krp.load("copy.keras").predict([[1, 0], [0, 1]]).tolist()
        tell(actions=actions, restarts=history.restarts)
        print("stderr works", file=sys.stderr)
    """)
    assert told == {"actions": [0, 1], "restarts": 0}
    assert "learner: native on the CPU" in shown and "stderr works" in shown
    assert "ready ✓" in Path("run é/logs/actor-1.log").read_text("utf-8")


def test_envs_that_crash_exit_or_hang_are_restarted_and_their_children_ended():
    told, _ = told_by("""
        class Flaky(toy_envs.Match):
            def reward(self, action):
                if self.t == 3 and os.environ.get("KRP_ACTOR"):
                    if toy_envs.is_first("crashed"):
                        import faulthandler; faulthandler._read_null()
                    if toy_envs.is_first("exited"):
                        os._exit(3)
                    if toy_envs.is_first("hung"):
                        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
                        ctypes.PyDLL("kernel32").Sleep(300_000)
                return super().reward(action)

        history = krp.D3QN(Flaky, **SMALL).fit(200, actors=1, step_timeout=3, run_dir="run")

        class CtrlBreak(krp.callbacks.Callback):
            def on_episode_end(self, episode, logs):
                import signal; signal.raise_signal(signal.SIGBREAK)

        try:
            krp.D3QN(toy_envs.Match, **SMALL).fit(200, run_dir="broken", callbacks=[CtrlBreak()])
        except SystemExit as end:
            tell(steps=history.steps, restarts=history.restarts, code=end.code)
    """)
    assert told == {"steps": 200, "restarts": 3, "code": 149}
    assert any(Path("broken/checkpoints").glob("*.json"))
    faults = Path("run/logs/faults.jsonl").read_text().splitlines()
    for fault, cause in zip(faults, ("code 0xC0000005", "exited with code 3", "hung"), strict=True):
        assert cause in fault


def test_ctrl_c_ends_a_run_with_a_checkpoint_and_a_killed_one_resumes_too():
    def newest():
        return json.loads(max(Path("run/checkpoints").glob("*.json")).read_text())

    def has_gone_past(step):
        with contextlib.suppress(FileNotFoundError):  # A newer checkpoint has just replaced it.
            return newest()["history"]["steps"] > step

    train = ["-m", "keras_rl_parallel", "train", "toy_envs:Jittery", "--run-dir=run", "--resume"]
    console = Console(*train, "--steps=1e9", "--actors=2", "--hidden=8")
    eventually(lambda: "steps/s" in console.text and Path("run/episodes.csv").exists(), 240)
    console.press_ctrl_c()
    assert console.finish() == 130 and "Stopped (interrupted)" in console.text
    logs = "".join(file.read_text("utf-8") for file in Path("run/logs").glob("actor-*.log"))
    assert "KeyboardInterrupt" not in logs and not Path("run/logs/faults.jsonl").exists()
    first = newest()["history"]["steps"]

    console = Console(*train, "--checkpoint-every=0.5")
    eventually(lambda: has_gone_past(first), 240)
    for process in pythons_here():
        if "--resume" in process.info["cmdline"]:
            process.kill()
    console.finish()
    assert f"going on from step {first:,}" in console.text
    steps = newest()["history"]["steps"]

    assert Console(*train, f"--steps={steps + 100}").finish() == 0
    assert newest()["history"]["steps"] == steps + 100 > first + 100 > 100


def test_a_sweep_sees_that_its_env_waits_and_ranks_its_candidates():
    told, shown = told_by("""
        import functools

        agent, env = functools.partial(krp.D3QN, **SMALL), lambda: toy_envs.Sleepy(0.05)
        space = {"learning_rate": [1e-2, 2e-2]}
        result = krp.sweep({"a": agent}, [env], space=space, seeds=1, steps=200, run_dir="sweep")
        with open("sweep/leaderboard.csv"):  # As in a spreadsheet.
            result.refine(50)
        scores = {row["settings"]["learning_rate"]: row["score"] for row in result.leaderboard}
        tell(score=max(scores.values()), actions=result.best().predict([[1, 0], [0, 1]]).tolist())
    """)
    assert told == {"score": 5, "actions": [0, 1]} and "Close any program" in shown
    (profile,) = SweepFolder.at("sweep").read().profiles.values()
    assert profile.busy_share < WAITING_SHARE and Path("sweep/report.html").exists()


def test_drop_in_classes_train_alone_and_with_actors():
    told, _ = told_by("""
        import keras
        from keras_rl_parallel.compat import pylessons
        from keras_rl_parallel.compat.rl import agents, memory

        warnings.filterwarnings("error", ".*trains in TensorFlow")
        agent = pylessons.DQNAgent("CartPole-v1")
        agent.EPISODES = 12
        history = agent.run_parallel(episodes=12, actors=2)

        layers = [keras.Input((1, 2)), keras.layers.Flatten(), keras.layers.Dense(2)]
        remembered = memory.SequentialMemory(limit=1000, window_length=1)
        dqn = agents.DQNAgent(
            keras.Sequential(layers), nb_actions=2, memory=remembered, nb_steps_warmup=40, gamma=0
        )
        dqn.compile(keras.optimizers.Adam(0.05))
        dqn.fit(toy_envs.Match(), nb_steps=400, verbose=0)
        dqn.save_weights("dqn.h5f", overwrite=True)
        dqn.load_weights("dqn.h5f")
        tested = dqn.test(toy_envs.Match(), nb_episodes=3, visualize=False, verbose=0)
        tell(actors=sorted(set(history.history["actor"])), rewards=tested.history["episode_reward"])
    """)
    assert told == {"actors": [0, 1], "rewards": [5, 5, 5]}
