"""Default networks learn in any units, and everything that a user sees is in the env's."""

import functools

import keras
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import SYNC, curves, small_agent
from toy_envs import SLOPE_STATES as STATES

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.envs.observations import split_leaves
from keras_rl_parallel.replay.scaling import ValueScale
from keras_rl_parallel.replay.standardization import ObservationStatistics
from keras_rl_parallel.replay.statistics import FeatureStatistics

CUES = np.eye(2, dtype=np.float32)


SCALE, SHIFT = np.array([1e-9, 1e7, 50]), np.array([3.0, -1e12, 7])


@pytest.mark.parametrize(
    ("algorithm", "pay"), [(krp.D3QN, 1e6), (krp.DDPG, 1e-6), (krp.TD3, 1e6), (krp.SAC, 1e-6)]
)
def test_the_same_sync_run_in_other_units_gives_the_same_policy(algorithm, pay):
    def trained(*units):
        env = functools.partial(toy_envs.Slope, *units, is_continuous=algorithm is not krp.D3QN)
        agent = algorithm(env, seed=0, hidden=(32,), batch_size=32, learning_rate=3e-3)
        agent.fit(600, **SYNC)
        return agent

    plain, odd = trained(1, 0, 1), trained(SCALE, SHIFT, pay)
    actions, values = plain.predict(STATES), plain.q_values(STATES)
    assert np.corrcoef(actions.ravel(), STATES[:, 0])[0, 1] > 0.8
    np.testing.assert_allclose(odd.predict(STATES * SCALE + SHIFT), actions, atol=0.1)
    np.testing.assert_allclose(odd.q_values(STATES * SCALE + SHIFT) / pay, values, rtol=0.1)


def test_values_are_in_the_envs_units_in_the_agent_its_files_and_tensorboard():
    agent = small_agent(
        functools.partial(toy_envs.Slope, SCALE, SHIFT, 1e5), gamma=0.0, epsilon_end=1.0
    )
    agent.fit(1500, **SYNC | {"run_dir": "run"})
    states, expected = STATES[[0, -1]] * SCALE + SHIFT, [[1e5, 0], [0, 1e5]]
    np.testing.assert_allclose(agent.q_values(states), expected, atol=1.5e4)
    assert agent.q_values(states, [1, 1]).tolist() == agent.q_values(states)[:, 1].tolist()
    assert agent.q_values(states[0], 0) == pytest.approx(agent.q_values(states)[0, 0])
    for file in ("model.keras", "model.h5"):
        agent.save(file)
        np.testing.assert_allclose(
            keras.models.load_model(file)(states), agent.q_values(states), atol=1
        )
    assert curves("run/tensorboard")["learner/q"][-1].value == pytest.approx(5e4, rel=0.2)


def test_a_given_reward_scale_still_scales_the_model_but_not_q_values():
    agent = small_agent(gamma=0.0, reward_scale=3.0)
    agent.fit(800, **SYNC)
    np.testing.assert_allclose(agent.model(CUES), 3 * CUES, atol=0.15)
    np.testing.assert_allclose(agent.q_values(CUES), CUES, atol=0.05)


def test_a_given_temperature_is_in_the_envs_units():
    env = functools.partial(toy_envs.Slope, pay=1e4, is_continuous=True)
    for steps, temperature in [(100, "auto"), (200, 500.0)]:  # Also where it had been learned.
        agent = krp.SAC(env, seed=0, hidden=(8,), temperature=temperature)
        agent.fit(steps, **SYNC | {"run_dir": "run", "resume": True})
    points = curves("run/tensorboard")["learner/temperature"]
    np.testing.assert_allclose([point.value for point in points if point.step > 100], 500, 1e-4)


