"""`env_kwargs`, `agent.envs`, the numbers of `info`, `krp.evaluate` and `krp.compare`."""

import csv
import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import toy_envs
from helpers import SYNC, small_agent
from toy_envs import Levelled, name_the_cue

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main

HERE = {"actors": 0, "verbose": 0}
LEVELLED = f"{toy_envs.__file__}:Levelled"


def levels(agent):
    return {info["level"] for info in agent.evaluate(2, **HERE).infos}


@pytest.mark.parametrize("env", [Levelled, LEVELLED, "toy_envs:Levelled"])
def test_env_kwargs_reach_the_env_and_a_wrong_one_is_named(env):
    assert levels(krp.D3QN(env, env_kwargs={"level": 3})) == {3}
    with pytest.raises(TypeError, match=r"no setting `levl`. Did you mean `level`"):
        krp.D3QN(env, env_kwargs={"levl": 3})


def test_env_kwargs_of_an_id_are_those_of_gymnasiums_make():
    given = {"sutton_barto_reward": True, "max_episode_steps": 3}
    result = krp.evaluate("random", "CartPole-v1", env_kwargs=given, **HERE)
    assert set(result.lengths) == {3} and result.mean == 0
    with pytest.raises(ValueError, match="this one is made already"):
        krp.D3QN(Levelled(), env_kwargs={"level": 3})


@pytest.mark.parametrize(
    "env",
    [
        Levelled,
        lambda: gymnasium.wrappers.TimeLimit(Levelled(), 9),
        lambda: gymnasium.vector.SyncVectorEnv([Levelled] * 2),
        None,
    ],
)
def test_edits_between_calls_reach_later_copies_once_and_in_order(env):
    agent = krp.D3QN(env or Levelled())
    agent.envs.set_attr("level", 2)
    assert set(agent.envs.call("go_up", by=3)) == set(agent.envs.call("level")) == {5}
    assert levels(agent) == levels(agent) == {5}
    agent.envs.set_attr("level", 1)
    assert levels(agent) == {1}
    with pytest.raises(AttributeError, match=r"has no `levl`. Did you mean `level`"):
        agent.envs.set_attr("levl", 2)
    with pytest.raises(krp.EnvError, match=r"(?s)calling `go_up` raised.*TypeError"):
        agent.envs.call("go_up", "far")


