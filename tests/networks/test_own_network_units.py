"""A user's own networks learn raw units, and go on taking them."""

import functools
import pickle

import keras
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import QUIET, SYNC, learner_of, replicas, small_agent, spaces_of
from keras import layers
from toy_envs import SLOPE_STATES as STATES

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.compat.keon import DQNAgent
from keras_rl_parallel.networks.freshness import trained_layers
from keras_rl_parallel.networks.validation import bind
from keras_rl_parallel.networks.weights import read_weights
from keras_rl_parallel.replay.scaling import Units

SCALE, SHIFT = np.array([1e-4, 1e4, 50]), np.array([0.02, -3e6, 7])

RAW = STATES * SCALE + SHIFT

ODD = functools.partial(toy_envs.Slope, SCALE, SHIFT, 1e4)

ANSWERS = [0] * 5 + [1] * 5


def dense(*last, **options):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input((3,)), layers.Dense(32, "relu"), layers.Dense(*last, **options)]
    )


def critic(activation=None):
    state, action = keras.Input((3,)), keras.Input((1,))
    joined = layers.Concatenate()([layers.Dense(32, "relu")(state), action])
    return keras.Model(
        [state, action], layers.Dense(1, activation)(layers.Dense(32, "relu")(joined))
    )


@pytest.mark.parametrize(
    "copy", [lambda model: model, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_fresh_q_network_learns_raw_units_and_still_takes_them(copy):
    model = copy(dense(2))
    agent = small_agent(ODD, model=model, gamma=0.0)
    agent.fit(1500, **SYNC)
    assert agent.model is model and np.argmax(model(RAW), axis=1).tolist() == ANSWERS
    np.testing.assert_allclose(np.max(model(RAW[[0, -1]]), axis=1), 1e4, rtol=0.15)
    assert agent.evaluate(5, actors=0, seed=0, verbose=0).mean > 9e4


@pytest.mark.parametrize(
    "first",
    [
        layers.BatchNormalization,
        lambda: layers.BatchNormalization(center=False, scale=False),
        lambda: layers.Dropout(0.1),
    ],
)
def test_batch_normalization_or_dropout_may_come_first(first):
    model = keras.Sequential([keras.Input((3,)), first(), dense(2)])
    small_agent(ODD, model=model, gamma=0.5, batch_size=64).fit(1500, **SYNC)
    assert np.argmax(model(RAW[[0, 2, -3, -1]]), axis=1).tolist() == [0, 0, 1, 1]
    assert 1e4 < np.max(model(RAW)) < 3e4


def test_the_twin_of_a_trained_critic_gives_about_its_values():
    # No terms cancel, so a change of a hundredth in each is at most that in their sum.
    (given := critic()).set_weights([abs(weights) + 0.01 for weights in given.get_weights()])
    learner = learner_of(krp.TD3(toy_envs.Slope(is_continuous=True), critic=given))
    first, twin = (
        q(np.float32(STATES), np.float32(STATES[:, :1])) for q in learner.update.trained[1:]
    )
    assert 0 < np.abs(first - twin).max() < 0.05 * np.abs(first).max()


@pytest.mark.parametrize(("algorithm", "has_critic"), [(krp.TD3, True), (krp.SAC, False)])
def test_a_fresh_actor_and_critic_learn_raw_units_and_still_take_them(algorithm, has_critic):
    actor, given = dense(1, "tanh"), critic() if has_critic else None
    env, settings = functools.partial(ODD, is_continuous=True), {"hidden": (32, 32), "gamma": 0.0}
    agent = algorithm(env, actor=actor, critic=given, seed=0, learning_rate=5e-3, **settings)
    agent.fit(1200, **SYNC)
    np.testing.assert_allclose(actor(RAW), STATES[:, :1], atol=0.2)
    np.testing.assert_allclose(agent.q_values(RAW, STATES[:, :1]), 1e4, rtol=0.2)
    if given:
        np.testing.assert_allclose(given([RAW, STATES[:, :1]]), 1e4, rtol=0.2)


def test_a_trained_network_starts_exactly_as_it_was_and_is_not_wrecked_by_training():
    model = dense(2)
    small_agent(ODD, model=model, gamma=0.0).fit(1500, **SYNC)
    before = model(RAW).numpy()
    agent = small_agent(ODD, model=model, gamma=0.0, learning_rate=1e-4, warmup_steps=50)
    agent.fit(50, **SYNC)
    np.testing.assert_array_equal(agent.q_values(RAW), before)
    assert agent.fit(40, **SYNC).updates == 20
    assert 0 < np.abs(model(RAW) - before).max() < 1e3


def test_own_networks_resume_exactly_and_agree_over_replicas():
    def run(count):
        agent = small_agent(
            ODD, model=dense(2), strategy=replicas(count), optimizer="sgd", prioritized=False
        )
        agent.fit(120, **SYNC | {"run_dir": f"run{count}"})
        return agent

    one, two = run(1), run(2)
    np.testing.assert_allclose(two.q_values(RAW), one.q_values(RAW), atol=50)
    loaded = krp.load("run1", ODD, strategy=replicas(1))
    np.testing.assert_equal(run_of(loaded).learner.get_state(), run_of(one).learner.get_state())
    for number, agent in enumerate((one, loaded)):
        run_of(agent).buffer.storage._heads.clear()
        agent.fit(60, **SYNC | {"run_dir": None if number else "other"})
    np.testing.assert_array_equal(loaded.q_values(RAW), one.q_values(RAW))


class Streams(keras.Model):
    def __init__(self):
        super().__init__()
        self.value, self.advantage = layers.Dense(1), layers.Dense(2)
        self.left, self.right = layers.Dense(5, "relu"), layers.Dense(5, "relu")

    def call(self, x):
        x = keras.ops.reshape(x, (-1, 12))
        value, advantage = self.value(self.left(x)), self.advantage(self.right(x / 255))
        return value + advantage - keras.ops.max(advantage, axis=1, keepdims=True)


def stack(*parts):
    return lambda: keras.Sequential([keras.Input((4, 3)), *(part() for part in parts)])


def part(kind, *arguments, **options):
    return functools.partial(kind, *arguments, **options)


OUT = part(layers.Dense, 2)

ARCHITECTURES = {
    "linear": stack(layers.Flatten, OUT),
    "no biases": stack(layers.Flatten, *[part(layers.Dense, 2, use_bias=False)] * 2),
    "convolution": stack(part(layers.Conv1D, 4, 2), layers.Flatten, OUT),
    "padded": stack(part(layers.Conv1D, 4, 3, padding="same"), layers.Flatten, OUT),
    "gru": stack(part(layers.GRU, 4), OUT),
    "lstm": stack(lambda: layers.Bidirectional(layers.LSTM(4)), OUT),
    "scaled": stack(part(layers.Rescaling, 0.1, 2), layers.Flatten, OUT, part(layers.Rescaling, 9)),
    "batch norm": stack(layers.BatchNormalization, layers.Flatten, OUT),
    "plain batch norm": stack(
        part(layers.BatchNormalization, center=False, scale=False), layers.Flatten, OUT
    ),
    "dueling": Streams,
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_change_of_units_keeps_what_a_trained_network_computes(name):
    rng, model = np.random.default_rng(0), ARCHITECTURES[name]()
    agent = small_agent(toy_envs.Sampled(spaces.Box(-1, 1, (4, 3))), model=model)
    model.set_weights(
        [rng.normal(0, 0.5, w.shape) + 3 * ("variance" in w.name) for w in model.weights]
    )
    learner = run_of(agent).prepare_learner()
    network, x = learner.update.trained[0], np.float32(rng.normal(size=(7, 4, 3)))
    assert len(network.bound.first_layers) == 1 + (name in ("lstm", "dueling"))
    weights, is_centred = (
        read_weights(model.weights),
        np.concatenate(run_of(agent).models.units.first_layers.is_centred),
    )
    assert is_centred.all() == (name not in ("no biases", "padded"))
    for _ in range(2):
        inputs = rng.uniform(0.5, 3, (2, len(is_centred))) * [is_centred, is_centred | True]
        shift = 0 if name == "no biases" else rng.normal(0, 5)
        learner._move_to(units := Units(shift, rng.uniform(2, 9), True, inputs))
        with learner.keras_variables():
            np.testing.assert_allclose(units.values(network(x).numpy()), model(x), atol=1e-3)
            assert not np.allclose(read_weights(network.variables), weights, atol=0.1)
        np.testing.assert_allclose(learner.weights()[: network.size], weights, atol=1e-4)


def test_indices_that_a_network_looks_up_are_left_alone(capsys):
    env = toy_envs.Match()
    env.observation_space = spaces.Box(0, 9, (1,), np.int64)
    env.observe = lambda: np.array([7 * toy_envs.Match.observe(env).argmax()])
    model = keras.Sequential([keras.Input((1,)), layers.Embedding(10, 2), layers.Flatten()])
    agent = small_agent(env, model=model, gamma=0.0, learning_rate=0.05, epsilon_end=0.5)
    agent.fit(800, **SYNC | {"verbose": 2})
    np.testing.assert_allclose(model(np.array([[0], [7]])), np.eye(2), atol=0.1)
    assert "learns on raw observations" in capsys.readouterr().out


def test_a_network_with_no_linear_last_layer_trains_unscaled_and_says_so(capsys):
    model = dense(2)
    model.add(layers.Lambda(lambda x: 50 * keras.ops.tanh(x / 50) + 1))
    agent = small_agent(toy_envs.Slope, model=model, gamma=0.0, epsilon_end=1.0)
    agent.fit(1000, **SYNC | {"verbose": 2})
    np.testing.assert_allclose(agent.q_values(STATES[[0, -1]]), np.eye(2), atol=0.2)
    assert "rewards are not rescaled" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize("activation", ["softmax", "sigmoid", "tanh"])
def test_a_bounded_q_network_is_refused_with_the_fix(activation):
    message = r"softmax, sigmoid or tanh\. End it with a linear layer"
    with pytest.raises(ValueError, match=f"the model .*{message}"):
        krp.D3QN(toy_envs.Slope, model=dense(2, activation))
    with pytest.raises(ValueError, match=f"the critic .*{message}"):
        krp.SAC(toy_envs.Slope(is_continuous=True), critic=critic(activation))


@pytest.mark.parametrize("activation", ["relu", "softplus"])
def test_a_q_network_of_one_sign_is_refused_unless_rewards_are_scaled_by_hand(activation):
    with pytest.raises(ValueError, match=r"never negative.*linear layer.*`reward_scale`"):
        krp.D3QN(toy_envs.Slope, model=dense(2, activation)).fit(100, **QUIET)
    assert (
        small_agent(toy_envs.Slope, model=dense(2, activation), reward_scale=1)
        .fit(30, **SYNC)
        .updates
    )


def test_a_drop_in_class_keeps_its_own_arithmetic():
    class Softmax(DQNAgent):
        def _build_model(self):
            model = keras.Sequential(
                [keras.Input((1,)), layers.Dense(2, "softmax", kernel_initializer="zeros")]
            )
            model.compile(keras.optimizers.SGD(1.0), "mse")
            return model

    agent = Softmax(1, 2)
    agent.memorize(np.array([[100.0]]), 0, 8.5, np.array([[100.0]]), True)
    agent.replay(1)
    # The error of 8, times the softmax's slope of a quarter, times the raw state.
    np.testing.assert_allclose(agent.model.get_weights()[0], [[200, -200]], rtol=1e-5)


@pytest.mark.parametrize("units", [2, 16])
def test_freshness_of_built_copied_and_set_layers(units):
    keras.utils.set_random_seed(0)
    model, other = (keras.Sequential([keras.Input((4,)), layers.Dense(units)]) for _ in range(2))
    bound, (kernel, bias) = bind(model, spaces_of((4,)).observation), other.get_weights()
    assert not trained_layers(bound)
    # A few weights that only look drawn may be a controller's gains.
    assert bool(trained_layers(bound, [kernel, bias])) == (units == 2)
    for weights in ([kernel, bias + 1e-6], [10 * kernel, bias], [np.sign(kernel) * 0.4, bias]):
        assert trained_layers(bound, weights) == {model.layers[0]}
