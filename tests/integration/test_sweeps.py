"""Whole sweeps, with real workers, on envs whose best candidate is planted."""

import csv
import functools
import json
import os
import random
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import optuna
import pytest
import toy_envs
from helpers import (
    SMALL,
    Spy,
    eventually,
    names_in,
    policy_at,
    run_python,
    tensorboard_on,
    user_environment,
    write,
)
from sweep_fixtures import scored

import keras_rl_parallel as krp
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.compat.pylessons import DQNAgent
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.views.publisher import Publisher


def test_real_tensorboard_lists_each_candidate_with_its_latest_score():
    definition, record = scored([[1, 1]], [[5, 5]])
    folder = SweepFolder.at("s")
    publisher = Publisher(folder, definition.space)
    with pytest.warns(UserWarning, match="best models"):  # These made-up trials have none.
        publisher.everything(record)
    record.candidates[0].trials[0].score.values = [7, 7]
    record.candidates[0].refinements.append({"from_steps": 100, "settings": {"hidden": [8, 8]}})
    publisher.everything(record)

    with tensorboard_on("s") as url:
        query = {"experimentName": "", "allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}
        request = (
            url + "data/plugin/hparams/session_groups",
            json.dumps(query).encode(),
            {"Content-Type": "text/plain"},
        )
        groups = json.load(urllib.request.urlopen(urllib.request.Request(*request)))[
            "sessionGroups"
        ]
    found = [
        (g["hparams"]["gamma"], g["hparams"].get("hidden"), metric["value"])
        for g in groups
        for metric in g["metricValues"]
        if metric["name"]["tag"] == "sweep/score"
    ]
    assert found == [(0.1, "(8, 8)", 7), (0.9, None, 5)]


LEARNER = functools.partial(krp.D3QN, **SMALL | {"n_step": 1, "updates_per_step": 1})

# Only one of these moves the weights at all.
RATES = {"learning_rate": [1e-9, 2e-9, 1e-2, 3e-9]}


def episode_steps(run):
    return np.loadtxt(run / "episodes.csv", delimiter=",", skiprows=1, usecols=1)


def replay_rows(run):
    newest = max((run / "checkpoints").glob("*.json"))
    return json.loads(newest.read_text())["rows"][1]


def test_halving_finds_the_planted_best_and_refines_it(tmp_path):
    spy, notices = Spy(), []
    arguments = {"space": RATES, "seeds": 1, "steps": 1200, "parallel": 2, "run_dir": "s 100% ?#"}
    env = functools.partial(toy_envs.Claiming, tmp_path)
    result = krp.sweep(
        {"a": LEARNER}, [env], **arguments, callbacks=[spy, krp.callbacks.Notify(notices.append)]
    )

    first, *others = rows = result.leaderboard
    assert first["settings"] == {"learning_rate": 1e-2}
    assert (first["score"], first["ci95"], first["scored_on"]) == (6, 0, "fresh")
    assert all(row["score"] < 6 and row["model"].is_file() for row in others)
    assert 0.5 < first["random_score"] < 1.5
    assert [(row["status"], row["steps"]) for row in rows] == [
        *[("finished", 1200)] * 2,
        *[("dropped", 600)] * 2,
    ]
    runs = [next(result.run_dir.glob(f"trials/{row['number']:03}-*/seed-0")) for row in rows]
    assert (np.diff(episode_steps(runs[0])) > 0).all() and replay_rows(runs[0]) >= 1200
    assert replay_rows(runs[-1]) == 0
    # Exploration was over well before the first scores were taken.
    assert policy_at(krp.load(runs[-1]), 400).epsilon == 0.02
    # Six jobs ran in two workers, and no two live envs had one index, or a trial would have failed.
    workers = {line.split()[0] for line in (tmp_path / "log").read_text().splitlines()}
    assert len(workers - {str(os.getpid()), str(os.getppid())}) == 2
    assert not any(row["restarts"] for row in rows)

    assert len(spy.evaluations) == 6 and spy.events[-1][1]["leaderboard"][0]["score"] == 6
    assert "#2 a leads with 6" in notices[0] and notices[0].curve.startswith(b"\x89PNG")
    assert result.best().evaluate(2, actors=0, verbose=0).mean == 6
    assert krp.load(result.run_dir / "best.keras").predict(np.eye(6)[4]) == 4
    assert len(result.plot("plot.png").axes) == 2 and Path("plot.png").is_file()
    (result.run_dir / "study.db").rename("study.db")
    study = optuna.load_study(study_name="Claiming", storage="sqlite:///study.db")
    assert study.best_params == {"learning_rate": 1e-2}
    assert sorted(trial.state.name for trial in study.trials) == [
        *["COMPLETE"] * 2,
        *["PRUNED"] * 2,
    ]

    owners = sorted(result.run_dir.glob("trials/*/*/logs/owner-*"))
    again = krp.sweep({"a": LEARNER}, [env], **arguments, resume=True, verbose=0)
    assert (
        again.leaderboard == rows
        and sorted(result.run_dir.glob("trials/*/*/logs/owner-*")) == owners
    )
    with pytest.raises(krp.RunError, match=r"other `steps`.*refine"):
        krp.sweep({"a": LEARNER}, [env], **arguments | {"steps": 5000}, resume=True)
    with pytest.raises(krp.RunError, match="resume=True"):
        krp.sweep({"a": LEARNER}, [env], **arguments)
    with pytest.raises(ValueError, match="`hidden` cannot change"):
        again.refine(300, hidden=(8,))

    with pytest.raises(krp.RunError, match=r"(?s)ranking is as it was.*finite"):
        again.refine(300, learning_rate=1e30)
    assert again.leaderboard == rows

    # This rate wrecks the weights. The third is a dropped one, which has no replay any more.
    refined = again.refine(600, top=3, learning_rate=30.0, n_step=2).leaderboard
    assert (refined[0]["number"], refined[0]["score"], refined[0]["steps"]) == (2, 6, 1800)
    assert refined[0]["settings"] == {"learning_rate": 30.0, "n_step": 2}
    assert sorted(row["steps"] for row in refined) == [600, 1200, 1800, 1800]
    assert krp.load(runs[0], env).evaluate(2, actors=0, verbose=0).mean < 6
    assert again.best().evaluate(2, actors=0, verbose=0).mean == 6


def test_full_sweep_skips_mismatches_survives_failures_and_ranks_by_the_users_score(capsys):
    def broken():
        raise RuntimeError("no such layer")

    def too_narrow():
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(6)])

    def dies_once():
        if toy_envs.is_first("died"):
            os._exit(3)
        return keras.Sequential([keras.Input((6,)), keras.layers.Dense(6)])

    hostile = '=HYPERLINK("x") <script>alert(1)</script> ../$a_{$ [/b]'
    agents = {
        "frozen": functools.partial(LEARNER, learning_rate=1e-9, model=dies_once),
        hostile: LEARNER,
        "sac": krp.SAC,
        "broken": functools.partial(LEARNER, model=broken),
        "narrow": functools.partial(LEARNER, model=too_narrow),
    }
    envs = {
        "../pays": functools.partial(toy_envs.Recall, pay=3),
        # Learning to avoid the fines is learning to miss, which the score does not reward.
        "fines": functools.partial(toy_envs.Recall, pay=-100),
        "unmade": lambda: 1 / 0,
    }
    result = krp.sweep(agents, envs, method="full", seeds=[7], steps=600, score="hits", parallel=2)

    rows = {(row["agent"], row["env"]): row for row in result.leaderboard}
    assert len(rows) == 15
    winner = rows[hostile, "../pays"]
    assert (winner["rank"], winner["score"], winner["mean_return"]) == (1, 6, 18)
    assert rows[hostile, "fines"]["score"] < 3 and rows["frozen", "fines"]["status"] == "finished"
    assert rows["frozen", "../pays"]["steps"] == 600 and Path("died").exists()
    for key, status, reason in [
        (("sac", "fines"), "skipped", "SAC cannot take the actions"),
        (("narrow", "fines"), "skipped", "input shape"),
        (("broken", "fines"), "failed", "no such layer"),
        (("frozen", "unmade"), "failed", "ZeroDivisionError"),
    ]:
        assert (rows[key]["status"], rows[key]["score"]) == (status, None)
        assert reason in rows[key]["reason"]
    assert result.best().predict(np.eye(6)[2]) == 2
    assert result.best("fines").evaluate(1, actors=0, verbose=0).mean <= 0

    assert names_in() == ["died", "runs"] and names_in("runs") == [result.run_dir.name]
    page = (result.run_dir / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page and "http" not in page
    with (result.run_dir / "leaderboard.csv").open(newline="") as file:
        first = next(csv.DictReader(file))
    assert (first["agent"], first["score"]) == (f"'{hostile}", "6.0")
    assert (result.run_dir / first["model"]).is_file()
    assert hostile in capsys.readouterr().out


class Mine(krp.D3QN):
    pass


def test_pbt_hands_the_planted_bests_weights_on_and_records_the_lineage():
    agents = {"a": functools.partial(LEARNER, learning_rate=1e-9)}
    result = krp.sweep(
        agents | {"b": functools.partial(Mine, **LEARNER.keywords)},
        [toy_envs.Recall],
        space={"gamma": optuna.distributions.FloatDistribution(0, 0.5)},
        trials=1,
        method="pbt",
        seeds=1,
        steps=2000,
        verbose=0,
    )
    rows = {row["number"]: row for row in result.leaderboard}
    assert (result.leaderboard[0]["agent"], result.leaderboard[0]["score"]) == ("b", 6)
    assert (rows[0]["status"], rows[0]["steps"]) == ("dropped", 500) and rows[0]["model"].is_file()
    assert rows[2]["parent"] == 1 and rows[2]["settings"] != rows[1]["settings"]
    assert [row["steps"] for row in rows.values() if row["status"] == "finished"] == [2000] * 2
    assert type(result.best()) is Mine
    child, parent = (next(result.run_dir.glob(f"trials/00{n}-*/seed-0")) for n in (2, 1))
    assert (episode_steps(child)[:70] == episode_steps(parent)[:70]).all()
    gamma = json.loads((child / "config.json").read_text())["settings"]["gamma"]
    assert gamma == rows[2]["settings"]["gamma"]
    assert "#2 b took the weights of #1 at step 500" in (result.run_dir / "report.html").read_text()


class Tutorial(DQNAgent):
    def __init__(self, env_name):
        super().__init__(env_name, variant=2)
        self.rate, self.gamma, self.epsilon_decay, self.train_start = 0.5, 0.1, 0.99, 250
        self.model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(6)])
        self.model.compile(keras.optimizers.Adam(self.rate), "mse")

    def run(self):
        for episode in range(self.EPISODES):
            state, done, total = self.env.reset()[None], False, 0
            while not done:
                following, reward, done, _ = self.env.step(action := self.act(state))
                self.remember(state, action, reward, following[None], done)
                state, total = following[None], total + reward
                self.replay()
            self.update_target_model()
            self.PlotModel(total, episode)
            self.save("mine.h5")