class Curriculum(krp.callbacks.Callback):
    def on_episode_end(self, episode, logs):
        self.agent.envs.set_attr("level", logs["step"] // 110)


def test_curriculum_leaves_the_best_of_its_last_level_and_resumes_there_with_its_numbers():
    options = SYNC | {"run_dir": "run", "resume": True, "eval_every": 50}
    history = small_agent(Levelled).fit(300, callbacks=[Curriculum()], **options)
    assert history.evaluations[0]["mean"] > 0
    assert '"score": -95.0' in Path("run/best/index.json").read_text()
    resumed = small_agent(Levelled).fit(350, **options).history
    assert resumed["info/level"][:60] == history.history["info/level"]
    assert resumed["info/level"][60:] == [2] * 10 and resumed["info/level"][0] == 0
    assert math.isnan(resumed["info/hard/a,b"][0]) and resumed["info/hard/a,b"][-1] == 1
    rows = [*csv.DictReader(Path("run/episodes.csv").read_text().splitlines())]
    assert [float(row["info/level"]) for row in rows] == resumed["info/level"]
    assert [row["info/hard/a,b"] for row in rows] == [
        "1.0" if level else "" for level in resumed["info/level"]
    ]
    assert not [*Path("run").glob("episodes-*")]


class Terrain(Levelled):
    ground = None

    def pave(self, top):
        self.ground = range(top)


@pytest.mark.filterwarnings("ignore:Checkpoints leave out the env's `ground`")
@pytest.mark.parametrize("how", [("set_attr", "ground", range(3)), ("call", "pave", 3)], ids=str)
def test_run_does_not_resume_without_a_change_that_it_could_not_store(how):
    method, *arguments = how

    class Again(krp.callbacks.Callback):
        def on_train_begin(self, logs):
            getattr(self.agent.envs, method)(*arguments)

    class Idle(krp.callbacks.Callback):
        def on_train_begin(self, logs):
            pass

    options = SYNC | {"run_dir": "run", "resume": True}
    with pytest.warns(UserWarning, match="leave out the env's `ground`"):
        small_agent(Terrain).fit(50, callbacks=[Again()], **options)
    for callbacks in ([], [Idle()]):
        with pytest.raises(krp.RunError, match=rf"`ground`.*{method}\('{arguments[0]}', \.\.\.\)"):
            small_agent(Terrain).fit(100, callbacks=callbacks, **options)
    assert small_agent(Terrain).fit(100, callbacks=[Again()], **options).steps == 100
    agent = small_agent(Terrain)
    getattr(agent.envs, method)(*arguments)
    assert agent.fit(150, **options).steps == 150
    assert agent.envs.call("ground") == [range(3)]


def test_any_policy_is_scored_on_the_same_episodes():
    class Sequence:
        def reset(self):
            self.steps = 0

        def __call__(self, observation):
            self.steps += 1
            return name_the_cue(observation) if self.steps <= 2 else 1 - name_the_cue(observation)

    def returns(policy, env=toy_envs.Match):
        return krp.evaluate(policy, env, 20, seed=5, **HERE).returns

    agent = krp.D3QN(toy_envs.Match, seed=0)
    agent.save("model.keras")
    own = agent.evaluate(20, seed=5, **HERE).returns
    assert returns(agent) == returns("model.keras") == returns(agent.policy()) == own
    assert returns(f"{toy_envs.__file__}:name_the_cue") == [5] * 20
    assert returns(Sequence()) == [2] * 20
    assert returns("random") == returns("random") and 1.5 < np.mean(returns("random")) < 3.5
    assert returns(lambda _, action_mask: action_mask.argmax(), toy_envs.Masked) == [5] * 20
    harder = agent.evaluate(20, env=lambda: Levelled(1), seed=5, **HERE)
    assert harder.returns == [each - 50 for each in own]
    with pytest.raises(ValueError, match="Expected `env` to have"):
        agent.evaluate(env="CartPole-v1")


def test_shell_trains_by_seconds_and_goals_and_compares_the_runs(capsys):
    def train(folder, *words):
        usual = "--actors 0 --hidden 8 --gamma 0.3 --seed 0 --verbose 2 --no-tensorboard --resume"
        assert main(["train", LEVELLED, "--run-dir", folder, *usual.split(), *words]) == 0
        return capsys.readouterr().out

    train("&a;/run", "--seconds", "0.5", "--env-kwargs", "length=3")
    assert krp.load("&a;/run").history.stop_reason == "seconds"
    assert "This run is finished" in train("&a;/run")
    steps = krp.load("&a;/run").history.steps
    train("&a;/run", "--steps", str(steps + 60))
    assert set(krp.load("&a;/run").history.history["episode_length"]) == {3}
    said = train("b/run", "--steps", "9000", "--stop-on", "average_return=4.6", "window=10")
    assert "Stopped (average_return reached 4.6)" in said
    assert main(["compare", "&a;/run", "b/run"]) == 0
    said, page = capsys.readouterr().out, Path("comparison.html").read_text()
    assert said.index("b/run") < said.index("&a;/run") and "The env differed" in said
    assert "&amp;a;/run" in page and "&a;" not in page
    first, second = krp.compare(["&a;/run", "b/run"]).table
    assert (first["score"], first["ci95"], second["settings"]) == (5, 0, {"length": 3})
    assert main(["compare", "b"]) == 1 and "holds no run" in capsys.readouterr().err


def test_runs_on_one_env_compare_though_their_budgets_gave_them_other_caps():
    for name, steps in (("short", 20), ("long", 300)):
        small_agent(warmup_steps=299).fit(steps, **SYNC | {"run_dir": name, "eval_every": steps})
    verdict, lengths, _ = krp.compare(["short", "long"]).notes
    assert verdict.startswith("The best model") and lengths.endswith("20 to 300 steps.")


@pytest.mark.parametrize(
    ("algorithm", "name", "meant"),
    [
        (krp.D3QN, "learning_starts", "`warmup_steps`"),
        (krp.D3QN, "n_steps", "`n_step`"),
        (krp.D3QN, "ExperienceBufferLength", "`buffer_size`"),
        (krp.SAC, "ent_coef", "`temperature`"),
        (krp.SAC, "train_freq", "`updates_per_step`"),
        (krp.PPO, "ent_coef", "`entropy_weight`"),
        (krp.PPO, "n_steps", "`rollout_steps`"),
        (krp.PPO, "learning_starts", "for agents with a replay"),
    ],
)
def test_other_libraries_names_get_ours(algorithm, name, meant, capsys):
    with pytest.raises(TypeError, match=meant):
        algorithm("CartPole-v1", **{name: 1})
    with pytest.raises(SystemExit):
        main(["train", "CartPole-v1", "--learning-starts", "5"])
    assert "Did you mean --warmup-steps?" in capsys.readouterr().err
