"""What `preset="sample_efficient"` brings: predicted dynamics, an averaged actor, cut returns."""

import contextlib
import math

import keras
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import SYNC, learner_of, run_block
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.algorithms.format_1 import format_1_defaults
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.storage import Transitions

PRESET = {"preset": "sample_efficient", "seed": 0}
SMALL = PRESET | {"hidden": (16, 16), "batch_size": 32}


class Drifting(toy_envs.Aim):
    """Its position moves by the action, in units far from 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action = np.zeros(2)
    position = np.zeros(2)

    def observe(self):
        super().observe()
        self.position = 0.9 * self.position + 1000 * self.action
        return np.float32(self.position)


def linear(**settings):
    """DDPG whose actor is tanh(w * s), and whose critic is u * s + v * a."""
    inputs = [keras.Input((1,)), keras.Input((1,))]
    critic = keras.Model(inputs, layers.Dense(1, use_bias=False)(layers.Concatenate()(inputs)))
    actor = keras.Sequential([layers.Dense(1, "tanh", use_bias=False)])
    env = toy_envs.Sampled(spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,)))
    plain = {"optimizer": "sgd", "learning_rate": 1.0, "critic_learning_rate": 0.1}
    kind = settings.pop("kind", krp.DDPG)
    agent = kind(env, actor=actor, critic=critic, batch_size=2, **plain | settings)
    return run_of(agent).prepare_learner()


def update(learner, count=1, **extras):
    """Two steps from s = 1 by a = 0.5, which pay 2 and end."""
    ones = np.ones((count, 2, 1), np.float32)
    extras = {name: np.float32([rows] * count) for name, rows in extras.items()}
    steps = Transitions(ones, 0.5 * ones, 2 * ones[..., 0], 0 * ones[..., 0], ones, extras=extras)
    noise = np.zeros((count, 2, learner.noise_size), np.float32)
    with contextlib.closing(learner.new_feed()) as feed:
        feed.put(sample := Sample(steps, ones[..., 0], np.zeros((count, 2)), 0, noise))
        return learner.run_block(feed, sample)()


def test_dynamics_loss_worked_by_hand():
    learner = linear(predict_dynamics=True)
    learner.load_weights(np.float32([0, 1, 2]))
    result = update(learner, outcome=[[1, -3], [9, 9]], has_outcome=[1, 0])
    # One step of two counts, with a weight of 10 on its mean squared error of 5.
    assert result.metric_sums["dynamics_loss"] == pytest.approx(25)
    assert result.metric_sums["loss"] == pytest.approx(0, abs=1e-5)
    # The head moves by 0.1 * 10 / 2 * outcome, times (s, a) for its kernel.
    np.testing.assert_allclose(result.weights[3:9], [0.5, -1.5, 0.25, -0.75, 0.5, -1.5], atol=1e-6)


def test_policy_is_the_running_mean_of_the_actor():
    learner = linear(average_weights=True)
    learner.load_weights(np.float32([0, 1, 2]))
    learner.start_at(39)
    policy, *_, actor = update(learner).weights
    assert (actor, policy) == pytest.approx((2, 2 / 4))  # Over a tenth of 40 updates.


def test_gap_is_how_much_better_the_actors_action_is_when_the_actor_is_updated():
    learner = linear(kind=krp.TD3, preset="sample_efficient", predict_dynamics=False)
    learner.load_weights(np.float32([math.atanh(0.75), 1, 2, 1, 2]))
    first, second = update(learner, count=2).outputs["gap"]
    assert np.isnan(first).all()
    np.testing.assert_allclose(second, [2 * (0.75 - 0.5)] * 2, rtol=1e-5)


@pytest.mark.parametrize("is_own", [False, True])
def test_critics_learn_to_predict_in_any_units(is_own):
    inputs = [keras.Input((2,)), keras.Input((2,))]
    features = layers.Dense(32, "tanh")(layers.Concatenate()(inputs))
    critic = keras.Model(inputs, layers.Dense(1)(features)) if is_own else None
    agent = krp.SAC(Drifting, critic=critic, warmup_steps=400, **SMALL)

    def loss_after(steps):
        agent.fit(steps, **SYNC)
        learner = learner_of(agent)
        sample = run_of(agent).buffer.sample(4, learner.batch_size, learner.noise_size)
        return run_block(learner, sample).metric_sums["dynamics_loss"]

    assert loss_after(400) / 2 > loss_after(600)


def test_critic_with_no_dense_layer_goes_without_the_prediction_unless_it_is_asked_for():
    def critic():
        inputs = [keras.Input((2,)), keras.Input((2,))]
        last = layers.EinsumDense("ab,bc->ac", 1, bias_axes="c")
        return keras.Model(inputs, last(layers.Concatenate()(inputs)))

    assert not krp.SAC(toy_envs.Aim, critic=critic(), **SMALL).config.predict_dynamics
    with pytest.raises(ValueError, match="`predict_dynamics` needs a critic that ends in"):
        krp.SAC(toy_envs.Aim, critic=critic(), predict_dynamics=True)


@pytest.mark.parametrize("algorithm", [krp.DDPG, krp.SAC])
def test_run_resumes_whole_and_its_model_trains_on(algorithm):
    def fit(folder, *budgets):
        for steps in budgets:
            agent = algorithm(toy_envs.Aim, **SMALL, **fixed)
            agent.fit(steps, **SYNC | {"run_dir": folder, "resume": True})
        return agent

    fixed = {"warmup_steps": 20, "gamma": 0.5, "epsilon_decay_steps": 10}
    agent, loaded = fit("run", 60, 100), krp.load("run", toy_envs.Aim)
    np.testing.assert_array_equal(learner_of(loaded).weights(), learner_of(agent).weights())
    agent.save("model.keras")
    loaded, size = krp.load("model.keras", toy_envs.Aim), learner_of(agent).trained_size
    np.testing.assert_allclose(
        learner_of(loaded).weights()[:size], learner_of(agent).weights()[:size], atol=1e-6
    )
    assert loaded.fit(40, **SYNC).updates > agent.history.updates
    fixed["predict_dynamics"] = False
    with pytest.raises(krp.RunError, match=r"other network.*DynamicsHead"):
        fit("run", 120)


def test_teacher_gives_the_averaged_policy_its_start():
    def teacher(observation):
        return toy_envs.Aim.marks[observation.argmax()]

    agent = krp.SAC(toy_envs.Aim, **SMALL)
    agent.fit(50, demonstrations=teacher, demonstration_episodes=20, **SYNC)
    for cue, mark in zip(np.eye(2), toy_envs.Aim.marks, strict=True):
        np.testing.assert_allclose((agent.predict(cue) - mark) / [0.5, 200], 0, atol=0.15)


def test_settings_that_are_given_keep_what_they_imply():
    config = krp.SAC(toy_envs.Aim, gamma=0.999, optimizer="sgd", **PRESET).config
    assert (config.gamma_start, config.weight_decay) == (None, 0)


def test_memory_goes_without_recent_steps():
    assert krp.D3QN(toy_envs.Match, recurrent="gru", **PRESET).config.recent_share == 0
    with pytest.raises(ValueError, match="Leave out `recent_share`"):
        krp.D3QN(toy_envs.Match, recurrent="gru", recent_share=0.5)


@pytest.mark.parametrize(
    ("algorithm", "env", "expected"),
    [
        (krp.D3QN, toy_envs.Match, {"prioritized": True, "target_update_interval": 100}),
        (
            krp.SAC,
            toy_envs.Aim,
            {"updates_per_step": 4, "hidden": (128, 128), "target_entropy": "auto", "tau": 0.005}
            | {"predict_dynamics": False, "average_weights": False, "policy_delay": 1},
        ),
    ],
)
def test_preset_of_format_1_stays_as_it_was(algorithm, env, expected):
    run = run_of(algorithm(env, **PRESET))
    run.keep_settings(format_1_defaults(run.config, run.env.spaces, algorithm(env).config))
    assert run.config.as_dict().items() >= {"recent_share": 0, "layer_normalization": True}.items()
    assert {name: getattr(run.config, name) for name in expected} == expected
