import contextlib
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import toy_envs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.spaces import Spaces

ROOT = Path(__file__).parents[2]
QUIET = {"run_dir": None, "eval_every": None, "verbose": 0}
SYNC = QUIET | {"actors": 0, "mode": "sync"}
# In the toy envs an action pays at once, so later rewards are only noise.
SMALL = {"gamma": 0.3, "hidden": (16,), "batch_size": 16, "warmup_steps": 20, "learning_rate": 1e-2}


def small_agent(env=toy_envs.Match, seed=0, **settings):
    return krp.D3QN(env, seed=seed, **{**SMALL, **settings})


def spaces_of(shape, dtype="float32", actions=2):
    return Spaces(ArraySpec(shape, dtype), DiscreteActions((actions,), (0,)))


def replicas(count):
    """On GPUs wherever there are any, as conftest then splits them into at least four."""
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return tf.distribute.MirroredStrategy([device.name for device in devices[:count]])


def policy_at(agent, step):
    run = run_of(agent)
    return run.algorithm.policy(run.progress(step))


def learner_of(agent):
    return run_of(agent).prepare_learner()


def run_block(learner, sample):
    with contextlib.closing(learner.new_feed()) as feed:
        feed.put(sample)
        return learner.run_block(feed, sample)()


def block_graph(learner):
    return learner.block_graph((learner.block_capacity, learner.batch_size))


def graph_text(learner):
    return str(block_graph(learner).trace().graph.as_graph_def())


def curves(folder):
    events = EventAccumulator(str(folder))
    events.Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def weights_of(agent):
    return np.concatenate([weights.ravel() for weights in agent.model.get_weights()])


class Spy(krp.callbacks.Callback):
    def __init__(self):
        self.events, self.episodes, self.evaluations = [], [], []

    def on_train_begin(self, logs):
        self.events.append(("begin", logs))

    def on_episode_end(self, episode, logs):
        self.episodes.append({"episode": episode, **logs})

    def on_evaluation_end(self, logs):
        self.evaluations.append(logs)

    def on_train_end(self, logs):
        self.events.append(("end", logs))


class Interrupt(krp.callbacks.Callback):
    def __init__(self, step):
        self.step = step

    def on_episode_end(self, episode, logs):
        if logs["step"] >= self.step:
            raise KeyboardInterrupt


def user_environment():
    """As in a user's shell: without the variable that conftest sets to quieten TensorFlow."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parent, ROOT])),
    }
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    return environment


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=user_environment())


def write(name, source):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


def with_one_seed(source):
    return re.sub(r"(krp\.sweep\(.*?steps=\d+)", r"\1, seeds=1", source, flags=re.DOTALL)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def tensorboard_on(folder):
    """A real TensorBoard on loopback, which has read the folder by the time that it answers."""
    flags = ["--host=127.0.0.1", "--port=0", "--load_fast=false", "--reload_interval=0"]
    flags += ["--reload_task=blocking", f"--logdir={folder}"]
    code = (
        "import sys; sys.modules['tensorflow'] = None; from tensorboard.main import *; run_main()"
    )
    command = [sys.executable, "-c", code, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in process.stderr)
            yield next(filter(None, found))[0]
        finally:
            process.kill()


@contextlib.contextmanager
def chromium(width=1400, height=900):
    """It can reach only loopback."""
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"--window-size={width},{height}", *["--no-sandbox"] * (os.geteuid() == 0)]
    for flag in flags:
        options.add_argument(flag)
    with webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver"))
    ) as browser:
        yield browser


def names_in(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())
