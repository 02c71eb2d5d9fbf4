"""Which part a run names is planted by a wide margin; no speed is asserted."""

import functools
import json
import time

import pytest
import toy_envs
from helpers import QUIET, run_python, small_agent, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.common import machine
from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.learner import execution
from keras_rl_parallel.training.time_split import PARTS, Situation, account


def test_env_bound_run_says_so_and_suggests_actors_and_the_preset(capsys):
    agent = small_agent(functools.partial(toy_envs.Sleepy, 0.02))
    history = agent.fit(150, actors=1, eval_every=None, verbose=2)
    assert history.bottleneck == "env" and list(history.busy) == list(PARTS)
    output = capsys.readouterr().out
    assert "Bottleneck: env. Raise `actors` from 1" in output and "sample_efficient" in output
    events = EventAccumulator(str(history.run_dir / "tensorboard")).Reload()
    assert b"Bottleneck: env" in events.Tensors("bottleneck")[0].tensor_proto.string_val[0]
    peaks = {part: max(point.value for point in events.Scalars(f"busy/{part}")) for part in PARTS}
    assert max(peaks, key=peaks.get) == "env"


def test_learner_bound_run_says_so(capsys):
    agent = small_agent(hidden=(256, 256), batch_size=128, updates_per_step=8, prioritized=False)
    assert agent.fit(100, **QUIET | {"verbose": 2}).bottleneck == "update"
    output = capsys.readouterr().out
    assert "Lower `updates_per_step`" in output and "sample_efficient" not in output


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


@pytest.mark.slow
def test_warm_up_begins_while_tensorflow_loads_and_its_steps_count_once():
    script = """
        import json, sys, time
        import toy_envs
        import keras_rl_parallel as krp
        from keras_rl_parallel.callbacks.base import BuiltInCallback

        class Stamping(toy_envs.Match):
            def info(self):
                return {"at": time.time()}

        class Watch(BuiltInCallback):  # A user's own `on_train_begin` would put the warm-up off.
            stamps = []

            def on_train_begin(self, logs):
                self.begun = time.time()

            def on_episode_end(self, episode, logs):
                self.stamps.append(logs["info"]["at"])

        agent = krp.D3QN(Stamping, hidden=(8,), warmup_steps=100, epsilon_decay_steps=500)
        history = agent.fit(600, actors=2, callbacks=[watch := Watch()], eval_every=None, verbose=0)
        early = sum(at < watch.begun for at in watch.stamps)
        print(json.dumps([early, history.steps, history.updates, len(watch.stamps)]))
    """
    early, steps, updates, episodes = json.loads(run_python(write("s.py", script)).stdout)
    # Epsilon stays above 0.9 for 50 steps, which is ten episodes.
    assert 1 <= early <= 10 and (steps, updates) == (600, 250) and 110 < episodes <= 120
