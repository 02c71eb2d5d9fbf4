"""Envs that raise, die and hang, in real processes."""

import ctypes
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import QUIET, Spy, eventually, is_gone, small_agent

import keras_rl_parallel as krp
from keras_rl_parallel.actors import watchdog
from keras_rl_parallel.actors.messages import Heartbeat
from keras_rl_parallel.actors.watchdog import Liveness, Watchdog
from keras_rl_parallel.agents.agent import run_of

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses fork and signals")

IN_FOLDER = QUIET | {"run_dir": "run"}


def faults():
    return [json.loads(line) for line in Path("run/logs/faults.jsonl").read_text().splitlines()]


def each_fault():
    """Local functions travel by value, so that actors need not import this module."""

    def broken_simulator(env):
        raise ConnectionError("the simulator went away")

    def fork_and_die(env):
        if os.fork() == 0:
            time.sleep(300)  # Keeps the actor's pipe open.
        os._exit(3)

    return {
        "exception": (broken_simulator, "step 7.*in broken_simulator.*simulator went away"),
        "nan": (lambda env: ([0, np.nan], 0, False, False, {}), r"step 7.*element \[1\]"),
        "segfault": (lambda env: ctypes.string_at(0), "killed by signal 11.*in <lambda>"),
        "exit": (fork_and_die, "exited with code 3"),
        "hang in Python": (lambda env: time.sleep(300), "hung for 1 s.*in <lambda>"),
        "hang in C": (lambda env: [ctypes.PyDLL(None).sleep(300) for _ in "12"], "hung for 1 s"),
    }


@pytest.mark.parametrize("kind", each_fault())
def test_actor_is_replaced_with_its_children_and_the_cause_is_shown(kind, tmp_path):
    fault, message = each_fault()[kind]

    def with_children(env):
        sleeper = [sys.executable, "-c", "import time; time.sleep(300)"]
        for options in ({"start_new_session": True}, {"env": {}}):
            (tmp_path / f"{subprocess.Popen(sleeper, **options).pid}.pid").touch()
        return fault(env)

    class ChildrenGoFirst(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            if logs["step"] > 7:
                self.gone = [is_gone(int(file.stem)) for file in tmp_path.glob("*.pid")]

    agent = small_agent(lambda: toy_envs.FaultyOnce(tmp_path / "flag", with_children))
    check = ChildrenGoFirst()
    with pytest.warns(UserWarning, match=f"(?si)actor 0.*{message}"):
        history = agent.fit(40, actors=1, step_timeout=0.7, callbacks=[check], **IN_FOLDER)
    assert (history.steps, history.restarts, history.stop_reason) == (40, 1, "steps")
    assert set(history.history["episode_length"]) == {5}
    assert check.gone == [True, True] and len(faults()) == 1


def test_children_end_with_a_healthy_actor_even_if_close_hangs(tmp_path):
    class Stubborn(toy_envs.Match):
        def reset(self, **options):
            child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
            (tmp_path / f"{child.pid}.pid").touch()
            self.close = lambda: (child, time.sleep(300))
            return super().reset(**options)

    assert small_agent(Stubborn).fit(5, actors=1, **QUIET).restarts == 0
    (child,) = tmp_path.glob("*.pid")
    eventually(lambda: is_gone(int(child.stem)), seconds=5)


def test_close_that_always_hangs_does_not_hold_up_making_the_agent(monkeypatch):
    class Stubborn(toy_envs.Match):
        def __init__(self):
            super().__init__()
            self.child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])

        def close(self):
            self.child.wait()

    monkeypatch.setattr("keras_rl_parallel.envs.probe.CLOSE_SECONDS", 0.3)
    with pytest.warns(UserWarning, match="`close` had not returned"):
        small_agent(Stubborn)


