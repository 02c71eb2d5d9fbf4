"""PPO's arithmetic against numbers worked by hand, and the agent in this process."""

import math

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from gymnasium import spaces
from helpers import QUIET, SYNC, Interrupt, curves, learner_of, run_block, spaces_of, weights_of
from keras import layers
from simulation import Simulation

import keras_rl_parallel as krp
from keras_rl_parallel.actors.policies import Categorical, Gaussian
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.algorithms.ppo import (
    CategoricalDistribution,
    GaussianDistribution,
    clipped_loss,
)
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.replay.chunk import CUT, OPEN, TERMINATED, Chunk
from keras_rl_parallel.replay.rollouts import RolloutBuffer, advantages
from keras_rl_parallel.replay.scaling import Scaling
from keras_rl_parallel.replay.storage import Storage

SMALL = {"hidden": (16,), "learning_rate": 1e-2, "gamma": 0.3, "batch_size": 32, "seed": 0}


def test_the_clipped_loss_gives_no_gain_beyond_the_range_but_every_loss():
    ratio, advantage = tf.constant([1.5, 0.5, 1.5, 0.5, 1.1]), tf.constant([2.0, 2, -2, -2, 2])
    with tf.GradientTape() as tape:
        tape.watch(ratio)
        loss = clipped_loss(ratio, advantage, 0.2)
    np.testing.assert_allclose(loss, [-1.2 * 2, -0.5 * 2, 1.5 * 2, 0.8 * 2, -1.1 * 2])
    np.testing.assert_allclose(tape.gradient(loss, ratio), [0, -2, 2, 0, -2])


def segment(stream, values, ending, *, continues=False, log_probability=0.0):
    """Each observation is its own value, the last being the final one. Every reward is 1."""
    seen, ones = np.float32(values)[:, None], np.ones(len(values) - 1, np.float32)
    rest = [np.array([each]) for each in (len(ones), ending, seen[-1], stream, continues)]
    extras = {"log_probability": log_probability * ones}
    return Chunk(seen[:-1], np.int32(0 * ones), ones, *rest, extras=extras)


def round_of(chunks, batch_size, capacity=32):
    def predict(sample):
        steps = sample.transitions
        values = {"value": steps.observation[..., 0], "next_value": steps.next_observation[..., 0]}
        return values | {"log_probability": 0 * steps.reward}

    storage = Storage(spaces_of((1,)), capacity, n_step=1, gamma=0.5)
    settings = {"gae_lambda": 0.5, "epochs": 3, "sequence_length": 1}
    buffer = RolloutBuffer(storage, np.random.default_rng(0), Scaling(), **settings)
    for group in chunks:
        for chunk in group:
            buffer.add(chunk)
        batches = buffer.begin_round(batch_size, predict)
    return buffer.sample(batches, batch_size).mapped(np.ravel).transitions


@pytest.mark.parametrize("earlier_steps", [0, 27])  # So that the ring wraps around.
def test_advantages_bootstrap_at_a_cut_and_a_fault_but_not_at_a_termination(earlier_steps):
    earlier = [[segment(5, [0] * (earlier_steps + 1), TERMINATED)]] if earlier_steps else []
    chunks = [
        segment(0, [2, 4], OPEN),
        segment(1, [10, 12, 99], TERMINATED),
        segment(0, [4, 6, 20], CUT, continues=True),
        segment(1, [30, 40], OPEN),  # Its actor dies, and the next starts afresh.
        segment(1, [50, 60], OPEN),
    ]
    steps = round_of([*earlier, chunks], batch_size=7)
    # TD errors are 1 + next / 2 - value. An advantage adds a quarter of the next one.
    expected = {6: 1 + 10 - 6, 12: 1 - 12, 30: 1 + 20 - 30, 50: 1 + 30 - 50}
    expected[4] = (1 + 3 - 4) + expected[6] / 4
    expected[2] = (1 + 2 - 2) + expected[4] / 4
    expected[10] = (1 + 6 - 10) + expected[12] / 4
    assert sorted(steps.observation) == sorted([*expected] * 3)
    gains = np.array([expected[value] for value in steps.observation])
    np.testing.assert_allclose(steps.extras["target"], steps.observation + gains)
    standardized = (gains - gains.mean()) / gains.std()
    np.testing.assert_allclose(steps.extras["advantage"], standardized, rtol=1e-5)


