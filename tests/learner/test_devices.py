"""`devices=`, and how "auto" chooses. Logical CPUs pass for GPUs, and timings are planted."""

import importlib
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from helpers import (
    QUIET,
    SYNC,
    graph_text,
    learner_of,
    replicas,
    run_block,
    small_agent,
    spaces_of,
    weights_of,
)

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.compat import keon
from keras_rl_parallel.learner import choice, devices
from keras_rl_parallel.learner.cost_model import UpdateSize
from keras_rl_parallel.learner.keras_learner import KerasLearner
from keras_rl_parallel.learner.native_learner import NativeLearner
from keras_rl_parallel.learner.tensorflow_learner import TensorFlowLearner
from keras_rl_parallel.networks.translation import graph_program
from keras_rl_parallel.training import autotuner

LONG = 1e9  # Steps.


def where(learner):
    is_native = isinstance(learner, NativeLearner)
    return [0] if is_native else [int(name[-1]) for name in learner._copies.devices]


def chosen(agent, steps, may_use_clock=True):
    run_of(agent).expect(steps, may_use_clock=may_use_clock)
    return where(learner_of(agent))


@pytest.fixture
def plant(monkeypatch):
    """Call it with an update's seconds on the CPU, one GPU and all. It returns what gets timed."""

    def planted(*seconds):
        def measure(learner, _):
            timed.append(places := where(learner))
            return seconds[0 if places == [0] else min(2, len(places))]

        timed = []
        for kind in (KerasLearner, NativeLearner):
            monkeypatch.setattr(kind, "measure", measure)
        return timed

    monkeypatch.setattr(TensorFlowLearner, "_try_update", lambda self: None)
    return planted


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (" All", "all"),
        (["cpu"], "cpu"),
        (1, ("GPU:1",)),
        ("0, 2", ("GPU:0", "GPU:2")),
        (range(2), ("GPU:0", "GPU:1")),
        (np.array([1, 0]), ("GPU:1", "GPU:0")),
        (["/gpu:0", "/device:GPU:1"], ("GPU:0", "GPU:1")),
    ],
)
def test_devices_are_read_as_people_write_them(given, plain):
    assert devices.DEVICES.check("devices", given) == plain


@pytest.mark.parametrize("given", ["cuda", "", [], [0, 0], [-1], [0.5], True, None, ["cpu", 0]])
def test_other_devices_are_refused(given):
    with pytest.raises((ValueError, TypeError), match="`devices` to be 'auto', 'all', 'cpu'"):
        small_agent(devices=given)


def test_missing_gpus_and_clashing_arguments_are_refused_at_once(pretend_gpus):
    pretend_gpus(0)
    with pytest.raises(ValueError, match=r"all GPUs, but TensorFlow sees only CPU.*krp doctor"):
        small_agent(devices="all")
    pretend_gpus(3)
    for make in (small_agent, lambda **where: keon.DQNAgent(4, 2, **where)):
        with pytest.raises(ValueError, match=r"asks for GPU:3, but.*GPU:2\. Leave it out"):
            make(devices=[3])
    with pytest.raises(ValueError, match="either it or `devices`"):
        small_agent(devices=[0], strategy=replicas(1))
    with pytest.raises(ValueError, match=r"over 3 replicas.*Try 18"):
        small_agent(devices="all")


@pytest.mark.parametrize(
    ("seconds", "expected"), [((1, 2, 3), [0]), ((3, 1, 2), [1]), ((3, 2, 1), [1, 2, 3, 4])]
)
def test_a_long_run_takes_the_fastest_and_remembers(seconds, expected, pretend_gpus, plant):
    pretend_gpus(4)
    timed = plant(*(each / 1000 for each in seconds))
    assert chosen(agent := small_agent(), LONG) == expected and len(timed) == 3
    times = "{} ms on the CPU, {} ms on one GPU, {} ms on 4 GPUs; pass `devices`".format(*seconds)
    assert times in run_of(agent).choice.notices[0]

    timed = plant(9, 9, 9)
    assert chosen(again := small_agent(seed=1), 1e5) == expected and not timed
    assert "earlier timing" in run_of(again).choice.notices[0]
    assert run_of(again).learner.update_seconds == 1e-3
    chosen(small_agent(hidden=(17,)), LONG)
    assert len(timed) == 3