def test_reset_that_hangs_is_a_fault(tmp_path):
    class Stuck(toy_envs.Match):
        def reset(self, **options):
            if toy_envs.is_first(tmp_path / "flag"):
                time.sleep(300)
            return super().reset(**options)

    with pytest.warns(UserWarning, match="(?s)hung for.*in reset"):
        history = small_agent(Stuck).fit(20, actors=1, step_timeout=1, **QUIET)
    assert (history.steps, history.restarts) == (20, 1)


def test_others_go_on_while_a_reset_hangs(tmp_path):
    class StuckUntilAnotherIsFar(toy_envs.Match):
        steps_in_process = 0

        def reset(self, **options):
            if toy_envs.is_first(tmp_path / "flag"):
                while not (tmp_path / "far").exists():
                    time.sleep(0.01)
            return super().reset(**options)

        def step(self, action):
            StuckUntilAnotherIsFar.steps_in_process += 1
            if StuckUntilAnotherIsFar.steps_in_process == 1000:
                (tmp_path / "far").touch()
            return super().step(action)

    history = small_agent(StuckUntilAnotherIsFar).fit(2000, actors=2, step_timeout=60, **QUIET)
    assert (history.steps, history.restarts) == (2000, 0) and (tmp_path / "far").exists()


@pytest.mark.parametrize("options", [{"actors": 0}, {"actors": 1}, {"actors": 2, "mode": "sync"}])
def test_faults_more_often_than_episodes_end(options):
    agent = small_agent(lambda: toy_envs.Faulty(lambda env: 1 / 0, at=4), warmup_steps=5)
    with pytest.warns(UserWarning) as warned:
        history = agent.fit(episodes=6, eval_episodes=1, run_dir="run", verbose=0, **options)
    messages = [str(warning.message) for warning in warned]
    assert sum("ZeroDivisionError" in message for message in messages) == 1
    assert sum("only 0 of 1 were finished" in message for message in messages) == 1
    assert (history.broken_episodes, history.history["step"], history.evaluations) == (6, [], [])
    assert history.updates > 0 and history.restarts == len(faults())

    storage = run_of(agent).buffer.storage
    stored = storage.gather(np.flatnonzero(storage.has_step))
    assert len(stored.discount) == history.steps >= 18 and stored.discount.min() > 0


def test_frequent_faults_make_auto_run_fewer_envs_so_that_episodes_end():
    class Brittle(toy_envs.Toy):
        steps_in_process = 0

        def reward(self, action):
            Brittle.steps_in_process += 1
            assert Brittle.steps_in_process < 1500
            return self.np_random.random()

    history = small_agent(lambda: Brittle(200), updates_per_step=0.01).fit(
        10**6, callbacks=[krp.callbacks.StopOn("average_length", 200)], **QUIET
    )
    assert history.restarts >= 1 and history.steps < 6000


