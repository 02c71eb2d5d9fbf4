"""DDPG, TD3 and SAC as users meet them."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import QUIET, Interrupt, learner_of, policy_at, run_python, write
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.actors.messages import ActorSetup, EnvAssignment, Request
from keras_rl_parallel.actors.policies import ActionNoise
from keras_rl_parallel.actors.programs import ActorModel, NumpyProgram
from keras_rl_parallel.actors.worker import Worker
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.envs.source import EnvSource

CUES = np.eye(2, dtype=np.float32)

SMALL = {"hidden": (32,), "batch_size": 32, "gamma": 0.3, "learning_rate": 5e-3, "tau": 0.05}


def assert_hits_the_marks(actions):
    assert np.abs((actions - toy_envs.Aim.marks) / [0.5, 200]).max() < 0.3


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each algorithm, interrupted near the end of a run."""
    found = {}
    for algorithm in (krp.DDPG, krp.TD3, krp.SAC):
        agent = algorithm(toy_envs.Aim, seed=0, prioritized=True, **SMALL)
        with pytest.raises(KeyboardInterrupt):
            folder = tmp_path_factory.mktemp("run")
            agent.fit(4000, actors=2, run_dir=folder, callbacks=[Interrupt(3500)], verbose=0)
        found[algorithm.__name__] = agent
    return found


@pytest.fixture(params=["DDPG", "TD3", "SAC"])
def agent(request, runs):
    return runs[request.param]


def test_learns_within_bounds_that_differ_by_element(agent):
    assert_hits_the_marks(agent.predict(CUES))  # The env itself refuses an action out of bounds.
    np.testing.assert_allclose(agent.model(CUES), agent.predict(CUES), rtol=1e-5, atol=1e-4)
    assert toy_envs.Aim.action_space.contains(agent.predict(CUES[0]))
    spread = agent.predict([CUES[0]] * 200, deterministic=False).std(axis=0)
    assert 100 < spread[1] / spread[0] < 1600  # The ranges are 400 to 1.
    warm_up = run_of(agent).buffer.storage.gather(np.arange(300)).action
    assert (warm_up.min(axis=0) < -0.9).all() and (warm_up.max(axis=0) > 0.9).all()


def test_resumes_with_critics_targets_and_optimizers(agent):
    shutil.copytree(agent.history.run_dir, "run")
    loaded = krp.load("run", toy_envs.Aim)
    assert type(loaded) is type(agent) and loaded.config == agent.config
    np.testing.assert_equal(run_of(loaded).learner.get_state(), run_of(agent).learner.get_state())
    history = loaded.fit(4000, run_dir="run", resume=True, actors=0, verbose=0)
    assert (history.steps, history.updates) == (4000, 3600)
    assert_hits_the_marks(loaded.predict(CUES))


def test_best_model_trains_on_with_its_critics(agent):
    best = run_of(agent).state.ranking.candidates[0].snapshot.weights
    learner = learner_of(krp.load(agent.history.run_dir / "best.keras", toy_envs.Aim))
    np.testing.assert_equal(learner.weights()[: learner.trained_size], best[: learner.trained_size])
    with learner.keras_variables():
        for target, online in learner.update.targets:
            np.testing.assert_equal(target.variables[0].numpy(), online.variables[0].numpy())


def test_files_act_in_stock_keras_and_with_no_env(runs):
    expected = {}
    for name, agent in runs.items():
        for file in (f"{name}.keras", f"{name}.h5"):
            agent.save(file)
            expected[file] = agent.predict(CUES)
            np.testing.assert_equal(krp.load(file).predict(CUES), expected[file])
    script = f"""
        import json, sys
        sys.modules["keras_rl_parallel"] = None  # Any import of it now fails.
        import keras, numpy
        models = [keras.models.load_model(file, safe_mode=True) for file in {list(expected)}]
        print(json.dumps([model(numpy.eye(2)).numpy().tolist() for model in models]))
    """
    done = run_python(write("stock.py", script))
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), list(expected.values()), atol=1e-3)


def test_users_actor_and_critic_are_trained_in_place_and_come_back_from_a_file():
    keras.utils.set_random_seed(0)
    actor = keras.Sequential([layers.Dense(32, "relu"), layers.Dense(2, "tanh")])
    inputs = [keras.Input((2,)), keras.Input((2,))]
    hidden = layers.Dense(48, "relu")(layers.Concatenate()(inputs))
    critic = keras.Model(inputs, layers.Dense(1)(hidden))
    # A long warm-up, so that the critic has also seen the bad action that it is asked about.
    settings = SMALL | {"warmup_steps": 1500, "n_step": 1, "updates_per_step": 2}
    agent = krp.SAC(toy_envs.Aim, actor=actor, critic=critic, seed=0, **settings)
    agent.fit(2700, actors=0, mode="sync", **QUIET)
    assert_hits_the_marks(actor(CUES).numpy() * [0.5, 200] + [0.5, 100])
    values = critic([CUES[[0, 0]], np.float32([[0.6, -0.6], [-0.6, 0.6]])]).numpy().ravel()
    assert values[0] - values[1] == pytest.approx(2 * 1.2**2, abs=0.7)

    agent.save("model.h5")
    loaded = krp.load("model.h5")
    np.testing.assert_allclose(loaded.predict(CUES), agent.predict(CUES), rtol=1e-5)
    np.testing.assert_equal(
        run_of(loaded).models.network("critic").model.get_weights(), critic.get_weights()
    )


