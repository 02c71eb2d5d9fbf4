"""Vector envs in each autoreset mode, against their single envs."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv
from helpers import QUIET, SMALL, SYNC

import keras_rl_parallel as krp
from keras_rl_parallel.actors.policies import EpsilonGreedy, Recurrent
from keras_rl_parallel.actors.vector_rollout import VectorCollector
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.replay.chunk import CUT, OPEN, TERMINATED

HAS_MODES = hasattr(gymnasium.vector, "AutoresetMode")  # From Gymnasium 1.1.
MODES = [{"autoreset_mode": m} for m in ("NextStep", "SameStep", "Disabled")] if HAS_MODES else [{}]


class Count(gymnasium.Env):
    """Observes its number, its episode's and its step's. Episodes end in both ways, by turns."""

    observation_space, action_space = spaces.Box(0, np.inf, (3,)), spaces.Discrete(3, start=1)

    def __init__(self, number):
        self.number, self.episode = number, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observed()

    def observed(self):
        mask = np.arange(3) != (self.time + self.episode) % 3
        return np.float32([self.number, self.episode, self.time]), {"action_mask": mask}

    def step(self, action):
        assert self.observed()[1]["action_mask"][action - 1]
        self.time += 1
        (observation, info), is_last = self.observed(), self.time > (self.number + self.episode) % 5
        ends = is_last and self.episode % 2 == 0, is_last and self.episode % 2 == 1
        return observation, 10.0 * self.time + action, *ends, info | {"time": self.time}


def counting(**options):
    return SyncVectorEnv([functools.partial(Count, number) for number in range(3)], **options)


def collected(make, requests, limit=None):
    """Each env's steps, and the episodes. The network prefers low actions, and counts steps."""

    def forward(inputs):
        return np.hstack([np.tile([3.0, 2, 1], (len(inputs[1]), 1)), inputs[1] + 1])

    env = EnvSource.of(make).make(0, limit=limit, place="a test")
    collector, steps, episodes = VectorCollector(env.spaces, np.random.default_rng(0)), {}, []
    collector.add(env)
    collector.indices.append(0)
    for count in requests:
        chunk, ended, _, error = collector.collect(
            count, forward, Recurrent(EpsilonGreedy(), 1), lambda _: False
        )
        assert len(chunk) == count and error is None
        np.testing.assert_array_equal(chunk.extras["memory"][:, 0], chunk.observations[:, 2])
        episodes += ended
        for n, rows in enumerate(np.split(np.arange(count), np.cumsum(chunk.lengths)[:-1])):
            assert chunk.continues[n] == (chunk.observations[rows[0], 2] > 0)
            after = [*chunk.observations[rows[1:]], chunk.final_observations[n]]
            masks = [*chunk.masked[rows[1:]], chunk.final_masked[n]]
            for row, following, masked in zip(rows, after, masks, strict=True):
                ending = chunk.endings[n] if row == rows[-1] else OPEN
                step = chunk.observations[row], chunk.actions[row], chunk.rewards[row], following
                steps.setdefault(chunk.streams[n], []).append(np.hstack([*step, ending, masked]))
    return steps, episodes


def single_steps(number):
    env = Count(number)
    while True:
        (observation, info), ending = env.reset(), OPEN
        while ending == OPEN:
            action = info["action_mask"].argmax()
            following, reward, terminated, truncated, info = env.step(action + 1)
            ending = TERMINATED if terminated else CUT if truncated else OPEN
            yield np.hstack([observation, action, reward, following, ending, ~info["action_mask"]])
            observation = following


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_the_steps_of_single_envs(mode):
    make = functools.partial(counting, copy=False, **mode)
    steps, episodes = collected(make, [1, 1, 2, 3, 7, 40, 1, 5, 60])
    assert sorted(steps) == [0, 1, 2]
    totals = []
    for number, own in steps.items():
        np.testing.assert_array_equal(own, [*itertools.islice(single_steps(number), len(own))])
        for last in (step for step in own if step[8] != OPEN):
            rewards = [step[4] for step in own if step[1] == last[1]]
            totals.append((sum(rewards), len(rewards)))
    assert sorted(totals) == sorted((each.episode_return, each.length) for each in episodes)
    assert all("time" in each.pickled_info for each in episodes)


