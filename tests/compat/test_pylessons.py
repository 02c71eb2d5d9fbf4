import collections
import math
import pickle
import random
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
import toy_envs
from helpers import weights_of
from legacy_users import Signals, Typical

import keras_rl_parallel as krp
from keras_rl_parallel.compat import keon
from keras_rl_parallel.compat.pylessons import DQNAgent, Memory, OurModel

STATE, NEXT = np.array([[1.0, 0, 0, 0]]), np.array([[0, 1.0, 0, 0]])


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def table(q, next_q, learning_rate=1.0):
    """Q-values of STATE and NEXT, which SGD moves by the gradient itself."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.array([q, next_q, [0, 0], [0, 0]])])
    model.compile(keras.optimizers.SGD(learning_rate), "mse")
    return model


def with_table(agent=None):
    agent = agent or DQNAgent("CartPole-v1")
    agent.model, agent.gamma, agent.batch_size = table([1, 2], [3, 5]), 0.5, 1
    return agent


def test_each_variant_has_its_tutorials_defaults():
    names = ("batch_size", "epsilon_min", "epsilon_decay", "ddqn", "dueling", "USE_PER")
    expected = {
        1: (64, 0.001, 0.999, False, False, False),
        2: (32, 0.01, 0.999, True, False, False),
        3: (32, 0.01, 0.999, True, True, False),
        4: (32, 0.01, 0.0005, True, True, False),
        5: (32, 0.01, 0.0005, True, True, True),
    }
    for variant, values in expected.items():
        agent = DQNAgent("CartPole-v1", variant=variant)
        assert tuple(getattr(agent, name) for name in names) == values
        assert agent.env._max_episode_steps == (500 if variant == 1 else 4000)
        assert agent.epsilot_greedy == (variant == 4)
    agent = DQNAgent("CartPole-v1")
    assert (agent.state_size, agent.action_size, agent.memory.maxlen) == (4, 2, 2000)
    assert Path(agent.Model_name) == Path("Models/CartPole-v1_e_greedy.h5")
    assert Path("Models").is_dir()
    assert DQNAgent().batch_size == 64
    agent.dueling = False
    assert [w.shape[1] for w in agent.model.get_weights()[::2]] == [512, 256, 64, 2]
    agent.dueling = True
    assert [w.shape[1] for w in agent.model.get_weights()[::2]] == [512, 256, 64, 1, 2]


def test_dueling_mean_is_over_each_row():
    model, states = OurModel((4,), 3, True), np.random.normal(size=(5, 4))
    *trunk, v, v_bias, a, a_bias = model.get_weights()
    x = states
    for kernel, bias in zip(trunk[::2], trunk[1::2], strict=True):
        x = np.maximum(x @ kernel + bias, 0)
    advantages = x @ a + a_bias
    expected = x @ v + v_bias + advantages - advantages.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(model(states), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("ddqn", "done", "target"),
    [(True, False, 1 + 0.5 * 7), (False, False, 1 + 0.5 * 5), (True, True, 1)],
)
def test_update_by_hand(ddqn, done, target):
    agent = with_table()
    agent.ddqn = ddqn
    agent.target_model.set_weights(table([0, 0], [9, 7]).get_weights())
    agent.remember(STATE, 0, 1.0, NEXT, done)
    agent.replay(done)
    # The mean over two actions of the squared error has the gradient q - target.
    assert agent.model.get_weights()[0][:2].tolist() == [[target, 2], [3, 5]]


def test_settings_weights_and_learning_rate_may_change_between_updates():
    agent = with_table()
    held = agent.model
    agent.remember(STATE, 0, 1.0, NEXT, False)
    agent.replay()
    assert held(STATE).numpy().tolist() == [[3.5, 2]]
    held.set_weights(table([0, 8], [3, 5]).get_weights())
    held.optimizer.learning_rate, agent.gamma, agent.epsilon, agent.epsilon_min = 0.5, 1, 0, 0
    assert agent.act(STATE, 1) == (1, 0)
    agent.replay()
    assert held(STATE).numpy().tolist() == [[3, 8]]  # Half way to 1 + 5.
    agent.Soft_Update = True
    agent.update_target_model()
    np.testing.assert_allclose(agent.target_model(STATE), [[0.9 * 1 + 0.3, 0.9 * 2 + 0.8]], 1e-6)
    agent.Soft_Update = False
    agent.update_target_model()
    assert agent.target_model(STATE).numpy().tolist() == [[3, 8]]


def test_no_update_of_a_long_loop_is_lost_or_passed_by_a_target_update():
    agent = with_table()
    agent.model.optimizer.learning_rate = 0.001
    agent.remember(STATE, 0, 101.0, NEXT, True)
    for _ in range(229):
        agent.replay()
    agent.update_target_model()
    for _ in range(3):
        agent.replay()
    for model, updates in ((agent.model, 232), (agent.target_model, 229)):
        assert float(model(STATE)[0, 0]) == pytest.approx(101 - 100 * 0.999**updates, abs=0.01)


def test_every_form_of_exploration():
    agent = with_table()
    assert agent.act(STATE, 2000)[1] == pytest.approx(0.01 + 0.99 * math.exp(-1))
    assert agent.epsilon == 1
    agent.epsilon_greedy = False
    assert [agent.act(STATE, n)[1] for n in (1, 2)] == pytest.approx([0.9995, 0.9995**2])

    first = with_table()
    first.train_start = 3
    assert {first.act(STATE) for _ in range(40)} == {0, 1}
    before = weights_of(first)
    for count in range(1, 6):
        first.remember(STATE, 0, 1.0, NEXT, False)
        first.replay()
        assert (weights_of(first) != before).any() == (count >= 3)
    assert first.epsilon == pytest.approx(0.999**2)


def test_memory_reads_like_a_deque_and_a_time_limit_is_not_terminal():
    agent = with_table()
    agent.memory = collections.deque([(STATE, 1, 9.0, NEXT, True)], maxlen=3)
    agent.env._max_episode_steps = 2
    agent.env.reset()
    for reward in range(2):
        *_, done, info = agent.env.step(0)
        agent.remember(STATE, 0, reward, NEXT, done)
    assert done and info["TimeLimit.truncated"]
    assert [(t[2], t[4]) for t in agent.memory] == [(9, True), (0, False), (1, False)]
    agent.memory.append((STATE, 1, 2.0, NEXT, False))
    assert sorted(t[2] for t in random.sample(agent.memory, 3)) == [0, 1, 2]
    assert agent.memory[-1][3].tolist() == NEXT.tolist()


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        ((STATE * np.nan, 0, 1, NEXT, False), "holds nan"),
        ((STATE, [0, True], 1, NEXT, False), "what `act` returned"),
        ((STATE, 2, 1, NEXT, False), "from 0 to 1"),
        ((STATE, 0, np.inf, NEXT, False), "finite"),
        ((STATE, 0, 1, np.zeros(5), False), r"shape \(5,\).*\(4,\)"),
    ],
)
def test_bad_transition_is_refused_and_not_stored(transition, message):
    agent = with_table()
    with pytest.raises(ValueError, match=message):
        agent.remember(*transition)
    assert not agent.memory


def test_divergence_leaves_the_model_as_it_was():
    agent = with_table()
    agent.remember(STATE, 0, 1e30, NEXT, True)
    with pytest.raises(krp.DivergenceError):
        agent.replay()
    assert agent.model(STATE).numpy().tolist() == [[1, 2]]


def test_priorities_follow_the_tutorial():
    memory = Memory(4)
    for number in range(2):
        memory.store((np.full(2, number), number, 0.0, np.zeros(2), False))
    places, batch = memory.sample(2)
    assert [transition[1] for transition in batch] == [0, 1] and memory.tree.total_priority == 2
    memory.batch_update(places, np.array([0.09, 0.49]))
    memory.store((np.zeros(2), 2, 0.0, np.zeros(2), False))
    assert memory.tree.total_priority == pytest.approx(0.1**0.6 + 2 * 0.5**0.6)
    assert memory.tree.get_leaf(0.3)[2][1] == 1

    agent = with_table(DQNAgent("CartPole-v1", variant=5))
    agent.remember(STATE, 0, 1.25, NEXT, True)
    agent.replay()
    assert agent.MEMORY.tree.total_priority == pytest.approx(0.26**0.6) and not agent.memory


def test_typical_loop_runs_unchanged_learns_and_saves(capsys):
    agent = Typical("Signals-v0")
    agent.EPISODES, agent.epsilon_decay, agent.gamma = 80, 0.02, 0.1
    agent.run()
    assert np.mean(agent.scores[-20:]) > 4.5 and agent.episodes == list(range(80))
    assert f"average: {str(np.mean(agent.scores[-50:]))[:5]}" in capsys.readouterr().out
    assert Path("DDQN_Signals-v0_Dueling_Greedy.png").read_bytes()[1:4] == b"PNG"
    other = Typical("Signals-v0")
    other.load("final.h5")
    for model in (other.model, other.target_model, krp.load("final.h5").model):
        assert all(map(np.array_equal, model.get_weights(), agent.model.get_weights()))


def test_stock_run_punishes_failure_saves_at_full_length_and_tests(capsys):
    agent = DQNAgent("CartPole-v1")
    agent.model = table([0, 0], [0, 0], learning_rate=1e-4)
    agent.EPISODES, agent.env._max_episode_steps = 12, 18
    agent.run()
    ends = np.cumsum(agent.scores) - 1
    for score, end in zip(agent.scores, ends, strict=True):
        assert agent.memory[end][2::2] in [(-100, True)] + [(1, False)] * (score == 18)
    assert min(agent.scores) < 18 and Path(agent.Model_name).is_file()
    assert f"episode: 0/12, score: {agent.scores[0]}, e: 1.0, average:" in capsys.readouterr().out
    agent.test()
    assert capsys.readouterr().out.count("score:") == 12


def test_own_model_with_a_lambda_acts_learns_and_reloads():
    def build():
        doubled = keras.layers.Lambda(lambda x: 2 * x, output_shape=(2,))
        return keras.Sequential([table([1, 2], [3, 5]), doubled])

    agent = with_table()
    agent.model, agent.epsilon = build(), 0
    assert agent.act(STATE) == 1
    agent.remember(STATE, 0, 9.0, NEXT, True)
    agent.train_start = 1
    agent.replay()
    agent.save("saved model")
    assert agent.model(STATE)[0, 0] > 2
    other = with_table()
    other.model = build()
    other.load("saved model")
    assert weights_of(other).tolist() == weights_of(agent).tolist()


def test_env_speaks_the_old_api_and_is_seeded():
    first, second = (DQNAgent("CartPole-v1").env for _ in range(2))
    assert first.reset().tolist() == second.reset().tolist() != first.reset().tolist()
    assert len(first.step(0)) == 4 and first.gravity == 9.8
    assert first.render(mode="rgb_array").shape == (400, 600, 3)
    agent = DQNAgent(toy_envs.Match)
    agent.env = Signals()
    assert agent.env.reset().shape == (24,) and agent.env.length == 5
    agent.env = gymnasium.make("MountainCar-v0")
    agent.env._max_episode_steps = 1
    agent.env.reset()
    assert agent.env.step(0)[2] and agent.env.was_cut


def test_keon_updates_for_each_sample_or_once_and_uses_a_target_when_asked():
    def after_replay(variant, prepare=lambda agent: None):
        agent = keon.DQNAgent(4, 2, variant=variant)
        agent.model, agent.gamma = table([1, 2], [3, 5], learning_rate=0.5), 0.5
        prepare(agent)
        agent.memorize(STATE, 0, 2.5, NEXT, False)
        agent.remember(STATE, 0, 2.5, NEXT, False)
        loss = agent.replay(3)
        assert len(agent.memory) == 2 and agent.epsilon == 0.995
        return float(agent.model(STATE)[0, 0]), loss

    def with_target(agent):
        agent.update_target_model()
        agent.target_model.set_weights(table([0, 0], [50, 13]).get_weights())

    # The target is 5, and each update goes half way there.
    assert after_replay("dqn") == (4.5, pytest.approx((16 + 4 + 1) / 2 / 3))
    assert after_replay("dqn_batch") == pytest.approx((3, 8))
    assert after_replay("dqn_batch", with_target)[0] == pytest.approx(5)  # Towards 9.


def test_keon_subclass_builds_its_own_model_with_its_own_loss():
    class Mine(keon.DQNAgent):
        def _build_model(self):
            model = table([1, 2], [3, 5])
            model.compile(keras.optimizers.SGD(self.learning_rate), self._huber_loss)
            return model

    agent = Mine(4, 2)
    agent.learning_rate = 1.0
    agent.memorize(STATE, 1, 100, NEXT, True)
    agent.replay(1)
    assert agent.model(STATE).numpy().tolist() == [[1, 2.5]]
    agent.save("save/cartpole-dqn.h5")
    other = Mine(4, 2)
    other.load("save/cartpole-dqn.h5")
    assert other.target_model(STATE).numpy().tolist() == [[1, 2.5]]
    assert [w.shape for w in keon.DQNAgent(4, 2).model.weights[::2]] == [(4, 24), (24, 24), (24, 2)]


def test_keon_subclass_with_its_own_target_uses_it_and_it_starts_equal():
    class Mine(keon.DQNAgent):
        def update_target_model(self):
            self.target_model.set_weights(self.model.get_weights())

    agent = Mine(4, 2)
    agent.model, agent.target_model, agent.gamma = table([1, 2], [3, 5]), table([0, 0], [0, 0]), 1
    assert agent.target_model(NEXT).numpy().tolist() == [[3, 5]]
    agent.target_model.set_weights(table([0, 0], [0, 11]).get_weights())
    agent.memorize(STATE, 0, 0, NEXT, False)
    assert agent.replay(1) == (11 - 1) ** 2 / 2


@pytest.mark.parametrize("make", [DQNAgent, lambda: keon.DQNAgent(4, 2)])
def test_subclassed_model_with_no_config_and_a_weight_of_its_own_reloads(make):
    class Own(keras.Model):
        def __init__(self, anything):
            super().__init__()
            self.dense, self.shift = keras.layers.Dense(2), self.add_weight((2,), "uniform")

        def call(self, x):
            return self.dense(x) + self.shift

    saved, loaded = make(), make()
    saved.model, loaded.model = Own(object()), Own(object())
    saved.save("own.h5")
    loaded.load("own.h5")
    assert weights_of(loaded).tolist() == weights_of(saved).tolist()


def test_weights_that_were_set_outlast_a_change_of_dueling():
    agent = DQNAgent("CartPole-v1")
    agent.model.set_weights([np.ones_like(array) for array in agent.model.get_weights()])
    agent.dueling = False
    assert (weights_of(agent) == 1).all()


def test_env_with_an_api_of_its_own_gets_its_arguments():
    class Own(Signals):
        def reset(self, level):
            return level

        def step(self, action, flag):
            return action, flag, True

        def render(self, visualize=False):
            return visualize

    env = DQNAgent(Own).env
    assert (env.reset(3), env.step(1, flag=2), env.render(True)) == (3, (1, 2, True), True)


def test_a_loop_that_clears_its_memory_loses_no_update():
    agent = with_table()
    for reward in range(203):  # Enough for updates to be gathered.
        agent.remember(STATE, 0, reward, NEXT, True)
        agent.replay()
        assert len(pickle.loads(pickle.dumps(agent.memory))) == 1
        agent.memory.clear()
    assert agent.model.get_weights()[0][0, 0] == pytest.approx(202)


def test_only_the_tutorials_own_task_gets_their_longer_time_limit():
    agent = DQNAgent("MountainCar-v0")
    agent.env.reset()
    assert [agent.env.step(1)[2] for _ in range(200)].index(True) == 199


def test_loop_written_for_gymnasium_gets_its_api_and_the_inherited_loop_the_old_one():
    class Ported(DQNAgent):
        def begin(self):
            return self.env.reset()[0][None]

        def run(self):
            state, cut = self.begin(), False
            while not cut:
                after, reward, fell, cut, _ = self.env.step(0)
                self.remember(state, 0, reward, after[None], fell or cut)

    agent = with_table(Ported("CartPole-v1", variant=3))
    agent.env, agent.EPISODES = gymnasium.make("CartPole-v1", max_episode_steps=3), 1
    agent.run()
    assert [(step[0].shape, step[4]) for step in agent.memory] == [((1, 4), False)] * 3
    DQNAgent.run(agent)
    assert agent.scores == [3]


def test_old_env_behind_gymnasiums_make_runs_with_its_time_limit():
    class Yard(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 1, (4,)), Signals.action_space

        def reset(self):
            return np.zeros(4, np.float32)

        def step(self, action):
            return np.zeros(4, np.float32), 1.0, False, {}

    agent = with_table()
    spec = gymnasium.envs.registration.EnvSpec("Yard-v0", Yard, max_episode_steps=6)
    agent.env, agent.EPISODES = gymnasium.make(spec), 2
    agent.run()
    assert agent.scores == [6, 6] and not any(step[4] for step in agent.memory)


def test_kept_act_builds_no_dataset_and_prints_no_bar(capsys, monkeypatch):
    class Mine(DQNAgent):
        def act(self, state):
            return int(self.model.predict(state).argmax())

    monkeypatch.setattr(keras.callbacks.CallbackList, "__init__", None)  # As Keras's loop has one.
    assert with_table(Mine()).act(STATE) == 1 and not capsys.readouterr().out


@pytest.mark.parametrize("has_lambdas", [False, True])
def test_kept_load_reads_what_the_kept_save_wrote(has_lambdas):
    class Mine(DQNAgent):
        def save(self, name):
            self.model.save(name)

        def load(self, name):
            self.model = keras.models.load_model(name)

    agent, layers, ops = Mine("CartPole-v1"), keras.layers, keras.ops
    hidden = layers.Dense(3)(states := keras.Input((4,)))
    q = layers.Dense(2)(hidden)
    if has_lambdas:
        value = layers.Lambda(lambda s: s[:, :1], output_shape=(1,))(layers.Dense(1)(hidden))
        centred = layers.Lambda(lambda a: a - (a[:, :1] + a[:, 1:]) / 2, output_shape=(2,))(q)
        q = layers.Add()([value, centred])
    agent.model = keras.Model(states, q)
    agent.model.compile(keras.optimizers.SGD(0.25), "mse")
    before = ops.convert_to_numpy(agent.model(STATE))
    agent.save("own.h5")
    agent.load("own.h5")
    np.testing.assert_allclose(agent.model(STATE), before, atol=1e-6)
    assert float(agent.model.optimizer.learning_rate) == 0.25


@pytest.mark.parametrize("name", ["save/cartpole-dqn.h5", "weights", "new.weights.h5"])
def test_kept_calls_on_weights_take_any_name(name):
    saved, loaded = keon.DQNAgent(4, 2), keon.DQNAgent(4, 2)
    saved.model.save_weights(name)
    loaded.model.load_weights(name)
    assert weights_of(loaded).tolist() == weights_of(saved).tolist()


def test_image_tutorial_learns_from_stacks_of_rendered_frames():
    class Small(DQNAgent):
        ROWS, COLS = 32, 48

    agent = Small("CartPole-v1", variant=6)
    agent.EPISODES, agent.batch_size, before = 1, 4, weights_of(agent)
    agent.run()
    state, _, _, following, _ = agent.MEMORY[-1]
    assert state.shape == (1, 4, 32, 48) and set(np.unique(state)) == {0, 1}
    assert (following[0, 1:] == state[0, :3]).all() and (state[0, 0] != state[0, 3]).any()
    assert len(agent.MEMORY) == agent.scores[0] and (weights_of(agent) != before).any()
    assert OurModel((4, 160, 240), 2).layers[-4].kernel.shape == (64 * 23 * 36, 512)