def test_critics_value_an_action_in_the_envs_bounds():
    agent = krp.TD3(toy_envs.Aim, seed=0, gamma=0.0, hidden=(32, 32), learning_rate=3e-3)
    agent.fit(1200, **SYNC)
    marks = toy_envs.Aim.marks
    np.testing.assert_allclose(agent.q_values(CUES, marks[::-1]), -2 * 1.2**2, atol=0.4)
    np.testing.assert_allclose(
        agent.q_values(CUES), agent.q_values(CUES, agent.predict(CUES)), atol=1e-4
    )
    for action in ([2, 0], [0.5], "left"):
        with pytest.raises(ValueError, match=r"Expected `action` to be in Box"):
            agent.q_values(CUES[0], action)


@pytest.mark.parametrize("action", [2, -1, 0.5, [0, 1, 0]])
def test_q_values_refuses_what_is_no_action(action):
    with pytest.raises(ValueError, match=r"Expected `action` to be in Discrete\(2\)"):
        small_agent().q_values(CUES, action)


def test_values_are_means_of_skewed_rewards():
    agent = krp.D3QN(toy_envs.Gamble, seed=0)
    agent.fit(8000, **SYNC)
    assert agent.config.prioritized
    np.testing.assert_allclose(agent.q_values(CUES), [[20, 5], [5, 20]], rtol=0.15)


@pytest.mark.filterwarnings("ignore:All 50 episodes")
@pytest.mark.parametrize("pay", [1e-6, -1e6])
def test_a_constant_reward_gets_its_discounted_sum(pay):
    env = toy_envs.Endless()
    env.reward = lambda action: pay
    agent = small_agent(env, gamma=0.8, target_update_interval=20)
    agent.fit(2000, max_episode_steps=20, **SYNC)
    np.testing.assert_allclose(agent.q_values([1, 1]), 5 * pay, rtol=0.02)


def test_a_tiny_sparse_reward_that_comes_late_is_learned():
    agent = small_agent(functools.partial(toy_envs.Corridor, 12, 1e-6), gamma=0.9, hidden=(32,))
    agent.fit(4000, max_episode_steps=30, **SYNC)
    assert agent.predict(np.arange(12)).tolist() == [1] * 12
    assert agent.q_values(11, 1) == pytest.approx(1e-6, rel=0.1)


def test_a_feature_that_first_moves_late_is_ignored_until_then_and_used_afterwards():
    agent, flagged = (
        small_agent(toy_envs.LateFlag, gamma=0.0, epsilon_end=0.5),
        np.c_[CUES, [1e6, 1e6]],
    )
    agent.fit(300, **SYNC)
    np.testing.assert_allclose(agent.q_values(flagged), CUES, atol=0.1)
    agent.fit(1200, **SYNC)
    np.testing.assert_allclose(agent.q_values(flagged), CUES[::-1], atol=0.1)


def test_float64_that_float32_can_hold_is_exported_as_float32():
    agent = small_agent(functools.partial(toy_envs.Slope, 100, 500))
    agent.fit(100, **SYNC)
    agent.export("model.tflite")
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter("model.tflite")
    states = np.float32(STATES * 100 + 500)
    values = interpreter.get_signature_runner()(observation=states)["q_values"]
    np.testing.assert_allclose(values, agent.q_values(states), atol=1e-4)


def test_the_models_layers_and_the_actors_numpy_standardize_alike():
    parts = {
        "scalar": spaces.Box(900, 901, (), np.float64),
        "table": spaces.Box(-5, 100, (2, 3), np.int32),
        "bytes": spaces.Box(0, 255, (3,), np.uint8),
        "depth": spaces.Box(2000, 3000, (6, 6, 2)),
        "planes": spaces.Box(0, 1e-3, (2, 6, 6)),
        "choice": spaces.Discrete(3),
        "camera": spaces.Box(0, 255, (6, 6, 3), np.uint8),
    }
    space = spaces.Dict(parts, seed=0)
    agent = small_agent(toy_envs.Sampled(space))
    agent.fit(60, **SYNC)
    live, spec = run_of(agent).models.live, run_of(agent).algorithm.spaces.observation
    batch = np.array([spec.convert(space.sample()) for _ in range(200)])
    np.testing.assert_allclose(live.for_actors().compile()(batch), live.forward(batch), atol=1e-3)
    for key, given, raw in zip(space, live.network_inputs(batch), split_leaves(batch), strict=True):
        if key in ("choice", "camera"):
            np.testing.assert_array_equal(given, raw)
        else:
            assert abs(np.mean(given)) < 0.4 and 0.7 < np.std(given) < 1.3, key