def test_env_that_always_fails_ends_the_run_after_a_checkpoint(tmp_path):
    class Doomed(toy_envs.Match):
        def reward(self, action):
            if (tmp_path / "broken").exists():
                raise ConnectionError("gone for good")
            return 1

    class Breaker(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            (tmp_path / "broken").touch()

    agent = small_agent(Doomed)
    with pytest.raises(krp.EnvError, match=r"(?s)keeps failing.*in reward.*gone for good"):
        agent.fit(10**6, actors=1, callbacks=[Breaker()], **IN_FOLDER)
    assert agent.history.restarts == 6
    assert krp.load("run").history.steps == agent.history.steps > 0


def test_evaluation_survives_faults_and_keeps_finished_episodes():
    agent = small_agent()
    flaky = functools.partial(toy_envs.Faulty, lambda env: os._exit(1), 13)
    history = agent.fit(100, actors=2, eval_env=flaky, eval_episodes=8, run_dir=None, verbose=0)
    assert history.evaluations[-1]["lengths"] == [5] * 8 and history.restarts >= 2
    assert small_agent(flaky).evaluate(5, actors=1, verbose=0).lengths == [5] * 5


def test_evaluation_reports_what_it_has_or_fails_if_that_is_nothing():
    class Picky(toy_envs.Match):
        def reset(self, *, seed=None):
            assert seed != 11
            return super().reset(seed=seed)

    agent = small_agent(Picky)
    with pytest.warns(UserWarning, match="only 2 of 3"):
        assert agent.evaluate(3, seed=10, actors=0, verbose=0).missing == 1
    with pytest.raises(krp.EnvError, match=r"(?s)No evaluation episode.*AssertionError"):
        agent.evaluate(1, seed=11, actors=0, verbose=0)


def test_interrupted_evaluation_goes_on_from_its_finished_episodes():
    class Counting(toy_envs.Match):
        def reset(self, *, seed=None):
            self.seeds.append(seed)
            if len(self.seeds) == 4:
                raise KeyboardInterrupt
            return super().reset(seed=seed)

    env = Counting()
    agent, env.seeds, options = small_agent(env), [], {"actors": 0, "run_dir": "run", "verbose": 0}
    with pytest.raises(KeyboardInterrupt):
        agent.evaluate(5, **options)
    with next(Path("run/evaluations").iterdir()).open("a") as journal:
        journal.write('{"evaluation": 0, "se')
    result = agent.evaluate(5, **options)
    assert [seed - env.seeds[0] for seed in env.seeds] == [0, 1, 2, 3, 3, 4]
    assert result == agent.evaluate(5, **options) and len(env.seeds) == 6
    assert result == agent.evaluate(5, seed=env.seeds[0], actors=0, verbose=0)
    small_agent(env, seed=1).evaluate(5, **options)
    assert len(env.seeds) == 6 + 5 + 5  # Other weights play their own.


def test_slow_start_and_slow_steps_are_no_hang(monkeypatch):
    def slow_to_start():
        time.sleep(2 if "KRP_ACTOR" in os.environ else 0)
        return toy_envs.Sleepy(1.2)

    monkeypatch.setattr(watchdog, "_LEAST_SECONDS", 0.5)
    assert small_agent(slow_to_start).fit(3, **QUIET).restarts == 0


def test_auto_timeout_catches_a_hang(monkeypatch, tmp_path):
    monkeypatch.setattr(watchdog, "_LEAST_SECONDS", 1.0)
    env = functools.partial(
        toy_envs.FaultyOnce, tmp_path / "flag", lambda env: time.sleep(300), 200
    )
    assert small_agent(env).fit(400, **QUIET).restarts == 1


def test_watchdog_learns_the_pace_and_ignores_the_machines_sleep():
    def seconds_until_hung(dog, actor):
        actor.intercept(Heartbeat("busy", actor.signs))
        dog.is_hung(actor, 1.0)
        return next(seconds for seconds in range(1, 9999) if dog.is_hung(actor, 1.0))

    dog, actor = Watchdog(None), Liveness()
    assert seconds_until_hung(Watchdog(None), Liveness()) == 1801  # No step has been seen yet.
    dog.knows_pace = True
    actor.intercept(Heartbeat("busy", -1))
    assert not any(dog.is_hung(actor, 8 * 3600) for _ in range(11))
    assert seconds_until_hung(dog, actor) == 101  # Ten times the 10 s that were healthy.


def test_step_timeout_needs_actors():
    with pytest.raises(ValueError, match="`step_timeout` needs actor processes"):
        small_agent().fit(10, actors=0, step_timeout=5)
    assert list(Path().iterdir()) == []


def test_env_that_waits_gets_more_actors_than_cores(monkeypatch):
    monkeypatch.setattr("keras_rl_parallel.common.machine.usable_cores", lambda: 1)
    spy = Spy()
    small_agent(lambda: toy_envs.Sleepy(0.1)).fit(200, callbacks=[spy], **QUIET)
    assert len({episode["actor"] for episode in spy.episodes}) > 2