def test_a_step_of_older_weights_counts_by_the_probability_that_it_was_taken_with():
    chunks = [
        segment(stream, [value, 0], TERMINATED, log_probability=math.log(then))
        for stream, (value, then) in enumerate([(0, 1), (2, 4), (0, 0.8), (2, 0.1)])
    ]
    steps = round_of([chunks], batch_size=4)
    assert {round(float(x), 4) for x in steps.extras["advantage"]} == {1, -1 / 4, 1.25, -2}


def test_advantages_equal_a_plain_loop():
    rng = np.random.default_rng(0)
    for length in (1, 2, 3, 64, 257):
        errors, decays = rng.normal(size=length), rng.choice([0, *[0.97] * 30], length)
        expected, decays[-1] = [0], 0
        for error, decay in zip(errors[::-1], decays[::-1], strict=True):
            expected.append(error + decay * expected[-1])
        np.testing.assert_allclose(advantages(errors, decays), expected[:0:-1])


def test_actors_draw_by_the_probabilities_that_they_record_and_the_learner_computes():
    rng, logits = np.random.default_rng(0), np.log(np.float32([[1, 3, 96]] * 4000))
    state = Categorical().initial_state(DiscreteActions((3,), (0,)), 4000)
    actions = np.array(Categorical().choose(logits, rng, logits > 4, state))
    assert actions.max() == 1 and actions.mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_allclose(np.exp(state["log_probability"]), 0.25 + actions / 2, rtol=1e-5)

    outputs = np.float32([[0.5, -1, math.log(2), 0]] * 4000)
    state = Gaussian().initial_state(BoxActions((-1, -1), (1, 1), (2,)), 4000)
    actions, distribution = (
        Gaussian().choose(outputs, rng, None, state),
        GaussianDistribution(outputs),
    )
    np.testing.assert_allclose(actions.std(axis=0), [2, 1], rtol=0.05)
    np.testing.assert_allclose(
        state["log_probability"], distribution.log_probability(actions), 1e-4
    )
    assert float(distribution.entropy()[0]) == pytest.approx(
        -state["log_probability"].mean(), rel=0.02
    )


def test_divergences_by_hand():
    even, uneven = np.log(np.float32([[[0.5, 0.5]], [[0.25, 0.75]]]))
    assert CategoricalDistribution(uneven).divergence_from(even).numpy() == pytest.approx(
        math.log(4 / 3) / 2
    )
    assert CategoricalDistribution(even).entropy().numpy() == pytest.approx(math.log(2))
    wide = GaussianDistribution(np.float32([[1, math.log(2)]]))
    assert wide.divergence_from(np.float32([[0, 0]])).numpy() == pytest.approx(
        math.log(2) + 2 / 8 - 0.5
    )


def simulated(**options):
    settings = {"rollout_steps": 100, "batch_size": 4, "epochs": 2}
    return Simulation(algorithm=krp.PPO, settings=settings, **options).train()


def test_a_slow_and_a_hung_actor_hold_no_round_up_and_their_steps_are_learned_from():
    def seconds(actor):
        return [0.01, 0.01, 0.5, 1000][actor]

    run = simulated(step_seconds=seconds, steps=4000, actors=4, send_every=4)
    assert run.history.updates == pytest.approx(4000 * 2 / 4, abs=25)
    # Two actors take 4,000 steps in 20 s, and only the last few wait for the hung one.
    assert sum(moment < 21 for moment in run.learner.moments) >= 0.95 * len(run.learner.blocks)
    seen = np.concatenate(
        [each.transitions.observation[..., 0] for each in run.learner.blocks], None
    )
    sent = sum(request.steps for actor, request, _ in run.pool.sent if actor == 2)
    assert sent >= 30 and (seen == 2).sum() >= 2 * (sent - 8)


def test_actors_stay_within_a_round_of_a_slow_learner_and_faults_lose_no_round():
    run = simulated(update_seconds=1, steps=2000, actors=3, fails=lambda _, number: number % 7 == 0)
    assert run.history.steps == 2000 and run.history.restarts > 3
    assert run.history.updates == pytest.approx(1000, abs=25)
    lags = [
        request.first_step - 2 * context.weights.updates for _, request, context in run.pool.sent
    ]
    assert 100 < max(lags) <= 3 * 100


