"""Copies of an env equal the user's own, draw apart, and do not disturb each other."""

import copy
import random
import threading
import time
import weakref

import gymnasium
import numpy as np
import pytest
import toy_envs
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from helpers import QUIET, small_agent

import keras_rl_parallel as krp
from keras_rl_parallel.actors.independence import check_independence
from keras_rl_parallel.actors.messages import Independence
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.envs import probe
from keras_rl_parallel.envs.copies import CannotCopy
from keras_rl_parallel.envs.source import EnvSource


def copy_of(env, limit=None):
    return EnvSource.of(env).portable().make(0, limit=limit, place="actor 0")


def first_return(env, seed=0):
    env.reset(seed)
    while not any(env.step(0)[2:4]):
        pass
    return env.episode_return


@pytest.mark.parametrize("form", [lambda env: env, lambda env: lambda: env])
def test_what_pickling_drops_reaches_the_copies(form):
    env = gymnasium.wrappers.TimeLimit(toy_envs.Rebuilt(), 9)
    env.unwrapped.pay = 5.0
    env.unwrapped.physics["gains"][0] = 2
    assert first_return(copy_of(form(env))) == 15


def test_an_instance_whose_copies_cannot_equal_it_runs_in_this_process():
    env = toy_envs.Rebuilt()
    env.pay, env.connection = 5.0, threading.Lock()
    with pytest.raises(CannotCopy, match="lacks its `connection`"):
        copy_of(env)
    with pytest.warns(UserWarning, match="one copy runs, in this process"):
        history = small_agent(env).fit(10, **QUIET)
    assert set(history.history["episode_return"]) == {10}


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_copies_draw_differently_from_generators_of_their_own(kind):
    for env in (toy_envs.OwnDice(kind()), lambda: toy_envs.OwnDice(kind(42))):
        draws = [first_return(copy_of(env), seed) for seed in (1, 2, 1)]
        assert draws[0] == draws[2] != draws[1]


@pytest.mark.parametrize(
    ("env", "found"),
    [
        ("CartPole-v1", Independence.SHOWN),
        (toy_envs.Masked, Independence.SHOWN),
        (toy_envs.Aim, Independence.SHOWN),
        (toy_envs.GlobalDice, Independence.SHOWN),
        (lambda: toy_envs.OwnDice(np.random.default_rng()), Independence.SHOWN),
        (toy_envs.Hill, Independence.UNKNOWN),
        (toy_envs.SharedSimulator, Independence.DISPROVED),
    ],
)
def test_copies_are_checked_for_shared_state(env, found, monkeypatch):
    monkeypatch.setenv("SIMULATOR", "0")
    assert (
        check_independence([copy_of(env), copy_of(env)], may_use_clock=False, may_play=True)
        is found
    )


