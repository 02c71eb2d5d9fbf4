"""Runs and sweeps on a real Ray cluster whose nodes die and whose links break."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import ray_lab
from cluster_scripts import User
from helpers import eventually

import keras_rl_parallel as krp

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


@pytest.fixture
def lab(tmp_path_factory):
    if reason := ray_lab.why_not_here():
        pytest.skip(reason)
    with ray_lab.Lab(hidden=[tmp_path_factory.getbasetemp()]) as lab:
        yield lab


def test_run_outlasts_a_killed_node_and_a_cut_link_and_is_checkpointed_when_the_head_dies(lab):
    script = """
        class Watch(krp.callbacks.Callback):
            '''Tells when the actors have come to stand as each stage expects.'''

            stages = [["one", "two"], ["two", "two"], ["one", "one"]]
            places = {}

            def on_episode_end(self, episode, logs):
                self.places[logs["actor"]] = logs["info"]["node"]
                if self.stages and sorted(self.places.values()) == self.stages[0]:
                    tell(stage=self.stages.pop(0))
                self.agent.stop_training = not self.stages

        agent = krp.D3QN(located(toy_envs.Sleepy, 0.02), **SMALL)
        options = {"actors": 2, "cluster": "auto", "run_dir": "run", "verbose": 0}
        history = agent.fit(10**6, callbacks=[Watch()], eval_every=200, **options)
        tell(restarts=history.restarts, warned=warned, last=history.evaluations[-1]["returns"],
             steps=history.steps, due=agent._run.schedule.updates_due)

        class Ready(krp.callbacks.Callback):
            def on_episode_end(self, episode, logs):
                if episode == len(history.history["step"]) + 20:
                    tell(is_running=True)

        try:
            agent.fit(10**6, callbacks=[Ready()], **options)
        except ConnectionError as error:
            tell(error=str(error), steps=agent.history.steps)
    """
    user = User(lab, script)
    user.next()
    lab.nodes["one"].kill()
    user.next()
    lab.add("one")
    lab.cut("two")
    user.next()
    seen = user.next()

    assert seen["restarts"] >= 3 and seen["due"] == 0 and seen["last"] == [5] * 3
    lost = [warning for warning in seen["warned"] if "was lost" in warning]
    assert {warning.split()[4] for warning in lost} == {"(one):", "(two):"}
    # Behind the cut, the old actors end by themselves.
    eventually(lambda: not any("actors.entry" in c for c in lab.nodes["two"].commands()), 30)

    user.next()
    lab.head.shell("pkill -9 gcs_server", "pkill -9 raylet")
    gone = user.last()
    assert "is gone" in gone["error"] and "resume=True" in gone["error"]
    assert krp.load("run").history.steps == gone["steps"] > seen["steps"]


def test_trials_go_where_their_gpu_is_and_go_on_from_home_when_their_node_is_killed(lab):
    """The GPUs exist only in Ray's books."""
    script = """
        from keras_rl_parallel.common.backend import keras

        def model():
            return keras.Sequential([keras.Input((6,)), keras.layers.Dense(6)])

        def env():
            print("made on", os.uname().nodename)
            return toy_envs.Recall(seconds=0.01)

        agent = functools.partial(krp.D3QN, model=model, **SMALL)
        result = krp.sweep(
            {"own": agent}, [env], seeds=1, steps=1500, cluster="auto", run_dir="sweep", verbose=2,
            devices="all", fit_options={"checkpoint_every": 1, "actors": 1},
        )
        tell(row={key: result.leaderboard[0][key] for key in ("status", "steps", "score")})
    """
    with lab.with_all_packages():
        lab.add("three", gpus=1)
        user = User(lab, script, stdin=subprocess.DEVNULL)
        eventually(lambda: list(Path("sweep").glob("trials/*/*/checkpoints/*2.json")), 200)
        lab.nodes["three"].kill()
        run = next(Path("sweep").glob("trials/*/seed-0"))
        home = json.loads(max(run.glob("checkpoints/*.json")).read_text())["history"]["steps"]
        first_rows = (run / "episodes.csv").read_text().splitlines()[:3]
        lab.add("four", gpus=1)
        row = user.last()["row"]

    assert row == {"status": "finished", "steps": 1500, "score": 6} and 0 < home < 1500
    assert (run / "episodes.csv").read_text().splitlines()[:3] == first_rows
    assert (np.diff(np.loadtxt(run / "episodes.csv", delimiter=",", skiprows=1)[:, 1]) > 0).all()
    made = (run / "logs/actor-0.log").read_text().split()
    assert set(made) - {"made", "on"} == {"three", "four"}