class Copy(gymnasium.Env):
    """Pays for each element of the action that equals the observation's, in odd units."""

    def __init__(self, space):
        self.action_space = space
        self.observation_space = spaces.Dict(goal=spaces.Box(-np.inf, np.inf, space.shape or (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.action_space.seed(int(self.np_random.integers(1 << 30)))
        self.goal = self.action_space.sample()
        self.observation = {"goal": np.float32(np.atleast_1d(self.goal) * 1e3 + 5e4)}
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = 1e4 * (1 - np.minimum(1, np.abs(np.float64(action) - self.goal)).mean())
        return self.observation, reward, True, False, {}


def dense(units, activation=None):
    return lambda: keras.Sequential([layers.Dense(16, "relu"), layers.Dense(units, activation)])


def flat(space):
    return lambda: gymnasium.wrappers.FlattenObservation(Copy(space))


BOX = spaces.Box(3, 5, (2,))
LEARNED = {
    "discrete": (lambda: Copy(spaces.Discrete(3, start=-1)), {}),
    "multi-discrete": (lambda: Copy(spaces.MultiDiscrete([2, 3])), {}),
    "box": (lambda: Copy(BOX), {}),
    "own softmax": (flat(spaces.Discrete(3)), {"actor": dense(3, "softmax"), "critic": dense(1)}),
    "own binary": (flat(spaces.MultiBinary(3)), {"actor": dense(3)}),
    "own means": (flat(BOX), {"actor": dense(2, "tanh")}),
}


@pytest.mark.parametrize("name", LEARNED)
def test_it_learns_in_raw_units_and_its_file_acts_alike(name):
    env, networks = LEARNED[name]
    agent = krp.PPO(env, **SMALL, **networks)
    agent.fit(6000, **SYNC)
    assert "native" in run_of(agent).learner.summary
    result = agent.evaluate(40, seed=0, actors=0, verbose=0)
    assert result.mean > 8500  # A random policy earns under 5,500.
    observation = env().reset(seed=0)[0]
    assert agent.q_values(observation) == pytest.approx(result.mean, rel=0.25)
    agent.save(file := "ppo.h5" if networks else "ppo.keras")
    loaded = krp.load(file, env)
    assert loaded.evaluate(40, seed=0, actors=0, verbose=0).returns == result.returns
    assert loaded.q_values(observation) == agent.q_values(observation)
    assert loaded.fit(100, **SYNC).updates > agent.history.updates


def test_it_never_takes_a_masked_action():
    agent = krp.PPO(toy_envs.Masked, **SMALL)
    assert agent.fit(600, **SYNC).restarts == 0
    with pytest.raises(ValueError, match="trained with action masks"):
        agent.predict([0, 1])


def test_a_time_limit_bootstraps():
    agent = krp.PPO(toy_envs.Endless, **SMALL | {"gamma": 0.8, "rollout_steps": 64})
    agent.fit(4000, max_episode_steps=2, **SYNC)
    env = toy_envs.Endless()
    assert agent.q_values(env.reset()[0]) == pytest.approx(env.step(0)[1] / 0.2, rel=0.1)


def test_sync_runs_repeat_and_tensorboard_shows_the_rounds():
    agents = [krp.PPO(toy_envs.Match, **SMALL) for _ in range(2)]
    histories = [each.fit(1024, **SYNC | {"run_dir": "auto"}) for each in agents]
    np.testing.assert_array_equal(*map(weights_of, agents))
    assert histories[0].updates == pytest.approx(1024 * 10 / 32, abs=4)
    shown = curves(histories[0].run_dir / "tensorboard")
    entropy = [point.value for point in shown["learner/entropy"]]
    assert entropy[-1] < entropy[0] <= math.log(2)
    for name in ("kl", "clip_share", "explained_variance"):
        assert 0 < max(point.value for point in shown[f"learner/{name}"]) <= 1


def test_steps_that_wait_for_a_round_outlast_an_interruption():
    def fit(**options):
        agent = krp.PPO(toy_envs.Match, rollout_steps=512, **SMALL)
        return agent.fit(520, **SYNC | {"run_dir": "run", "resume": True}, **options)

    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[Interrupt(400)])
    assert krp.load("run").history.updates == 0
    assert fit().updates >= 512 * 10 / 32


def test_a_round_that_was_broken_off_begins_again():
    class Break(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            if self.agent.history.updates:
                raise KeyboardInterrupt

    def fit(**options):
        agent = krp.PPO(toy_envs.Match, rollout_steps=256, epochs=400, **SMALL)
        return agent.fit(300, **SYNC | {"run_dir": "run", "resume": True}, **options)

    with pytest.raises(KeyboardInterrupt):
        fit(callbacks=[Break()])
    before = krp.load("run").history.updates
    assert 0 < before < 256 * 400 / 32
    assert fit().updates - before >= 256 * 400 / 32


def test_it_trains_on_after_it_has_diverged():
    agent = krp.PPO(toy_envs.Aim, **SMALL | {"learning_rate": 1e20})
    with pytest.raises(krp.DivergenceError):
        agent.fit(300, **SYNC)
    agent.learning_rate = 1e-3
    assert agent.fit(300, **SYNC).updates >= 80 and np.isfinite(weights_of(agent)).all()


def test_the_default_batch_fits_a_short_round():
    assert krp.PPO(toy_envs.Match, rollout_steps=50).config.batch_size == 50
    assert krp.PPO(toy_envs.Match, rollout_steps=150, recurrent="gru").config.batch_size == 128


def test_a_budget_below_one_round_is_learned_from():
    assert krp.PPO(toy_envs.Match, **SMALL).fit(64, **SYNC).updates == 20


@pytest.mark.parametrize(
    ("where", "settings"),
    [
        ({"learner": "tensorflow"}, {}),
        ({"learner": "tensorflow"}, {"recurrent": "gru", "sequence_length": 4}),
        ({"devices": "all"}, {"recurrent": "lstm", "sequence_length": 4}),
    ],
)
def test_all_learners_predict_and_update_alike(where, settings, pretend_gpus):
    plain = SMALL | settings | {"optimizer": "sgd"}
    source = krp.PPO(toy_envs.Aim, **plain)
    source.fit(100, **SYNC)
    buffer, reference = run_of(source).buffer, learner_of(krp.PPO(toy_envs.Aim, **plain))
    buffer._is_waiting[:] = buffer.storage.has_step
    sample = buffer.sample(min(6, buffer.begin_round(32, reference.predict)), 32)
    pretend_gpus(2 * ("devices" in where))
    other = learner_of(krp.PPO(toy_envs.Aim, **plain | where))
    assert "TensorFlow" in other.summary and not other.notices
    for name, values in reference.predict(sample).items():
        np.testing.assert_allclose(other.predict(sample)[name], values, atol=1e-4)
    before = reference.weights()
    results = [run_block(learner, sample) for learner in (reference, other)]
    assert np.abs(results[0].weights - before).max() > 1e-3
    np.testing.assert_allclose(*(each.weights for each in results), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"buffer_size": 1000}, "`buffer_size`. That is for agents with a replay.*`rollout_steps`"),
        ({"n_epochs": 3}, "Did you mean `epochs`"),
        ({"rollout_steps": 100, "batch_size": 128}, "does not fit a round of 100.*at least 128"),
        ({"actor": dense(2, "sigmoid")}, "logits, or probabilities"),
        ({"actor": dense(5)}, "a logit or a probability for each action"),
        ({"critic": dense(2)}, "the observation's value"),
    ],
)
def test_bad_settings_name_the_fix(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        krp.PPO(toy_envs.Match, **arguments)


def test_bad_calls_name_the_fix():
    agent = krp.PPO(toy_envs.Match, rollout_steps=16)
    with pytest.raises(ValueError, match="set `rollout_steps` to at least 32"):
        agent.fit(100, envs_per_actor=32, **QUIET)
    with pytest.raises(ValueError, match="values observations, not actions"):
        agent.q_values([0, 1], action=1)
    with pytest.raises(TypeError, match="That is for PPO"):
        krp.D3QN(toy_envs.Match, epochs=3)
