"""Which part a run names is planted by a wide margin; no speed is asserted."""

import functools
import time

import pytest
import toy_envs
from helpers import QUIET, small_agent, write

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.common import machine
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner import execution
from keras_rl_parallel.training.time_split import Situation, account


def test_slow_callbacks_and_evaluation_are_named():
    class Dawdler(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            time.sleep(0.1)

    agent = small_agent(functools.partial(toy_envs.Sleepy, 0.002), warmup_steps=1000)
    assert agent.fit(50, actors=0, callbacks=[Dawdler()], **QUIET).bottleneck == "callbacks"
    history = agent.fit(10, actors=0, eval_episodes=50, run_dir=None, verbose=0)
    assert history.bottleneck == "evaluation"


@pytest.mark.parametrize(
    ("actors", "busy_share", "words"),
    [(0, 1, "from 0"), (3, 1, "from 3"), (4, 1, "fills every core"), (9, 0.1, "from 9")],
)
def test_more_actors_are_advised_only_where_they_can_help(actors, busy_share, words):
    situation = Situation(actors, 4, busy_share, 1e-3, False, True)
    lines = account({"env": 0.9, "update": 0.1}, situation)
    assert len(lines) == 2 and words in lines[1]


@pytest.mark.parametrize(
    ("flag", "settings", "is_advised"),
    [
        ("avx512_bf16", {"hidden": (256, 256)}, True),
        ("avx512_bf16", {"hidden": (256, 256), "mixed_precision": True}, False),
        ("avx512_bf16", {"hidden": (64, 64)}, False),
        ("avx512f", {"hidden": (256, 256)}, False),
    ],
)
def test_bfloat16_is_advised_for_a_wide_network_on_a_processor_that_has_it(
    flag, settings, is_advised, monkeypatch
):
    cpuinfo = write("cpuinfo", f"flags : fpu {flag} sse")
    monkeypatch.setattr(execution, "has_bfloat16", lambda: machine.has_bfloat16(cpuinfo))
    agent = krp.D3QN("CartPole-v1", strategy=tf.distribute.MirroredStrategy(["CPU:0"]), **settings)
    situation = Situation(
        1, 4, 1, 1e-5, False, True, run_of(agent).prepare_learner().execution.may_gain_by_half
    )
    assert ("mixed_precision" in account({"env": 0.1, "update": 0.9}, situation)[-1]) == is_advised