@pytest.mark.parametrize("mode", MODES)
def test_a_limit_cuts_episodes_and_no_step_crosses_a_reset(mode):
    steps, episodes = collected(functools.partial(counting, **mode), [5] * 20, limit=2)
    steps = np.vstack([*steps.values()])
    np.testing.assert_array_equal(steps[:, 5:8], steps[:, :3] + [0, 0, 1])
    assert steps[:, 2].max() == 1 and (steps[steps[:, 2] == 1, 8] != OPEN).all()
    assert {each.length for each in episodes} == {1, 2}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "steps"),
    [
        (krp.D3QN, toy_envs.Match, SMALL, 1001),
        (krp.PPO, toy_envs.Match, {"learning_rate": 1e-2, "gamma": 0.3}, 3001),
        (krp.TD3, toy_envs.Aim, SMALL, 1001),
    ],
)
def test_agents_train_on_one_and_score_as_on_its_single_envs(algorithm, env, settings, steps):
    agent = algorithm(lambda: SyncVectorEnv([env] * 4), seed=0, **settings)
    history = agent.fit(steps, **SYNC | {"eval_every": 500, "run_dir": "run"})
    assert history.steps == steps and "beats a random" in history.verdict
    agent.save("last.keras")
    scores = [
        each.evaluate(6, seed=3, actors=0, verbose=0).returns
        for each in (agent, krp.load("last.keras", env))
    ]
    np.testing.assert_allclose(*scores, atol=1e-5)


def test_an_instance_is_recorded_and_an_endless_one_is_capped():
    agent = krp.PPO(gymnasium.make_vec("CartPole-v1", 3), hidden=(4,))
    assert agent.play("play.gif").lengths[0] > 5
    endless = krp.D3QN(SyncVectorEnv([toy_envs.Endless] * 2), hidden=(4,))
    assert endless.evaluate(3, actors=0, max_episode_steps=7, verbose=0).lengths == [7] * 3


def test_masks_are_read_from_a_list_of_infos():
    listed, _ = collected(lambda: gymnasium.wrappers.vector.DictInfoToList(counting()), [30])
    np.testing.assert_equal(listed, collected(counting, [30])[0])


class Method(Count):
    """Its mask comes from a method, which fails once the episode is over."""

    def observed(self):
        observation, info = super().observed()
        self.mask = info["action_mask"]
        return observation, {}

    def action_masks(self):
        assert self.time < 2
        return self.mask

    def step(self, action):
        assert self.mask[action - 1]
        self.time += 1
        return self.observed()[0], 0.0, False, self.time == 2, {}


@pytest.mark.parametrize("mode", MODES)
def test_a_mask_method_need_not_work_after_the_end(mode):
    steps, episodes = collected(lambda: SyncVectorEnv([lambda: Method(0)] * 2, **mode), [12])
    assert len(episodes) == 6 and all(step[9:].any() for step in steps[0] if step[8] == OPEN)


def test_the_limit_of_the_envs_inside_is_known():
    env = gymnasium.make_vec("Pendulum-v1", 2, vectorization_mode="sync", max_episode_steps=900)
    assert EnvSource.of(env).inspect().limit == 900


class Undeclared(VectorEnv):
    """Resets in the step that ends an episode, and does not say so."""

    num_envs, single_observation_space = 2, spaces.Box(0, 9, (1,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, reward=1.0, **metadata):
        self.metadata, self.reward = metadata, reward

    def reset(self, *, seed=None, options=None):
        return np.zeros((2, 1)), {}

    def step(self, actions):
        return np.zeros((2, 1)), np.full(2, self.reward), np.zeros(2, bool), np.ones(2, bool), {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r'Set `metadata\["autoreset_mode"\]`'),
        ({"autoreset_mode": "SameStep"}, r'must give `info\["final_obs"\]`'),
        ({"reward": np.nan}, "expected 2 finite rewards"),
    ],
)
def test_a_broken_contract_is_named(arguments, message):
    env = EnvSource.of(Undeclared(**arguments)).make(0, limit=None, place="a test")
    env.reset()
    with pytest.raises(krp.EnvError, match=message):
        for _ in range(2):
            env.step_all(np.zeros(2, int))


def test_bad_arguments_name_the_fix():
    with pytest.raises(ValueError, match="Leave out `envs_per_actor`"):
        krp.D3QN(counting).fit(100, envs_per_actor=4, **QUIET)
    with pytest.raises(ValueError, match="num_envs=3, set `rollout_steps` to at least 3"):
        krp.PPO(counting, rollout_steps=2).fit(100, **QUIET)
    with pytest.raises(ValueError, match="keeps running statistics"):
        krp.PPO(SyncVectorEnv([lambda: gymnasium.wrappers.NormalizeObservation(Count(0))]))
