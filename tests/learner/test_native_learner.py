"""The native learner, held to TensorFlow's on whole updates."""

import copy
import dataclasses
import re
import runpy

import keras
import llvmlite.binding
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from gymnasium import spaces
from helpers import ROOT, SYNC, learner_of, replicas, run_block, small_agent, weights_of
from keras import layers, optimizers

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.algorithms.base import ALGORITHMS
from keras_rl_parallel.learner import gradient_step
from keras_rl_parallel.learner.native_learner import NativeLearner
from keras_rl_parallel.learner.tensorflow_learner import TensorFlowLearner

pytestmark = pytest.mark.skipif(
    bool(tf.config.list_physical_devices("GPU")), reason="With a GPU, TensorFlow is the default."
)
UPDATES = 6
BOX = spaces.Box(-1, 1, (7,))


def noisy(observations=BOX, actions=None):
    def make():
        env = toy_envs.Sampled(copy.deepcopy(observations))
        env.observation_space.seed(0)
        env.action_space = actions or env.action_space
        return env

    return make


CONTINUOUS = noisy(actions=spaces.Box(-2, 2, (3,)))
PIXELS = noisy(spaces.Box(0, 255, (9, 11, 3), np.uint8))


def assert_same_after_a_block(make_agent, env, **settings):
    """Both learners start from one state, and get the same batches of a real replay."""
    settings = {"hidden": (37, 21), "batch_size": 34, "warmup_steps": 1000, "seed": 0} | settings
    agents = [
        make_agent(env, learner=kind, **{k: v() if callable(v) else v for k, v in settings.items()})
        for kind in ("native", "tensorflow")
    ]
    agents[0].fit(120, **SYNC)
    native, peer = map(learner_of, agents)
    assert (type(native), type(peer)) == (NativeLearner, TensorFlowLearner)
    peer.set_state(native.get_state(), 0)
    sample = run_of(agents[0]).buffer.sample(UPDATES, native.batch_size, native.noise_size)
    rewards = np.random.default_rng(0).normal(size=sample.rows.shape).astype(np.float32)
    sample = dataclasses.replace(sample, transitions=sample.transitions._replace(reward=rewards))
    before = native.weights()
    ours, theirs = run_block(native, sample), run_block(peer, sample)

    assert (change := np.abs(theirs.weights - before)[native.statistics_size :].max()) > 1e-5
    # Adam turns the rounding of a gradient near 0 into a whole step, for the odd weight.
    assert np.mean(np.abs(ours.weights - theirs.weights) > 0.002 * change + 1e-6) < 0.002
    assert ours.metric_sums == pytest.approx(theirs.metric_sums, rel=1e-3, abs=1e-4)
    assert ours.outputs.keys() == theirs.outputs.keys()
    for name, values in theirs.outputs.items():
        np.testing.assert_allclose(ours.outputs[name], values, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"double": False, "dueling": False, "loss": "huber", "target_update_interval": 4},
        {"preset": "sample_efficient"},
        {"hidden": (200, 170)},
    ],
    ids=str,
)
def test_d3qn(settings):
    assert_same_after_a_block(krp.D3QN, noisy(), **settings)


@pytest.mark.parametrize("algorithm", ["DDPG", "TD3", "SAC"])
def test_actor_critics(algorithm):
    assert_same_after_a_block(getattr(krp, algorithm), CONTINUOUS)


def test_sac_with_the_preset():
    assert_same_after_a_block(krp.SAC, CONTINUOUS, preset="sample_efficient")


def test_an_added_algorithm():
    known = dict(ALGORITHMS)
    try:
        assert_same_after_a_block(runpy.run_path(str(ROOT / "examples/qrdqn.py"))["QRDQN"], noisy())
    finally:
        ALGORITHMS.clear()
        ALGORITHMS.update(known)


@pytest.mark.parametrize(
    "env",
    [
        toy_envs.Masked,
        noisy(spaces.Box(0, 1, (10, 10, 4), bool)),
        noisy(spaces.Dict(a=spaces.Discrete(5), b=BOX, c=spaces.MultiDiscrete([2, 3]))),
    ],
    ids=["masks", "grid", "dict"],
)
def test_default_networks_for_other_spaces(env):
    assert_same_after_a_block(krp.D3QN, env)


def stack(shape, *parts):
    def build():
        keras.utils.set_random_seed(0)
        copies = [type(part).from_config(part.get_config() | {"name": None}) for part in parts]
        return keras.Sequential([keras.Input(shape), *copies, layers.Dense(2)])

    return build