def test_a_short_run_and_a_sync_one_are_not_timed(pretend_gpus, plant):
    pretend_gpus(2)
    timed = plant(3e-3, 2e-3, 1e-3)
    assert chosen(agent := small_agent(), 1000) == [0] and not timed
    assert "too short to time" in run_of(agent).choice.notices[0]
    assert chosen(small_agent(), LONG) == [1, 2]
    timed.clear()
    assert chosen(small_agent(), LONG, may_use_clock=False) == [0]
    wide = small_agent(hidden=(512, 512), batch_size=256)
    assert chosen(wide, 1, may_use_clock=False) == [1] and not timed
    assert chosen(agent := small_agent(), 100) == [0]
    assert "too short to repay compiling" in run_of(agent).choice.notices[0]


def test_without_a_clock_only_a_heavy_update_is_shared():
    light, heavy = UpdateSize(3e7, 32, 5e6), UpdateSize(3e7, 1024, 5e6)
    assert light.seconds_on_cores(8) > light.seconds_on_gpus(4) > light.seconds_on_gpus(1)
    assert heavy.seconds_on_gpus(4) < heavy.seconds_on_gpus(1)


def test_auto_shares_a_batch_only_over_as_many_gpus_as_divide_it(pretend_gpus, plant):
    pretend_gpus(3)
    plant(3, 2, 1)
    assert chosen(agent := small_agent(), LONG) == [1, 2] and agent.config.batch_size == 16
    assert chosen(small_agent(learner="native"), LONG) == [0]


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"one GPU": "fast"}', b'{"one GPU": -1}'])
def test_damaged_timings_are_measured_again(content, pretend_gpus, plant):
    pretend_gpus(1)
    timed = plant(1, 2)
    chosen(agent := small_agent(), LONG)
    run_of(agent).choice._timings.path.write_bytes(content)
    assert chosen(small_agent(), LONG) == [0] and len(timed) == 4


def test_a_later_long_run_moves_to_faster_devices_and_goes_on_from_where_it_was(
    pretend_gpus, plant
):
    pretend_gpus(2)
    plant(3, 2, 1)
    agents = [small_agent(), small_agent(devices="cpu")]
    for agent in agents:
        agent.fit(60, **SYNC)
    assert [chosen(agent, LONG) for agent in agents] == [[1, 2], [0]]
    moved, stayed = (run_of(agent).learner for agent in agents)
    sample = stayed.made_up_sample(5)
    np.testing.assert_allclose(*(run_block(x, sample).weights for x in (moved, stayed)), atol=1e-5)


@pytest.mark.parametrize("place", ["cpu", [0]])
def test_timing_a_learner_changes_nothing(place, pretend_gpus):
    pretend_gpus(1)
    agents = [small_agent(devices=place, target_update_interval=7) for _ in range(2)]
    for agent in agents:
        agent.fit(40, **SYNC)
        assert agent is agents[0] or 0 < learner_of(agent).measure(0.02) < 1
        agent.fit(40, **SYNC)
    assert (weights_of(agents[0]) == weights_of(agents[1])).all()


def test_the_plan_for_actors_rests_on_the_measured_update(plant, monkeypatch, capsys):
    def make_plan(options, measured):
        costs.append(measured.learner_seconds_per_step)
        return usual(options, measured)

    costs, usual = [], autotuner.make_plan
    monkeypatch.setattr(autotuner, "make_plan", make_plan)
    monkeypatch.setattr(choice, "_SECONDS_TO_REPAY_TIMING", 0)
    plant(0.25)
    small_agent(devices="cpu").fit(200, actors=0, **QUIET)
    assert costs[0] == 0.25 * 0.5


@pytest.mark.parametrize("given", ["auto", "all"])
def test_a_gpu_that_cannot_run_the_update_leaves_it_to_the_cpu(
    given, pretend_gpus, monkeypatch, capsys
):
    def fail(self):
        raise tf.errors.UnknownError(None, None, "JIT compilation failed.")

    pretend_gpus(1)
    monkeypatch.setattr(TensorFlowLearner, "_try_update", fail)
    monkeypatch.setattr(UpdateSize, "seconds_on_gpus", lambda *_: 1e-9)
    assert small_agent(devices=given).fit(40, **SYNC | {"verbose": 2}).updates == 10
    shown = capsys.readouterr().out
    assert "learner: native on the CPU" in shown and "(JIT compilation failed.)" in shown


def test_a_full_gpu_is_an_error_only_if_it_was_named(pretend_gpus, plant, monkeypatch):
    def fail(self):
        raise tf.errors.ResourceExhaustedError(None, None, "Out of memory")

    pretend_gpus(1)
    plant(1, 1e-3)
    monkeypatch.setattr(TensorFlowLearner, "_try_update", fail)
    assert chosen(agent := small_agent(), LONG) == [0]
    assert not run_of(agent).choice._timings.read()
    with pytest.raises(tf.errors.ResourceExhaustedError):
        learner_of(small_agent(devices=[0]))


