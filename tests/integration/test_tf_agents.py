"""Against the real package, which `make test-oldest` installs in an environment of its own."""

import pickle
import re

import numpy as np
import pytest
import toy_envs
from helpers import QUIET, ROOT, SMALL, Spy, small_agent

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.common import pickling
from keras_rl_parallel.compat.pylessons import DQNAgent

pytest.importorskip("tf_agents")

from tf_agents.drivers.py_driver import PyDriver
from tf_agents.environments import BatchedPyEnvironment, PyEnvironment, TFPyEnvironment, wrappers
from tf_agents.metrics import py_metrics
from tf_agents.specs import ArraySpec, BoundedArraySpec
from tf_agents.trajectories import time_step as ts


class Cues(PyEnvironment):
    """Pays for naming the cue, five times."""

    def __init__(self):
        super().__init__(handle_auto_reset=True)
        self.rng = np.random.default_rng()

    def observation_spec(self):
        return {"cue": BoundedArraySpec((), np.int32, 3, 5), "noise": ArraySpec((2,), np.float64)}

    def action_spec(self):
        return BoundedArraySpec((), np.int32, 3, 5)

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def get_info(self):
        return {"turns": self.turns}

    def observe(self):
        self.cue = np.int32(self.rng.integers(3, 6))
        return {"cue": self.cue, "noise": self.rng.normal(0, 0.01, 2)}

    def _reset(self):
        self.turns = 0
        return ts.restart(self.observe())

    def _step(self, action):
        assert self.action_spec().check_array(action)
        self.turns, reward = self.turns + 1, float(action == self.cue)
        return (ts.termination if self.turns == 5 else ts.transition)(self.observe(), reward)


class Steady(PyEnvironment):
    """Pays 1 for ever, with a discount of its own."""

    def __init__(self, discount=1.0, last=None):
        super().__init__()
        self.discount, self.last = discount, last

    def observation_spec(self):
        return ArraySpec((1,), np.float32)

    def action_spec(self):
        return BoundedArraySpec((2,), np.float32, [0, -4], [1, 9])

    def _reset(self):
        return ts.restart(np.ones(1, np.float32))

    def _step(self, action):
        assert self.action_spec().check_array(action)
        if self.last:
            return self.last(np.ones(1, np.float32), 1.0)
        return ts.transition(np.ones(1, np.float32), 1.0, self.discount)


def drive(env, policy, episodes):
    returns, lengths = py_metrics.AverageReturnMetric(), py_metrics.AverageEpisodeLengthMetric()
    PyDriver(env, policy, [returns, lengths], max_episodes=episodes).run(env.reset())
    return returns.result(), lengths.result()


def test_actors_learn_it_and_the_policy_runs_under_tf_agents_own_driver():
    agent, spy = small_agent(Cues), Spy()
    policy = agent.as_py_policy()
    assert policy.action_spec == Cues().action_spec()
    agent.fit(1500, actors=1, callbacks=[spy], **QUIET)
    assert spy.episodes[0]["info"] == {"turns": 5}
    assert drive(Cues(), policy, 10) == (5, 5)
    assert drive(BatchedPyEnvironment([Cues(), Cues()], multithreading=False), policy, 10) == (5, 5)
    assert agent.evaluate(4, actors=0, verbose=0).returns == [5] * 4


@pytest.mark.parametrize(
    ("make", "discounts"),
    [
        (lambda: wrappers.TimeLimit(Steady(), 3), {0.25, 0.5}),
        (lambda: wrappers.TimeLimit(Steady(0.5), 3), {0.0625, 0.25}),
        (lambda: wrappers.TimeLimit(Steady(0.0), 3), {0}),
        (lambda: Steady(last=ts.termination), {0}),
        (lambda: Steady(last=ts.truncation), {0.5}),
    ],
)
def test_discounts_and_time_limits_reach_the_targets(make, discounts):
    agent = krp.DDPG(make, seed=0, **SMALL | {"gamma": 0.5, "n_step": 2})
    agent.fit(12, actors=0, **QUIET)
    storage = run_of(agent).buffer.storage
    assert set(storage.gather(np.flatnonzero(storage.has_step)).discount) == discounts


def test_the_time_limit_is_read_replaced_and_put_back():
    env = wrappers.RunStats(wrappers.TimeLimit(Steady(), 3))
    agent = krp.SAC(env, seed=0, **SMALL)
    assert agent.evaluate(1, actors=0, verbose=0).capped == 0
    assert agent.evaluate(2, actors=0, max_episode_steps=7, verbose=0).lengths == [7, 7]
    assert pickle.loads(pickling.dumps(env)).action_spec() == env.action_spec()
    assert drive(env, agent.as_py_policy(), 2) == (3, 3)


def test_a_drop_in_class_takes_one_and_a_gymnasium_agent_gives_a_policy():
    class Flat(Cues):
        def observation_spec(self):
            return ArraySpec((2,), np.float64)

        def observe(self):
            return super().observe()["noise"]

    env = DQNAgent(Flat).env
    assert env.reset().shape == (2,) and env.step(3)[2] is False
    step = ts.restart(np.float32([1, 0]))
    agent = small_agent(toy_envs.Match)
    assert agent.as_py_policy().action(step).action == agent.predict(step.observation)


def test_the_manuals_sample_runs(capsys):
    class PlainCues(Cues):  # With the noise, so short a run misses one cue in a hundred.
        def observe(self):
            return super().observe() | {"noise": np.zeros(2)}

    page = (ROOT / "docs/export.md").read_text()
    sample = re.search(r"needs tf_agents -->\n```python\n(.*?)```", page, re.DOTALL)[1]
    exec(sample.replace("actors=1", "actors=0"), {"krp": krp, "make_py_environment": PlainCues})
    assert capsys.readouterr().out.splitlines()[-1] == "5.0"


@pytest.mark.parametrize("wrap", [TFPyEnvironment, lambda env: BatchedPyEnvironment([env], False)])
def test_batches_are_refused(wrap):
    with pytest.raises(ValueError, match="single `PyEnvironment`"):
        krp.D3QN(wrap(Cues()))
