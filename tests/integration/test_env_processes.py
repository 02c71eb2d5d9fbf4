"""Copies of the user's env in actor processes."""

import contextlib
import functools
import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import toy_envs
from helpers import QUIET, eventually, run_python, small_agent, write

import keras_rl_parallel as krp
from keras_rl_parallel.actors.messages import ActorSetup
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.envs.source import EnvSource


def test_a_constant_that_was_set_on_an_imported_class_reaches_actors(monkeypatch):
    monkeypatch.setattr(toy_envs.Pay, "bonus", 4.0)
    agent = small_agent(functools.partial(toy_envs.Pay, 0))
    assert agent.evaluate(1, actors=1, verbose=0).mean == 4


@pytest.mark.parametrize("way", ["attribute", "closure", "class"])
def test_a_change_in_a_callback_reaches_every_copy_and_the_best_model(way, monkeypatch):
    monkeypatch.setattr(toy_envs.Pay, "bonus", 0.0)
    instance, settings = toy_envs.Pay(pay=0), {"bonus": 0.0}
    envs = {
        "attribute": instance,
        "class": functools.partial(toy_envs.Pay, 0),
        "closure": lambda: gymnasium.wrappers.TransformReward(
            toy_envs.Pay(0), lambda reward: settings["bonus"]
        ),
    }

    class Harder(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            if episode == 100:
                settings["bonus"] = -5.0
                (toy_envs.Pay if way == "class" else instance).bonus = -5.0

    options = {"actors": 2, "envs_per_actor": 2, "eval_every": 50, "eval_episodes": 2}
    agent = small_agent(envs[way])
    history = agent.fit(500, mode="sync", callbacks=[Harder()], run_dir=None, verbose=0, **options)
    returns = history.history["episode_return"]
    assert set(returns[:100]) == {0} and set(returns[200:]) == {-5}
    assert {candidate.score for candidate in run_of(agent).state.ranking.candidates} == {-5}


def test_a_callback_that_plays_the_users_instance_spoils_no_episode():
    env = toy_envs.Toy()

    class Plays(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            env.reset()
            for _ in range(episode % 4):
                env.step(0)

    history = small_agent(env).fit(300, actors=1, envs_per_actor=3, callbacks=[Plays()], **QUIET)
    assert set(history.history["episode_length"]) == {5}


@pytest.mark.parametrize("envs", ["auto", 4])
def test_copies_that_share_a_simulator_never_share_a_process(envs, recwarn):
    agent = small_agent(toy_envs.SharedSimulator)
    history = agent.fit(3000, envs_per_actor=envs, run_dir=None, verbose=0)
    evaluated = [value for logs in history.evaluations for value in logs["returns"]]
    assert set(history.history["episode_return"]) == set(evaluated) == {15}
    assert any("disturb each other" in str(each.message) for each in recwarn) == (envs == 4)


def test_an_env_that_changes_the_working_folder_moves_neither_the_run_nor_its_next_copy():
    def make():
        os.chdir("simulator")
        return toy_envs.Pay(float(Path("pay").read_text()), good=0)

    write("simulator/pay", "3")
    here = Path.cwd()
    for actors in (0, 1):
        options = {"actors": actors, "envs_per_actor": 2, "run_dir": f"run{actors}", "verbose": 0}
        history = small_agent(make).fit(50, **options)
        assert (history.restarts, max(history.history["episode_return"])) == (0, 3)
        assert Path.cwd() == here and Path(f"run{actors}/best.keras").exists()


def test_an_env_that_counts_its_episodes_is_not_made_anew_for_each_evaluation():
    options = {"eval_env": toy_envs.Toy, "eval_every": 100, "run_dir": None, "verbose": 0}
    history = small_agent(toy_envs.Fading).fit(1500, actors=2, **options)
    assert len(history.evaluations) > 5 and min(history.history["episode_return"]) < -5 * 80


def test_copies_that_talk_to_one_simulator_are_found_and_only_one_runs(tmp_path):
    agent = small_agent(functools.partial(toy_envs.OutsideSimulator, tmp_path / "state"))
    with pytest.warns(UserWarning, match="even in different processes.*`index`"):
        history = agent.fit(400, run_dir=None, verbose=0)
    assert set(history.history["actor"]) == {0} and set(history.history["episode_return"]) == {15}
    assert {score for each in history.evaluations for score in each["returns"]} == {15}
    assert set(agent.evaluate(8, verbose=0).returns) == {15}


def test_a_loaded_agent_is_evaluated_on_one_copy_of_a_shared_simulator(tmp_path):
    agent = small_agent(functools.partial(toy_envs.OutsideSimulator, tmp_path / "state"))
    with pytest.warns(UserWarning, match="even in different processes"):
        assert set(agent.evaluate(60, verbose=0).returns) == {15}


def test_copies_with_a_simulator_each_run_side_by_side(tmp_path):
    agent = small_agent(lambda: toy_envs.OutsideSimulator(tmp_path / str(os.getpid())))
    history = agent.fit(1500, **QUIET).history
    assert len(set(history["actor"])) > 2 and set(history["episode_return"]) == {15}


def test_the_identity_outlasts_a_rerun_and_a_comment_but_not_an_edit():
    script = """
        import gymnasium, numpy, toy_envs
        from keras_rl_parallel.envs.source import EnvSource
        KINDS = {"a", "b", "c"}
        class Mine(toy_envs.Match):
            def __init__(self):
                super().__init__()
                self.rng = numpy.random.default_rng()
            def reward(self, action):
                return 7 * len(KINDS)
        for env in (Mine, Mine(), "CartPole-v1", gymnasium.make("Pendulum-v1")):
            print(EnvSource.of(env).inspect().identity().digest)
    """
    sources = [script, f"\n        # A comment.{script}", script.replace("7 *", "8 *")]
    first, again, edited = (run_python(write("s.py", each)).stdout.split() for each in sources)
    assert first == again and [*map(str.__eq__, first, edited)] == [False, False, True, True]


def test_stored_episodes_are_not_those_of_another_env():
    agent = small_agent(env := toy_envs.Pay(pay=0))
    for env.bonus in (1.0, -50.0, 1.0):
        assert agent.evaluate(2, actors=1, run_dir="run", verbose=0).mean == env.bonus
    assert len(list(Path("run/evaluations").iterdir())) == 2


def test_a_sweep_resumes_only_on_the_envs_that_it_scored():
    def sweep(env):
        options = {"steps": 100, "seeds": 1, "run_dir": "sweep", "resume": True, "verbose": 0}
        return krp.sweep([functools.partial(krp.D3QN, hidden=[4])], {"main": env}, **options)

    def instance(**attributes):
        vars(env := toy_envs.Pay()).update(attributes)
        return env

    first = sweep(instance(started=1)).leaderboard
    assert sweep(instance(started=2)).leaderboard == first
    for env, cause in [
        (toy_envs.Rebuilt(), "was Pay, and is now Rebuilt"),
        (functools.partial(toy_envs.Pay, 2.0), "other arguments"),
        (instance(pay=9.0), "a random policy now scores"),
        (instance(good=0), "the same seeds and actions now give other returns"),
    ]:
        with pytest.raises(krp.RunError, match=cause):
            sweep(env)


def test_a_simulator_that_drops_its_earlier_client_gets_one_copy_and_no_spoiled_step(tmp_path):
    agent = small_agent(functools.partial(toy_envs.OneClient, tmp_path / "state"))
    with pytest.warns(UserWarning, match="even in different processes"):
        history = agent.fit(400, **QUIET)
    assert set(history.history["episode_return"]) == {15} and history.restarts == 2


@pytest.mark.parametrize("length", [1, 5])
def test_short_episodes_with_a_generator_of_their_own_pass_the_check(length):
    def make():
        (env := toy_envs.OwnDice(np.random.default_rng())).length = length
        return env

    env = EnvSource.of(make).inspect()
    with contextlib.closing(ActorPool(ActorSetup(env.source, env.spaces), local=False)) as pool:
        pool.checks_processes = True
        pool.resize(3, 1, 0)
        eventually(lambda: not (pool.receive() or pool.is_checking))
        assert len(pool) == 3 and not pool.shares_simulator
