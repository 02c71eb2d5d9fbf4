"""The updates of DDPG, TD3 and SAC, on networks small enough to work by hand."""

import contextlib
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from gymnasium import spaces
from helpers import QUIET, replicas
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.algorithms.sac import draw_action
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.storage import Transitions

ALGORITHMS = [krp.DDPG, krp.TD3, krp.SAC]

HALF = math.atanh(0.5)


def tiny(algorithm, weights, **settings):
    """The actor is tanh(w * s), or (w0 * s, w1 * s) for SAC, and a critic is u * s + v * a."""
    head = (2, None) if algorithm is krp.SAC else (1, "tanh")
    actor = keras.Sequential([layers.Dense(*head, use_bias=False)])
    inputs = [keras.Input((1,)), keras.Input((1,))]
    critic = keras.Model(inputs, layers.Dense(1, use_bias=False)(layers.Concatenate()(inputs)))
    env = toy_envs.Sampled(spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,)))
    plain = {"optimizer": "sgd", "learning_rate": 1.0, "critic_learning_rate": 0.1, "tau": 0.5}
    agent = algorithm(env, actor=actor, critic=critic, batch_size=2, **plain | settings)
    learner = run_of(agent).prepare_learner()
    learner.load_weights(np.hstack(weights, dtype=np.float32))
    return learner


def run(learner, *, reward, discount, noise=((), ()), weights=(1, 1)):
    """Two steps from s = 1 by a = 0.5 to s = 1."""
    ones = np.ones((1, 2, 1), np.float32)
    steps = Transitions(ones, 0.5 * ones, np.float32([reward]), np.float32([discount]), ones)
    with contextlib.closing(learner.new_feed()) as feed:
        sample = Sample(steps, np.float32([weights]), np.zeros((1, 2)), 0, np.float32([noise]))
        feed.put(sample)
        result = learner.run_block(feed, sample)()
    return result.outputs["td_error"][0], result.metric_sums, result.weights


def test_ddpg_update_worked_by_hand():
    # Actor, critic, and their targets.
    learner = tiny(krp.DDPG, [0, [1, 2], HALF, [3, 4]], reward_scale=2.0)
    errors, metrics, weights = run(learner, reward=[1, 0.5], discount=[0.5, 0], weights=[1, 0.5])
    # Q is 2. The target actor picks 0.5, worth 5, so the targets are 2 + 2.5 and 1.
    np.testing.assert_allclose(errors, [2.5, 1], rtol=1e-5)
    assert metrics["loss"] == pytest.approx((6.25 + 0.5 * 1) / 2)
    # The critic moves by 0.1 * (2.5 - 0.5 * 1) * (s, a). The actor climbs the new v, 2.1.
    actor = 2.1 * (1 + 0.5) / 2
    expected = [actor, 1.2, 2.1, (HALF + actor) / 2, (3 + 1.2) / 2, (4 + 2.1) / 2]
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


def test_td3_update_worked_by_hand():
    start = [0, [1, 2], [4, 0], math.atanh(0.75), [0, 4], [3, 0]]
    learner = tiny(krp.TD3, start)
    errors, _, weights = run(learner, reward=[1, 1], discount=[0.5, 0.5], noise=[[-9], [2]])
    # Next actions: 0.75 - 0.5 as the noise is clipped, and 1 as 0.75 + 0.4 is.
    # The lower target critic says min(1, 3) and min(4, 3), so the targets are 1.5 and 2.5.
    np.testing.assert_allclose(errors, [(0.5 + 2.5) / 2, (0.5 + 1.5) / 2], rtol=1e-5)
    # Only the critics move, by 0.1 * (the sum of their errors) * (s, a).
    np.testing.assert_allclose(weights, np.hstack([0, [1, 2], [3.6, -0.2], *start[3:]]), atol=1e-5)

    _, _, weights = run(learner, reward=[2, 2], discount=[0, 0], noise=[[0], [0]])
    # Now the actor climbs the first critic alone, and all targets move halfway.
    trained = np.array([2, 1, 2, 3.3, -0.35])
    np.testing.assert_allclose(
        weights, [*trained, *(trained + np.hstack(start[3:])) / 2], atol=1e-5
    )


