import functools
import os
import threading
from pathlib import Path

import gymnasium
import pytest
import toy_envs
from helpers import QUIET, Spy, run_python, small_agent, write

import keras_rl_parallel as krp


def test_actors_are_processes_without_tensorflow_and_with_their_own_indices_and_episodes():
    spy = Spy()
    agent = small_agent(toy_envs.Reporter, warmup_steps=10_000, epsilon_end=1.0)
    agent.fit(3000, actors=3, envs_per_actor=2, send_every=100, callbacks=[spy], **QUIET)
    infos = [episode["info"] for episode in spy.episodes]
    assert len({info["pid"] for info in infos} - {os.getpid()}) == 3
    assert {info["index"] for info in infos} == set(range(6))
    assert not any(info["heavy_modules"] for info in infos)
    assert infos[0]["environ"] == {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "-1"}
    by_env = [
        tuple(e["episode_return"] for e in spy.episodes if e["info"]["index"] == index)[:10]
        for index in range(6)
    ]
    assert len(set(by_env)) == 6


def test_script_with_its_own_env_and_no_main_guard_runs_once_and_quietly():
    write("json.py", "1 / 0")  # Nothing in the working directory may get in an actor's way.
    script = write(
        "project/train.py",
        """
        import os, gymnasium, toy_envs
        import keras_rl_parallel as krp

        if hasattr(os, "sched_setaffinity"):  # One core leaves TensorFlow one thread.
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with open("ran.txt", "a") as file:
            file.write("once")
        BONUS = 100

        class Mine(toy_envs.Match):
            def reward(self, action):
                print("chatter")
                return super().reward(action) + BONUS

        gymnasium.register("Mine-v0", "__main__:Mine")
        for env in (Mine, "Mine-v0"):
            history = krp.D3QN(env, hidden=[8]).fit(100, actors=2, verbose=0)
            print(history.steps, min(history.history["episode_return"]) >= 500)
        """,
    )
    done = run_python(script)
    assert (done.stdout, done.stderr) == ("100 True\n100 True\n", "")
    assert Path("ran.txt").read_text() == "once"
    assert "chatter" in next(Path("runs").glob("Mine-D3QN-*/logs/actor-1.log")).read_text()


def test_factory_may_use_an_id_registered_only_here():
    gymnasium.register("OnlyHere-v0", lambda: toy_envs.Match(length=2))
    agent = small_agent(lambda: gymnasium.make("OnlyHere-v0"))
    assert set(agent.fit(30, actors=1, **QUIET).history["episode_length"]) == {2}


def test_old_api_trains():
    agent = small_agent(toy_envs.OldStyle)
    agent.fit(600, actors=1, **QUIET)
    assert agent.evaluate(2, actors=0, verbose=0).returns == [3, 3]


def test_instance_that_cannot_be_copied_runs_here_and_stays_open():
    env = toy_envs.Exclusive("lock")
    env.connection = threading.Lock()
    spy = Spy()
    with pytest.warns(UserWarning, match="cannot be copied.*To go parallel"):
        small_agent(env).fit(50, actors=4, run_dir=None, verbose=0, callbacks=[spy])
    assert len(spy.episodes) == 10 and spy.evaluations
    assert Path("lock").exists()


@pytest.mark.parametrize(
    ("options", "separate_eval_env"),
    [({"actors": 0}, False), ({"actors": 1, "envs_per_actor": 1}, False), ({"actors": 0}, True)],
)
def test_single_instance_env_is_never_alive_twice(options, separate_eval_env, tmp_path):
    env = functools.partial(toy_envs.Exclusive, tmp_path / "lock")
    agent = small_agent(env)
    eval_env = functools.partial(env) if separate_eval_env else None
    history = agent.fit(2000, eval_every=500, eval_env=eval_env, run_dir=None, verbose=0, **options)
    assert len(history.evaluations) == 4
    assert set(history.history["episode_length"]) == {5} and len(history.history["step"]) == 400
    assert len(agent.evaluate(4, verbose=0).returns) == 4
    assert not (tmp_path / "lock").exists()


def test_odd_info_values_do_not_stop_a_run():
    class Odd(toy_envs.Match):
        def info(self):
            return {"lock": threading.Lock(), "score": 7}

    spy = Spy()
    small_agent(Odd).fit(10, actors=1, callbacks=[spy], **QUIET)
    assert spy.episodes[0]["info"]["score"] == 7 and "lock" in spy.episodes[0]["info"]["lock"]


def test_run_that_fails_before_its_first_step_frees_its_folder():
    with pytest.raises(krp.EnvError):
        small_agent(lambda: toy_envs.Faulty(lambda env: 1 / 0, at=1)).fit(
            9, run_dir="run", verbose=0
        )
    assert "ZeroDivisionError" in Path("run/logs/actor-0.log").read_text()
    assert small_agent().fit(9, run_dir="run", verbose=0).steps == 9