def test_pylessons_subclass_is_a_candidate_whose_attributes_the_space_sets():
    sweep = functools.partial(krp.sweep, {"mine": Tutorial}, [toy_envs.Recall], seeds=1, steps=1200)
    with pytest.raises(TypeError, match=r"no setting `rates`. Did you mean `rate`"):
        sweep(space={"rates": [1]})
    result = sweep(space={"rate": [1e-9, 0.05, 2e-9]}, verbose=0)
    first, second, third = result.leaderboard
    assert (first["settings"], first["scored_on"]) == ({"rate": 0.05}, "training")
    assert first["score"] > 5.5 > second["score"] and (first["steps"], third["steps"]) == (
        1200,
        600,
    )
    best = result.best()
    assert type(best) is Tutorial and best.rate == 0.05
    assert best.model.predict(np.eye(6), verbose=0).argmax(axis=1).tolist() == [0, 1, 2, 3, 4, 5]
    assert names_in() == ["runs"] and len(list(result.run_dir.rglob("mine.h5"))) == 3


SWEEP_FILE = """
    envs = ["toy_envs:Recall"]
    seeds = 1
    steps = 2400
    run_dir = "sweep"

    [agents.d3qn]
    gamma = 0.3
    hidden = [16]
    batch_size = 16
    updates_per_step = 1

    [space]
    learning_rate = [1e-9, 2e-9, 3e-9, 1e-2, 4e-9]

    [fit_options]
    checkpoint_every = 0.3
"""