def test_running_statistics_of_observations_are_frozen_or_refused():
    with pytest.warns(UserWarning, match="now frozen"):
        small_agent(env := gymnasium.wrappers.NormalizeObservation(toy_envs.Toy()))
    np.testing.assert_allclose([copy_of(env).reset(0), env.reset()[0]], [[0, 1]] * 2, atol=1e-6)

    class Own(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.mean, self.var, self.count = 0, 1, 0

        def update(self, observation):
            self.mean += observation

    class Fixed(gymnasium.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.mean, self.std, self.n = 0, 1, 2

        def log(self):
            self.reward_mean, self.reward_std, self.episode_count = 0, 1, 0

    (fixed := Fixed(toy_envs.Toy())).log()
    small_agent(fixed)

    for wrapper in (gymnasium.wrappers.NormalizeObservation, Own):
        with pytest.raises(ValueError, match=rf"Remove `{wrapper.__name__}\(\.\.\.\)`"):
            small_agent(lambda wrapper=wrapper: wrapper(toy_envs.Toy()))


def test_scores_are_in_the_rewards_beneath_normalize_reward():
    env = gymnasium.wrappers.NormalizeReward(toy_envs.Toy())
    assert small_agent(env).evaluate(2, actors=0, verbose=0).returns == [5, 5]
    assert "step" not in vars(env)


def test_episode_limits_count_the_agents_steps_and_an_ids_limit_is_as_in_gymnasium(monkeypatch):
    def skipping():
        timed = gymnasium.wrappers.TimeLimit(toy_envs.Endless(), 40)
        return gymnasium.wrappers.MaxAndSkipObservation(timed, 4)

    first_return(env := copy_of(skipping, limit=100))
    assert env.episode_length == 100

    skip = WrapperSpec("Skip", "gymnasium.wrappers:MaxAndSkipObservation", {"skip": 4})
    spec = EnvSpec("Skips-v0", toy_envs.Endless, max_episode_steps=40, additional_wrappers=(skip,))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    first_return(ours := copy_of(spec.id))
    (theirs := gymnasium.make(spec.id)).reset()
    assert [theirs.step(0)[3] for _ in range(ours.episode_length)] == [False] * 9 + [True]


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_first_copy_that_hangs_as_it_is_made_or_closed_is_abandoned(in_thread, monkeypatch):
    monkeypatch.setattr(probe, "_TRIES", ((0.5, 0.01), (30, 0)))
    monkeypatch.setattr(probe, "CLOSE_SECONDS", 0.2)

    class Stuck(toy_envs.Toy):
        def __init__(self):
            time.sleep(300 * toy_envs.is_first("started"))

        def close(self):
            time.sleep(300)

    made = []
    thread = threading.Thread(target=lambda: made.append(small_agent(Stuck)))
    with pytest.warns(UserWarning) as caught:
        (thread.start() or thread.join()) if in_thread else thread.run()
    assert made and "time.sleep(300 *" in str(caught[0].message)
    assert "`close` had not returned" in str(caught[1].message)


class Awkward(toy_envs.Toy):
    """Holds what breaks a careless look at its attributes, as Box2D's and others' envs do."""

    class NoModule(type):
        @property
        def __module__(cls):
            raise AttributeError("__module__")

    def __init__(self):
        super().__init__()
        self.handle = self.NoModule("Handle", (), {})()
        self.settings = type("Settings", (dict,), {"__getattr__": dict.__getitem__})(size=3)
        self.dead = weakref.proxy(toy_envs.Toy())
        self.dice, self.lock = random.SystemRandom(), threading.Lock()

    def __getstate__(self):
        return {"length": self.length}

    def action_masks(self, player):
        raise NotImplementedError


class Passing:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


@pytest.mark.parametrize(
    "make",
    [lambda: Awkward, Awkward, lambda: lambda: Passing(gymnasium.wrappers.TimeLimit(Awkward(), 9))],
)
def test_awkward_objects_in_an_env_do_no_harm(make):
    inspected = EnvSource.of(env := make()).inspect()
    assert inspected.identity() == inspected.identity()
    assert first_return(copy_of(env, limit=3)) == 3


@pytest.mark.parametrize(
    ("package", "name"), [("Box2D", "LunarLander-v3"), ("mujoco", "Hopper-v5")]
)
def test_a_simulators_env_that_was_played_and_changed_is_copied(package, name):
    pytest.importorskip(package)
    (env := gymnasium.make(name)).reset(seed=0)
    if package == "mujoco":
        env.unwrapped.model.opt.gravity[2] = -1
    else:
        env.unwrapped.gravity = -1.0
    (ours := copy_of(env)).reset(3)
    env.reset(seed=3)
    action = 0 if package == "Box2D" else np.zeros(3, np.float32)
    np.testing.assert_allclose(ours.step(action)[0], env.step(action)[0], atol=1e-6)
    assert EnvSource.of(name).inspect().identity().kind == name


def test_a_map_that_the_first_reset_draws_is_the_same_in_all_copies():
    class Mapped(toy_envs.OwnDice):
        map = None

        def reset(self, **options):
            self.map, self.start = self.map or self.generator.random(), self.generator.random()
            return super().reset(**options)

    copies = [copy_of(lambda: Mapped(np.random.default_rng(0))) for _ in range(2)]
    for seed, env in enumerate(copies):
        env.reset(seed)
    assert {env.raw.map for env in copies} == {np.random.default_rng(0).random()}
    assert len({env.raw.start for env in copies}) == 2


def test_a_callbacks_bookkeeping_and_play_are_no_change_of_the_task():
    class Experiment(krp.callbacks.Callback):
        def __init__(self):
            self.env, self.returns = toy_envs.Match(), []

        def make_env(self):
            return gymnasium.Wrapper(copy.deepcopy(self.env))

        def on_episode_end(self, episode, logs):
            self.returns.append(logs["episode_return"])
            self.env.reset()
            self.env.step(0)

    agent = small_agent((experiment := Experiment()).make_env)
    agent.fit(100, actors=0, callbacks=[experiment], **QUIET)
    assert run_of(agent).state.ranking.first_episode == 0 and len(experiment.returns) == 20


def test_the_check_of_copies_takes_no_random_action_if_the_agent_may_take_none():
    actions = []

    class Delicate(toy_envs.Match):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    agent = small_agent(Delicate, epsilon_start=0, epsilon_end=0, warmup_steps=0)
    agent.fit(20, actors=0, envs_per_actor=2, **QUIET)
    assert len(actions) == 20