def test_nccl_is_tried_on_whole_gpus_and_dropped_if_it_does_not_sum(pretend_gpus, monkeypatch):
    names = pretend_gpus(2)
    assert not devices._are_whole_gpus(["GPU:0", "GPU:1"])  # They are logical.
    monkeypatch.setattr(devices, "_are_whole_gpus", lambda names: True)
    monkeypatch.setattr(devices, "_strategies", {})
    assert "NCCL" not in devices.describe_devices(devices.mirrored(names))  # A CPU has no kernel.

    nccl = importlib.import_module("tensorflow.python.ops.nccl_ops")
    for all_sum, is_kept in [(lambda parts: [sum(parts)] * 2, True), (list, False)]:
        monkeypatch.setattr(nccl, "all_sum", all_sum)
        monkeypatch.setattr(devices, "_strategies", {})
        assert ("NCCL" in devices.describe_devices(devices.mirrored(names))) == is_kept


def test_each_gradient_step_is_one_nccl_all_reduce(pretend_gpus, plant):
    strategy = tf.distribute.MirroredStrategy(pretend_gpus(4), tf.distribute.NcclAllReduce())
    text = graph_text(learner_of(krp.SAC(toy_envs.Aim, strategy=strategy, hidden=[8])))
    assert text.count('op: "NcclAllReduce"') == 2 * 4


@pytest.mark.parametrize(
    ("model_on", "place"), [("CPU:2", "cpu"), ("CPU:0", [1]), ("CPU:3", "all")]
)
def test_a_drop_ins_model_may_be_on_another_device(model_on, place, pretend_gpus):
    def trained(model_on, place):
        keras.utils.set_random_seed(0)
        agent = keon.DQNAgent(2, 2, variant="dqn_batch", devices=place)
        with tf.device(model_on):
            agent.model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
            agent.model.compile(keras.optimizers.SGD(0.1), "mse")
        agent.memorize(np.ones((1, 2)), 1, 5.0, np.zeros((1, 2)), True)
        for _ in range(20):
            agent.replay(1 if place != "all" else 2)
        assert agent.act(np.ones((1, 2))) in (0, 1)
        return float(agent.model(np.ones((1, 2)))[0, 1]), where(agent._drop_in_models.run.learner)

    pretend_gpus(2)
    value, places = trained(model_on, place)
    assert value == pytest.approx(5, abs=0.01)
    assert places == {"cpu": [0], "[1]": [2], "all": [1, 2]}[str(place)]


def test_keras_predict_works_on_a_model_that_is_not_on_the_first_gpu(monkeypatch):
    """With a GPU, Keras compiles it for the default device, which here is CPU:0."""
    monkeypatch.setattr(devices, "gpu_names", lambda: ("/device:CPU:0", "/device:CPU:1"))
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda self: True)
    drop_in = keon.DQNAgent(2, 2, variant="ddqn", devices=[1])
    for model in (small_agent(devices=[1]).model, drop_in.model, drop_in.target_model):
        assert model.weights[0].value.device.endswith("CPU:1")
        assert model.predict(np.ones((1, 2)), verbose=0).shape == (1, 2)
    assert small_agent().model.jit_compile and keon.DQNAgent(2, 2).model.jit_compile


def test_a_run_that_stays_on_the_cpu_makes_no_strategy_for_the_gpus(pretend_gpus, monkeypatch):
    pretend_gpus(4)
    monkeypatch.setattr(devices, "_strategies", {})
    assert chosen(small_agent(), 1000) == [0] and not devices._strategies


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_model_acts_and_exports_while_keras_believes_in_a_gpu(kind, monkeypatch):
    def model():
        return keras.Sequential([getattr(keras.layers, kind)(4), keras.layers.Dense(2)])

    observations = np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)
    expected = krp.D3QN(spaces_of((3, 2)), model=model, seed=0).model(observations)
    rnn = sys.modules["keras.src.backend.tensorflow.rnn"]  # A function may hide it in its package.
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    agent = krp.D3QN(spaces_of((3, 2)), model=model, seed=0, batch_size=4)
    own = tf.function(agent.model).get_concrete_function(observations)
    assert "CudnnRNN" in str(own.graph.as_graph_def())  # The user's own calls are left alone.

    live = run_of(agent).models.live
    for program in (live.program, graph_program(live.network, agent.model.weights)):
        np.testing.assert_allclose(program.bind(live.weights())(observations), expected, atol=1e-5)
    np.testing.assert_allclose(agent.q_values(observations), expected, atol=1e-5)
    agent.export("exported")
    np.testing.assert_allclose(
        tf.saved_model.load("exported").serve(observations), expected, atol=1e-5
    )
    assert learner_of(agent).execution.uses_xla