def start(*flags):
    command = [sys.executable, "-m", "keras_rl_parallel", "sweep", "sweep.toml", "--resume", *flags]
    return subprocess.Popen(command, env=user_environment(), stdout=subprocess.PIPE, text=True)


def jobs_started():
    return [len(list(Path("sweep/trials").glob(f"00{n}-*/*/logs/owner-*.json"))) for n in range(5)]


def test_sweep_killed_at_random_moments_resumes_to_the_same_winner():
    write("sweep.toml", SWEEP_FILE)
    chance, finished_early = random.Random(0), {}
    for ending in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, "stop", signal.SIGKILL):
        process, before = start(), sum(jobs_started())
        eventually(lambda: sum(jobs_started()) > before or process.poll() is not None)  # noqa: B023
        time.sleep(chance.uniform(0, 3))
        if ending == "stop":
            run_python("-m", "keras_rl_parallel", "stop", "sweep")
            assert process.wait(60) == 0
        else:
            process.send_signal(ending)
        process.communicate()
        candidates = json.loads(Path("sweep/sweep.json").read_text())["candidates"]
        for number in (c["number"] for c in candidates if c["status"] == "dropped"):
            finished_early.setdefault(number, jobs_started()[number])

    output = start("--refine", "300", "--gamma", "0.2").communicate()[0]
    assert "#3 d3qn leads with 6" in output
    with Path("sweep/leaderboard.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["steps"] for row in rows] == ["2700", "2400", "1200", "600", "600"]
    assert (rows[0]["learning_rate"], rows[0]["gamma"]) == ("0.01", "0.2")
    assert (np.diff(episode_steps(Path("sweep", rows[0]["model"]).parents[1])) > 0).all()
    assert {number: jobs_started()[number] for number in finished_early} == finished_early
    status = run_python("-m", "keras_rl_parallel", "status", "sweep").stdout
    assert status.startswith("state: finished") and "#3 d3qn leads with 6" in status


def test_seconds_end_a_sweep_of_waiting_envs_or_refuse_it_with_an_estimate(tmp_path):
    envs = [functools.partial(toy_envs.Claiming, tmp_path, seconds=0.05)]
    sweep = functools.partial(krp.sweep, {"a": LEARNER}, envs, method="full", verbose=0)
    with pytest.raises(ValueError, match=r"400 trials need about [\d,]+ s .* `seconds` is 20"):
        sweep(space=RATES, seeds=100, seconds=20)
    assert names_in("runs") == []

    result = sweep(space={"learning_rate": [1e-9, 1e-2]}, seeds=1, steps=10**9, seconds=60)
    first, second = result.leaderboard
    assert first["settings"] == {"learning_rate": 1e-2} and second["status"] == "finished"
    assert "the time allowed" in (result.run_dir / "report.html").read_text()
    copies = [int(line.split()[1]) for line in (tmp_path / "log").read_text().splitlines()]
    assert max(copies) > 2


def test_sweep_whose_trials_all_fail_says_why_and_resumes_once_that_is_mended():
    def model():
        Path("licence").read_text()
        return keras.Sequential([keras.Input((6,)), keras.layers.Dense(6)])

    agents, notices = {"a": functools.partial(LEARNER, model=model)}, []
    sweep = functools.partial(krp.sweep, agents, [toy_envs.Recall], seeds=2, steps=300, run_dir="s")
    with pytest.raises(krp.RunError, match=r"(?s)Every trial failed.*licence"):
        sweep(callbacks=[krp.callbacks.Notify(notices.append)], verbose=0)
    assert notices[0].failed
    Path("licence").touch()
    stop = krp.callbacks.StopOn("evaluation", 0)
    result = sweep(resume=True, parallel=1, callbacks=[stop], verbose=0)
    assert result.stop_reason == "evaluation reached 0"
    assert list(result.leaderboard[0]["seed_scores"]) == [0]
    with pytest.raises(krp.RunError, match="not finished"):
        result.refine(100)


def test_trials_on_an_env_with_one_simulator_take_turns(tmp_path):
    envs = [functools.partial(toy_envs.OutsideSimulator, tmp_path / "state")]
    with pytest.warns(UserWarning, match="even in different processes"):
        result = krp.sweep({"a": LEARNER}, envs, seeds=2, steps=300, verbose=0)
    assert result.leaderboard[0]["seed_scores"] == {0: 15, 1: 15}
    for file in (files := list(result.run_dir.glob("trials/*/*/episodes.csv"))):
        assert set(np.loadtxt(file, delimiter=",", skiprows=1, usecols=3)) == {15}
    assert len(files) == 2