def test_restore_best_brings_back_the_critics_too(runs):
    shutil.copytree(runs["TD3"].history.run_dir, "run")
    agent = krp.load("run", toy_envs.Aim)
    best = run_of(agent).state.ranking.candidates[0].snapshot.weights
    run_of(agent).learner.load_weights(best + 1)
    np.testing.assert_equal(run_of(agent.restore_best()).learner.weights(), best)


@pytest.mark.parametrize(
    ("kind", "correlation"), [("gaussian", 0), ("correlated", 0.9), ("ou", 0.85)]
)
def test_each_env_has_its_own_noise_which_restarts_with_its_episode(kind, correlation):
    env = toy_envs.Sampled(spaces.Box(0, 0, (1,)), spaces.Box(-1, 1, (1,)))
    env.length = 50
    inspected = EnvSource.of(env).inspect()
    worker = Worker(
        ActorSetup(inspected.source.portable(), inspected.spaces, reproducible=True), "here"
    )
    list(worker.handle(EnvAssignment((0, 1))))
    still, noise = ActorModel(NumpyProgram((), 0, 0), np.zeros(0)), ActionNoise(0.1, kind)
    chunks = [next(worker.handle(Request(20, still, noise))).chunk for _ in range(500)]
    actions = np.hstack([chunk.actions.reshape(2, 10) for chunk in chunks]).reshape(2, 100, 50)

    def correlation_of(a, b):
        return np.corrcoef(a.ravel(), b.ravel())[0, 1]

    across_chunks = correlation_of(actions[..., 19:-1:10], actions[..., 20::10])
    assert across_chunks == pytest.approx(correlation, abs=0.12)
    assert abs(correlation_of(actions[0], actions[1])) < 0.12
    assert actions[..., 0].std() == pytest.approx(0.1, rel=0.2)


def test_noise_decays_to_a_tenth():
    agent = krp.TD3(toy_envs.Aim, noise="ou", noise_std=0.5, noise_decay_steps=100)
    assert [policy_at(agent, step).std for step in (0, 50, 999)] == pytest.approx(
        [0.5, 0.275, 0.05]
    )
    assert policy_at(agent, 0).kind == "ou"


@pytest.mark.parametrize("n_step", [1, 3])
def test_time_limit_bootstraps(n_step):
    env = toy_envs.Endless()
    env.action_space = spaces.Box(0, 1, (1,))
    agent = krp.DDPG(env, seed=0, n_step=n_step, **SMALL | {"gamma": 0.5})
    agent.fit(1000, actors=0, max_episode_steps=5, **QUIET)
    assert agent.q_values([1, 1]) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    "space",
    [spaces.Box(-1, 2, (2, 3), np.float64), spaces.Box(0.1, 0.3, ()), spaces.Box(-3, 5, (2,), int)],
)
def test_actions_have_the_spaces_shape_and_dtype_even_at_its_bounds(space):
    agent = krp.DDPG(toy_envs.Sampled(toy_envs.Toy.observation_space, space), noise_std=100)
    actions = agent.predict(np.zeros((50, 2)), deterministic=False)
    assert all(space.contains(np.asarray(action)) for action in actions)
    assert (actions.min(), actions.max()) == (space.low.min(), space.high.max())
    assert agent.model.output_shape == (None, *space.shape)


def dense(*arguments):
    return lambda: keras.Sequential([layers.Dense(*arguments)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: krp.D3QN("Pendulum-v1"), r"cannot take the actions Box.*krp\.SAC"),
        (lambda: krp.SAC("CartPole-v1"), r"cannot take the actions Discrete\(2\).*krp\.D3QN"),
        (lambda: krp.TD3(toy_envs.Aim, actor=dense(3, "tanh")), r"\(None, 2\).*d: \(None, 3\)"),
        (lambda: krp.TD3(toy_envs.Aim, actor=dense(2)), r"stay in \[-1, 1\].*tanh"),
        (
            lambda: krp.DDPG(toy_envs.Aim, critic=critic_of_one_input()),
            r"\[\(None, 2\), \(None, 2\)\], for \[observation, action\]. Received: \(None, 4\)",
        ),
        (
            lambda: krp.SAC(toy_envs.Sampled(spaces.Discrete(2), spaces.Box(-np.inf, 1, (1,)))),
            "finite bounds",
        ),
        (lambda: krp.SAC(toy_envs.Aim).predict([1, 0], action_mask=[1]), "for discrete actions"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def critic_of_one_input():
    return keras.Sequential([keras.Input((4,)), layers.Dense(1)])


def test_resume_with_another_algorithm_or_critic_is_refused(runs):
    shutil.copytree(runs["TD3"].history.run_dir, "run")
    with pytest.raises(krp.RunError, match=r"other algorithm.*TD3.*SAC"):
        krp.SAC(toy_envs.Aim, **SMALL).fit(9000, run_dir="run", resume=True)
    inputs = [keras.Input((2,)), keras.Input((2,))]
    critic = keras.Model(inputs, layers.Dense(1)(layers.Add()(inputs)))
    with pytest.raises(krp.RunError, match="other network"):
        krp.TD3(toy_envs.Aim, critic=critic, **SMALL).fit(9000, run_dir="run", resume=True)
    with pytest.raises(krp.RunError, match=r"critic in .* has weights of shapes"):
        krp.load(Path("run/best.keras"), critic=critic)