def test_a_loaded_model_goes_on_from_its_statistics():
    agent = small_agent(functools.partial(toy_envs.Slope, SCALE, SHIFT, 1e5), gamma=0.0)
    agent.fit(1000, **SYNC)
    agent.save("model.keras")
    loaded = krp.load(
        "model.keras",
        functools.partial(toy_envs.Slope, SCALE, SHIFT, 1e5),
        learning_rate=1e-9,
        seed=1,
    )
    assert loaded.fit(60, **SYNC).updates > agent.history.updates
    states = STATES * SCALE + SHIFT
    np.testing.assert_allclose(loaded.q_values(states), agent.q_values(states), atol=1e4)


def summary_of(values, clips=True):
    statistics = FeatureStatistics(1, clips=clips)
    for rows in np.array_split(np.reshape(values, (-1, 1)), 37):
        statistics.add(rows)
    return [float(field[0]) for field in statistics.summary()]


@pytest.mark.parametrize(("share", "code"), [(0.3, -9999), (0.03, 65535), (0.0002, 1e30)])
def test_a_code_for_no_reading_does_not_flatten_the_readings(share, code):
    rng = np.random.default_rng(0)
    values = rng.uniform(10, 20, 20_000)
    values[:: round(1 / share)] = code
    low, high, _, deviation = summary_of(values)
    assert (low < 5) != (high > 25) and high - low < 21 and deviation < 8


def test_summary_of_a_drifting_a_rare_and_a_constant_feature():
    np.testing.assert_allclose(summary_of(np.arange(1e5)), [0, 99_999, 5e4, 1e5 / 12**0.5], 0.02)
    rare = np.zeros(50_000)
    rare[[30_000, 40_000]] = 400, 1000
    low, high, mean, deviation = summary_of(rare)
    assert (low, high) == (0, 1000) and (high - mean) / deviation == pytest.approx(10)
    assert summary_of(np.full(999, 0.1)) == [0.1, 0.1, 0.1, 0]
    assert summary_of(np.float32([1, 1 - 1e-7] * 99))[3] == 0  # Rounding is no movement.


def test_statistics_go_on_alike_after_a_round_trip():
    rng, standardization = (
        np.random.default_rng(0),
        run_of(small_agent(toy_envs.Slope)).models.live.standardization,
    )
    first, second = ObservationStatistics(standardization), ObservationStatistics(standardization)
    first.add(rng.exponential(SCALE, (5000, 3)))
    first.statistics()
    second.set_state(first.get_state())
    for rows in rng.exponential(2 * SCALE, (5, 70, 3)):
        first.add(rows)
        second.add(rows)
        np.testing.assert_array_equal(first.statistics(), second.statistics())


def test_value_scale_waits_for_a_reward_and_is_bounded_by_a_rare_one():
    values = ValueScale()
    values.add_rewards(np.zeros(99_999))
    assert not values.revise() and values.scale == 0
    values.add_rewards(np.array([1e-3]))
    assert values.revise() and 1e-3 / values.scale == pytest.approx(10 / 0.3)
    values.add_targets(np.array([0.01, 0.07]), np.array([0.04, -0.04]), np.ones(2), updates=1)
    assert values.revise() and (values.shift, values.scale) == pytest.approx((0.04, 0.3 * 0.05))
    values.add_targets(np.array([1e9, 2e9]), np.zeros(2), np.ones(2), updates=100)
    assert values.revise() and (values.shift, values.scale) == pytest.approx((0.1, 0.3 * 0.1))
