"""Exploration that persists, the schedules, and returns that leave exploration out."""

import functools
import itertools

import keras
import numpy as np
import pytest
import toy_envs
from helpers import QUIET, policy_at, small_agent

import keras_rl_parallel as krp
from keras_rl_parallel.actors.policies import ActionNoise, EpsilonGreedy, RepeatedRandomActions
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.algorithms.schedules import EpisodeVariation, RunProgress, gamma_at
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions

HERE = QUIET | {"actors": 0}

MANY = DiscreteActions((1000,), (0,))


def actions_of(exploration, spec, outputs, rewards=lambda step: 0, masks=lambda step: None):
    """[steps, envs] of 100 steps."""
    rng, memory, taken = np.random.default_rng(0), exploration.initial_state(spec, len(outputs)), []
    for step in range(100):
        taken.append(exploration.choose(outputs, rng, masks(step), memory))
        memory["reward"] = rewards(step)
    return np.array(taken)


def longest_repeat(actions):
    lengths, longest = np.zeros(actions.shape[1]), 0
    for before, now in itertools.pairwise(actions):
        lengths = np.where((now == before) & (now != 0), lengths + 1, 0)
        longest = max(longest, lengths.max())
    return longest + 1


def test_epsilon_stays_the_share_of_random_actions_and_each_lasts_up_to_its_limit():
    exploration = RepeatedRandomActions(EpsilonGreedy(), 0.3, 20, ends_on_feedback=True)
    actions = actions_of(exploration, MANY, np.zeros((300, 1000)))
    assert np.mean(actions != 0) == pytest.approx(0.3, abs=0.03)
    assert np.mean(actions[0] != 0) == pytest.approx(0.3, abs=0.08)
    assert longest_repeat(actions) == 20


def test_a_repeat_ends_when_the_reward_changes():
    exploration = RepeatedRandomActions(EpsilonGreedy(), 0.3, 20, ends_on_feedback=True)
    actions = actions_of(exploration, MANY, np.zeros((20, 1000)), rewards=float)
    assert longest_repeat(actions) == 2


def test_a_repeated_action_gives_way_to_a_mask():
    def masks(step):
        return np.tile(np.arange(3) == step % 3, (50, 1))

    exploration = RepeatedRandomActions(EpsilonGreedy(), 1.0, 20)
    actions = actions_of(exploration, DiscreteActions((3,), (0,)), np.zeros((50, 3)), masks=masks)
    assert (actions != np.arange(100)[:, None] % 3).all()


def test_correlated_noise_has_its_deviation_from_the_first_step():
    spec = BoxActions((-1,), (1,), (1,))
    noise = actions_of(ActionNoise(0.1, "correlated"), spec, np.zeros((2000, 1)))[..., 0]
    np.testing.assert_allclose(noise.std(axis=1), 0.1, rtol=0.08)
    assert np.corrcoef(noise[50], noise[51])[0, 1] == pytest.approx(0.9, abs=0.02)


def epsilon_of(agent):
    return policy_at(agent, agent.history.steps).epsilon


class StopAt(krp.callbacks.Callback):
    def on_episode_end(self, episode, logs):
        self.agent.stop_training = logs["step"] >= 200


@pytest.mark.parametrize("resumes", [True, False])
def test_a_short_trial_does_not_spend_the_long_runs_exploration(resumes):
    options = HERE | {"run_dir": "run", "resume": resumes}
    agent = small_agent()
    agent.fit(100, **options)
    assert epsilon_of(agent) == 0.02
    agent = small_agent() if resumes else agent
    agent.fit(10_000, callbacks=[StopAt()], **options)
    assert epsilon_of(agent) == pytest.approx(1 - 0.98 * agent.history.steps / 2000, abs=0.002)
    agent.fit(10, **HERE)  # A shorter budget does not hurry it.
    assert epsilon_of(agent) > 0.8


@pytest.mark.filterwarnings("ignore:All 50 episodes")
def test_exploration_goes_on_while_every_episode_is_alike():
    agent = small_agent(functools.partial(toy_envs.Corridor, 99))
    agent.fit(500, max_episode_steps=5, **HERE)
    assert epsilon_of(agent) == pytest.approx(0.51)


def test_the_discount_starts_short_only_where_episodes_differ_in_return_alone():
    def gammas(*episodes, **settings):
        config, variation = krp.D3QN(toy_envs.Match, **settings).config, EpisodeVariation()
        for episode in episodes:
            variation.add(*episode, step=10)
        points = (RunProgress(step, 1000, variation, False) for step in (100, 600, 800))
        return [round(gamma_at(config, progress), 6) for progress in points]

    assert gammas((1, 5), (2, 5)) == [0.95, 0.97, 0.99]
    assert gammas((1, 5), (2, 6)) == gammas((0, 5), (0, 5)) == [0.99] * 3
    assert gammas((1, 5), (2, 5), gamma=0.99) == [0.99] * 3


def test_batches_are_discounted_as_the_schedule_says():
    agent = krp.D3QN(toy_envs.Match, seed=0, hidden=(4,), n_step=1, warmup_steps=20)
    agent.fit(10_000, callbacks=[StopAt()], **HERE)
    assert run_of(agent).buffer.sample(1, 64).transitions.discount.max() == np.float32(0.95)


@pytest.mark.parametrize(("n_step", "expected"), [("auto", 1.75), (3, 1.375)])
def test_auto_returns_leave_out_random_actions_and_a_given_n_step_does_not(n_step, expected):
    env = toy_envs.Toy(length=3)
    env.reward = float
    explores = {"epsilon_end": 1.0, "max_action_repeat": 1, "target_update_interval": 50}
    agent = small_agent(env, gamma=0.5, n_step=n_step, learning_rate=3e-3, **explores)
    agent.fit(3000, mode="sync", **HERE)
    assert agent.q_values([0, 1], 1) == pytest.approx(expected, abs=0.06)


def test_given_noise_or_a_trained_actor_means_no_random_actions_after_the_warm_up():
    def epsilons(**settings):
        config = krp.TD3(toy_envs.Aim, **settings).config
        return config.epsilon_start, config.epsilon_end

    actor = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "tanh")])
    assert epsilons() == epsilons(actor=actor) == (0.5, 0.02)
    actor.set_weights([weights + 0.1 for weights in actor.get_weights()])
    assert epsilons(noise_std=0.01) == epsilons(actor=actor) == (0, 0)
    assert epsilons(noise_std=0.01, epsilon_start=0.3) == (0.3, 0)


@pytest.mark.parametrize(
    ("episodes", "epsilons"),
    [
        ([(-40, 9), (-12, 9), (-12, 9)], [1, 0.5, 0.02]),
        ([(-40, 9), (-13, 9), (-12, 9)], [0.02] * 3),  # It is still learning.
        ([(-5, 9), (-12, 9), (-12, 9)], [0.02] * 3),  # It has done better.
        ([(-40, 3), (-12, 9), (-12, 9)], [0.02] * 3),  # It has seen an episode end early.
        ([(1, 9), (5, 9), (5, 9)], [0.02] * 3),  # It gains.
    ],
)
def test_a_policy_that_has_learned_to_stand_still_explores_again(episodes, epsilons):
    agent = krp.SAC(toy_envs.Aim)
    run_of(agent).state.schedule_steps = 10_000
    for episode_return, length in episodes:
        run_of(agent).state.variation.add(episode_return, length, 3000)
    found = [policy_at(agent, step).epsilon for step in (3000, 3500, 4000)]
    assert found == pytest.approx(epsilons)