def test_own_dense_networks_with_the_usual_activations():
    names = ["relu", "tanh", "sigmoid", "elu", "selu", "gelu", "silu", "mish", "leaky_relu"]
    parts = [layers.Dense(19, name, kernel_regularizer="l2") for name in names]
    assert_same_after_a_block(krp.D3QN, noisy(), model=stack((7,), *parts, layers.PReLU()))


def test_own_networks_with_normalizations():
    normalizations = [layers.BatchNormalization(), layers.LayerNormalization()]
    normalizations += [layers.UnitNormalization(), layers.GroupNormalization(4)]
    dense = layers.Dense(20, "tanh", kernel_constraint=keras.constraints.MaxNorm(1.0))
    model = stack((7,), *(part for each in normalizations for part in (dense, each)))
    assert_same_after_a_block(krp.D3QN, noisy(), model=model, optimizer="sgd")


def test_own_convolutional_networks():
    model = stack(
        (9, 11, 3),
        layers.Rescaling(1 / 255),
        layers.Conv2D(6, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(18, 2, strides=(1, 2), activation="relu"),
        layers.AveragePooling2D(2, padding="same"),
        layers.Reshape((2, 18)),
        layers.Conv1D(5, 1),
        layers.Dense(9),
        layers.GlobalAveragePooling1D(),
    )
    assert_same_after_a_block(krp.D3QN, PIXELS, model=model)


def test_a_network_with_channels_first_trains_natively():
    first = {"data_format": "channels_first"}
    convolution = layers.Conv2D(6, 2, activation="relu", **first)
    model = stack((9, 11, 3), convolution, layers.MaxPooling2D(**first), layers.Flatten())()
    before = model.get_weights()[0]
    assert small_agent(PIXELS, model=model, learner="native").fit(60, **SYNC).updates
    assert (model.get_weights()[0] != before).any()


def test_dropout_draws_anew_for_each_update():
    model = stack((2,), layers.Dense(32), layers.Dropout(0.5), layers.GaussianNoise(0.1))
    agent = small_agent(model=model, learner="native", learning_rate=1e-12, warmup_steps=99)
    agent.fit(50, **SYNC)
    sample = run_of(agent).buffer.sample(1, 16)
    first, second = (run_block(learner_of(agent), sample).outputs for _ in range(2))
    assert np.abs(first["q"] - second["q"]).min() > 0


SCHEDULES = optimizers.schedules
OPTIMIZERS = {
    **{name: name for name in ["adamw", "adamax", "nadam", "adagrad", "lion", "lamb"]},
    "adadelta": lambda: optimizers.Adadelta(1.0),
    "rmsprop": lambda: optimizers.RMSprop(momentum=0.9, centered=True),
    "nesterov": lambda: optimizers.SGD(0.01, momentum=0.9, nesterov=True, clipvalue=0.1),
    "amsgrad": lambda: optimizers.Adam(
        amsgrad=True, clipnorm=0.1, use_ema=True, ema_overwrite_frequency=2
    ),
    "accumulating": lambda: optimizers.Adam(gradient_accumulation_steps=2, global_clipnorm=0.1),
    "exponential": lambda: optimizers.SGD(SCHEDULES.ExponentialDecay(0.1, 2, 0.5, staircase=True)),
    "cosine": lambda: optimizers.SGD(SCHEDULES.CosineDecay(0.0, 4, 0.1, "", 0.1, 2)),
    "restarts": lambda: optimizers.SGD(SCHEDULES.CosineDecayRestarts(0.1, 2)),
    "piecewise": lambda: optimizers.SGD(
        SCHEDULES.PiecewiseConstantDecay([1, 3], [0.1, 0.02, 0.05])
    ),
    "polynomial": lambda: optimizers.SGD(SCHEDULES.PolynomialDecay(0.1, 4, cycle=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_schedules(name, monkeypatch):
    monkeypatch.setattr(gradient_step, "_MOST_WEIGHTS_TO_JOIN", 0)
    assert_same_after_a_block(krp.D3QN, noisy(), optimizer=OPTIMIZERS[name], hidden=(19,))


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (krp.D3QN, noisy(), {}),
        (krp.SAC, CONTINUOUS, {"hidden": (200, 170), "batch_size": 70}),
        (krp.D3QN, noisy(spaces.Box(0, 1, (10, 10, 4), bool)), {"batch_size": 36}),
    ],
    ids=["d3qn", "sac", "convolution"],
)
def test_a_sync_run_gives_the_same_bits_with_any_threads(algorithm, env, settings, monkeypatch):
    def state_with(threads):
        monkeypatch.setenv("KRP_LEARNER_THREADS", str(threads))
        agent = algorithm(env, seed=1, warmup_steps=40, **settings)
        assert agent.fit(120, **SYNC).updates >= 20
        assert run_of(agent).learner.threads.current == threads
        return run_of(agent).learner.get_state()

    one, *others = map(state_with, (1, 2, 4))
    for other in others:
        np.testing.assert_equal(other, one)


@pytest.mark.parametrize(("first", "second"), [("native", "tensorflow"), ("tensorflow", "native")])
def test_a_checkpoint_of_either_learner_resumes_in_the_other(first, second):
    options = SYNC | {"run_dir": "run"}
    small_agent(learner=first).fit(100, **options)
    stayed = krp.load("run", toy_envs.Match)
    stayed.fit(40, **SYNC)
    moved = small_agent(learner=second)
    history = moved.fit(140, resume=True, **options)
    assert (history.steps, history.updates) == (140, stayed.history.updates)
    assert isinstance(run_of(moved).learner, NativeLearner) == (second == "native")
    ours, theirs = (run_of(agent).learner.get_state() for agent in (moved, stayed))
    assert ours["optimizer_0"] == history.updates
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, rtol=1e-2, atol=1e-4)


def test_a_variable_of_the_users_is_read_anew_while_the_run_goes_on():
    rate = tf.Variable(1e-2)

    class Given(SCHEDULES.LearningRateSchedule):
        def __call__(self, step):
            return rate * 1

    agent = small_agent(learning_rate=Given(), learner="native", average_weights=False)
    agent.fit(60, **SYNC)
    learner, sample = run_of(agent).learner, run_of(agent).buffer.sample(2, 16)
    moving = [run_block(learner, sample).weights[: learner.trained_size] for _ in range(2)]
    rate.assign(0.0)
    still = run_block(learner, sample).weights[: learner.trained_size]
    assert (moving[0] != moving[1]).any() and (moving[1] == still).all()


def test_a_nan_is_a_divergence_and_the_weights_stay_finite():
    agent = small_agent(learner="native", optimizer="sgd", learning_rate=1e30, max_grad_norm=None)
    with pytest.raises(krp.DivergenceError):
        agent.fit(200, **SYNC)
    assert np.isfinite(weights_of(agent)).all()


RECURRENT = stack((2,), layers.Reshape((2, 1)), layers.LSTM(3))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, r"native on the CPU \((AVX|SSE|NEON)"),
        ({"learner": "tensorflow"}, 'TensorFlow on CPU:0 .*, as learner="tensorflow" is set'),
        ({"strategy": 1}, "TensorFlow on .*, as a `strategy` is given"),
        ({"strategy": 1, "learner": "native"}, "native on the CPU"),
        ({"mixed_precision": "bfloat16"}, "TensorFlow on .*, as `mixed_precision` is set"),
        (
            {"model": RECURRENT},
            r"TensorFlow on .*, as the update has the op \w+, in its LSTM layer",
        ),
    ],
    ids=["default", "asked", "strategy", "both", "precision", "op"],
)
def test_the_run_says_which_learner_it_uses_and_why(settings, said, capsys):
    settings |= {"strategy": replicas(1)} if "strategy" in settings else {}
    assert small_agent(**settings).fit(30, **SYNC | {"verbose": 2}).updates
    assert re.search(f"learner: {said}", " ".join(capsys.readouterr().out.split()))


def test_a_system_that_forbids_new_code_trains_in_tensorflow(monkeypatch):
    def forbid():
        raise PermissionError("cannot allocate executable memory")

    monkeypatch.setattr(llvmlite.binding, "check_jit_execution", forbid)
    assert "does not run llvmlite (cannot allocate" in learner_of(small_agent()).summary


def test_asking_for_the_native_learner_where_it_cannot_run_names_the_cause():
    with pytest.raises(ValueError, match=r"in its LSTM layer\. Leave out `learner="):
        small_agent(model=RECURRENT, learner="native").fit(30, **SYNC)
    with pytest.raises(ValueError, match="as a `strategy` is given"):
        small_agent(strategy=replicas(2), learner="native").fit(30, **SYNC)
