"""What a release has offered, and what it has written, works in every later one."""

import dataclasses
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import released_scripts
import toy_envs
from helpers import ROOT
from released_files import CUES
from released_files import sweep as resume_sweep

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.compat.keon import DQNAgent

RELEASED = ROOT / "tests/released"


@pytest.fixture(params=["format-1", "format-2"])
def expected(request):
    """Copies a format's files here."""
    shutil.copytree(RELEASED / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def format_1():
    shutil.copytree(RELEASED / "format-1", ".", dirs_exist_ok=True)


def resume_run(steps):
    agent = krp.D3QN(toy_envs.Match, hidden=(8,))
    return agent, agent.fit(steps, actors=0, run_dir="run", resume=True, verbose=0)


def test_a_run_opens_whole_and_goes_on(expected):
    agent = krp.load("run", toy_envs.Match)
    np.testing.assert_allclose(agent.model(CUES), expected["run"]["q"], atol=1e-5)
    assert agent.history.history["episode_return"] == expected["run"]["returns"]
    assert agent.restore_best().evaluate(5, actors=0, verbose=0).mean == 5
    agent, history = resume_run(400)
    assert (history.steps, history.updates) == (400, expected["run"]["updates"] + 50)
    assert run_of(agent).buffer.storage.steps == 400
    assert history.history["episode_return"][:60] == expected["run"]["returns"]


@pytest.mark.parametrize("name", ["sac.keras", "sac.h5"])
def test_a_model_acts_as_it_did_and_trains_on(name, expected):
    agent = krp.load(name, toy_envs.Aim)
    np.testing.assert_allclose(agent.predict(CUES), expected["sac"], rtol=1e-4)
    assert agent.fit(40, actors=0, run_dir=None, eval_every=None, verbose=0).steps == 140


@pytest.mark.parametrize("name", released_scripts.AGENTS)
def test_an_unchanged_script_resumes_a_run_just_as_the_release_would(name, format_1):
    agent = released_scripts.AGENTS[name]()
    agent.predict(released_scripts.STATES)  # It builds the network with today's defaults.
    for steps in (240, 260):  # The second time, the folder is of today's format.
        released_scripts.train(agent, name, steps)
        outputs, agent = agent.model(released_scripts.STATES), released_scripts.AGENTS[name]()
    wanted = json.loads(Path("scripts/expected.json").read_text())[name]
    np.testing.assert_allclose(outputs, wanted, atol=1e-3)


def test_a_refused_resume_leaves_the_agent_its_own_settings(format_1):
    agent = krp.D3QN(toy_envs.Match, hidden=(9,))
    with pytest.raises(krp.RunError, match="other network"):
        agent.fit(400, run_dir="run", resume=True)
    assert agent.config == krp.D3QN(toy_envs.Match, hidden=(9,)).config


def test_a_sweeps_trial_that_had_not_begun_gets_the_settings_of_its_rivals(format_1):
    shutil.rmtree("sweep/trials/001-small-Match")
    resume_sweep().refine(100, top=2)
    first, second = (krp.load(run).config for run in sorted(Path("sweep/trials").glob("*/seed-0")))
    assert first.reward_scale == 1 and dataclasses.replace(first, gamma=second.gamma) == second


def test_a_drop_in_class_reads_its_weights(expected):
    (agent := DQNAgent(2, 2)).load("drop_in.h5")
    np.testing.assert_allclose(agent.model(CUES), expected["drop_in"], atol=1e-5)


def test_a_sweep_opens_and_is_refined(expected):
    result = resume_sweep()
    assert [[row["settings"], row["score"]] for row in result.leaderboard] == expected["sweep"]
    assert result.refine(100).leaderboard[0]["steps"] == 400
    events = b"".join(file.read_bytes() for file in Path("sweep/trials").rglob("events.out.*"))
    assert b"episode/return" in events and b"_hparams_" not in events  # The sweep has its own.
    assert result.best().predict(CUES).tolist() == [0, 1]


def make_newer(file):
    if file.suffix != ".keras":
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 3}))
        return
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("keras_rl_parallel.json", '{"format_version": 3}')


@pytest.mark.parametrize(
    ("pattern", "use"),
    [
        ("run/config.json", lambda: resume_run(400)),
        ("run/config.json", lambda: krp.load("run")),
        ("run/checkpoints/*.json", lambda: resume_run(400)),
        ("sweep/sweep.json", resume_sweep),
        ("sac.keras", lambda: krp.load("sac.keras")),
    ],
)
def test_a_newer_format_is_refused_and_left_untouched(pattern, use, format_1):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    for file in Path().glob(pattern):
        make_newer(file)
    before = contents()
    with pytest.raises(krp.RunError, match=r"newer keras_rl_parallel\. Upgrade"):
        use()
    assert contents() == before


def test_newer_stored_evaluations_are_refused_and_left_untouched(format_1):
    agent = krp.load("run", env=toy_envs.Match)
    agent.evaluate(episodes=2, run_dir="run", verbose=0)
    (file,) = Path("run/evaluations").iterdir()
    file.write_text(newer := file.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(krp.RunError, match=r"newer keras_rl_parallel\. Upgrade"):
        agent.evaluate(episodes=3, run_dir="run", verbose=0)
    assert file.read_text() == newer