def test_sac_update_worked_by_hand():
    # Actor (mean 0, deviation 1), critics, log temperature, and target critics.
    learner = tiny(krp.SAC, [[0, 0], [1, 2], [4, -4], math.log(0.5), [5, 9], [3, 9]])
    log_density = -0.5 * math.log(2 * math.pi)  # Of the action 0, which no noise gives.
    soft_value = 3 - 0.5 * log_density
    reward = [2 - 0.5 * soft_value, 2]  # So that both targets are 2, as both critics say.
    errors, metrics, weights = run(learner, reward=reward, discount=[0.5, 0], noise=[[0, 0]] * 2)
    np.testing.assert_allclose(errors, [0, 0], atol=1e-6)
    assert metrics["actor_loss"] == pytest.approx(0.5 * log_density - 1)
    # The mean climbs the lower critic, and the deviation grows by the temperature. The entropy is
    # above its target of -1, so the temperature falls.
    log_temperature = math.log(0.5) - (-log_density + 1)
    expected = [2, 0.5, 1, 2, 4, -4, log_temperature, 3, 5.5, 3.5, 2.5]
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_fixed_temperature_is_used_and_not_learned():
    learner = tiny(krp.SAC, [[0, 0], [1, 2], [1, 2], 0, [0, 0], [0, 0]], temperature=0.25)
    _, metrics, weights = run(learner, reward=[2, 2], discount=[0, 0], noise=[[0, 0]] * 2)
    assert (metrics["temperature"], weights[1], weights[6]) == pytest.approx(
        (0.25, 0.25, math.log(0.25))
    )


@pytest.mark.parametrize("is_squashed", [False, True])
def test_density_of_squashed_actions_is_the_slope_of_their_distribution(is_squashed):
    noise = np.linspace(-3, 3, 601, dtype=np.float32)[:, None]
    outputs = np.tile(np.float32([math.tanh(0.4) if is_squashed else 0.4, -0.7]), (601, 1))
    actions, log_density = draw_action(tf.constant(outputs), noise, is_squashed)
    below = [(1 + math.erf(x / math.sqrt(2))) / 2 for x in noise.ravel()]
    slope = np.gradient(below, np.ravel(actions))
    np.testing.assert_allclose(np.exp(log_density)[1:-1], slope[1:-1], rtol=2e-3)
    assert float(actions[300, 0]) == pytest.approx(math.tanh(0.4))


def normed(inputs, outputs, activation=None):
    x = layers.Concatenate()(inputs) if isinstance(inputs, list) else inputs
    x = layers.BatchNormalization(momentum=0.5)(layers.Dense(6, "tanh")(x))
    return keras.Model(inputs, layers.Dense(outputs, activation)(x))


def prebuilt_with_batch_norm(algorithm):
    keras.utils.set_random_seed(0)
    if algorithm is krp.D3QN:
        return {"model": normed(keras.Input((2,)), 2)}
    critic = normed([keras.Input((2,)), keras.Input((2,))], 1)
    return {"actor": normed(keras.Input((2,)), 2, "tanh"), "critic": critic}


def trained_on(count, algorithm, models):
    env = toy_envs.Match if algorithm is krp.D3QN else toy_envs.Aim
    settings = {"hidden": (8,), "batch_size": 16, "warmup_steps": 20, "max_grad_norm": 0.5}
    settings |= {"optimizer": "sgd", "learning_rate": 0.05, "prioritized": True, "tau": 0.1}
    agent = algorithm(env, strategy=replicas(count), seed=0, **models, **settings)
    start = run_of(agent).prepare_learner().weights()
    agent.fit(40, actors=0, mode="sync", **QUIET)
    assert np.abs(run_of(agent).learner.weights() - start).max() > 0.01
    return run_of(agent).learner.weights()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.slow
def test_one_two_and_four_replicas_give_the_same_weights(algorithm):
    one, two, four = (trained_on(count, algorithm, {}) for count in (1, 2, 4))
    np.testing.assert_allclose([two, four], [one, one], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_replicas_agree_with_the_preset():
    preset = {"preset": "sample_efficient"}
    np.testing.assert_allclose(
        trained_on(2, krp.SAC, preset), trained_on(1, krp.SAC, preset), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("algorithm", "count"), [(krp.D3QN, 4), (krp.DDPG, 2), (krp.TD3, 2), (krp.SAC, 2)]
)
@pytest.mark.slow
def test_replicas_agree_on_prebuilt_models_with_batch_norm(algorithm, count):
    one = trained_on(1, algorithm, prebuilt_with_batch_norm(algorithm))
    models = prebuilt_with_batch_norm(algorithm)
    np.testing.assert_allclose(trained_on(count, algorithm, models), one, atol=1e-4, rtol=0)
    for model in models.values():
        assert model.layers[-2].moving_mean.numpy().any() and not model.layers[-2].synchronized
