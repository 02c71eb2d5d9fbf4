"""SARSA, CEM and NAF, and the helpers and bases for agents of a user's own."""

import copy

import keras
import numpy as np
import pytest
import toy_envs
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.compat.rl import memory, policy, random, util
from keras_rl_parallel.compat.rl.agents import CEMAgent, DQNAgent, NAFAgent, SARSAAgent
from keras_rl_parallel.compat.rl.agents._naf import advantage
from keras_rl_parallel.compat.rl.agents.dqn import AbstractDQNAgent, mean_q


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def linear(inputs=2, outputs=2, activation=None):
    dense = layers.Dense(outputs, activation, use_bias=False)
    return keras.Sequential([keras.Input((1, inputs)), layers.Flatten(), dense])


class TwoSteps:
    """From state 0 to state 1, and then to the end. It pays 1 and then 10."""

    def __init__(self, is_cut):
        self.is_cut = is_cut

    def reset(self):
        self.place = 0
        return np.eye(3)[0]

    def step(self, action):
        self.place += 1
        is_over = self.place == 2
        info = {"TimeLimit.truncated": is_over and self.is_cut}
        return np.eye(3)[self.place], 10.0 if is_over else 1.0, is_over, info


class Worst(policy.Policy):
    def select_action(self, q_values):
        return int(q_values.argmin())


@pytest.mark.parametrize(("is_cut", "last_target"), [(False, 10), (True, 10 + 0.5 * 6)])
def test_sarsa_learns_by_the_action_that_it_takes_next(is_cut, last_target):
    model = linear(3)
    model.set_weights([np.array([[1, 2], [8, 4], [6, 7]])])
    agent = SARSAAgent(model, 2, policy=Worst(), gamma=0.5, nb_steps_warmup=0)
    agent.compile(keras.optimizers.SGD(1.0), metrics=["mae"])
    agent.fit(TwoSteps(is_cut), 2, verbose=0)
    assert model.get_weights()[0].tolist() == [[1 + 0.5 * 4, 2], [8, last_target], [6, 7]]
    assert agent.metrics_names == ["loss", "mae", "mean_q"]


def test_sarsa_learns_a_task_and_its_weights_reload():
    agent, other = (SARSAAgent(linear(), 2, gamma=0.1) for _ in range(2))
    for each in (agent, other):
        each.compile(keras.optimizers.Adam(0.05))
    agent.fit(toy_envs.Match(), 400, verbose=0)
    agent.save_weights("sarsa.h5f")
    other.load_weights("sarsa.h5f")
    assert other.test(toy_envs.Match(), 4, verbose=0).history["episode_reward"] == [5] * 4


def test_update_that_is_not_finite_changes_nothing():
    agent = SARSAAgent(model := linear(3), 2, nb_steps_warmup=0)
    model.set_weights([before := np.array([[1, 1], [1e30, 1e30], [0, 0]], "float32")])
    agent.compile("sgd")
    with pytest.raises(krp.DivergenceError):
        agent.fit(TwoSteps(False), 2, verbose=0)
    assert (model.get_weights()[0] == before).all()


def test_cem_refits_to_the_best_episodes_and_ends_on_the_best_weights():
    episodes = memory.EpisodeParameterMemory(100, window_length=1)
    settings = {"batch_size": 40, "nb_steps_warmup": 100, "train_interval": 40, "elite_frac": 0.2}
    agent = CEMAgent(model := linear(), 2, episodes, **settings)
    agent.compile()
    history = agent.fit(toy_envs.Match(), 2000, verbose=0).history["episode_reward"]
    assert list(episodes.total_rewards) == history[-100:]
    assert np.mean(history[-40:]) > np.mean(history[:40]) + 1
    assert model.get_weights()[0].ravel().tolist() == agent.best_seen[1].tolist()
    assert agent.test(toy_envs.Match(), 4, verbose=0).history["episode_reward"] == [5] * 4


def test_cem_samples_from_probabilities_as_they_are():
    model = linear(activation="softmax")
    model.set_weights([np.log([[0.95, 0.05], [1, 1]])])
    agent = CEMAgent(model, 2, memory.EpisodeParameterMemory(9, window_length=1))
    actions = [agent.select_action([np.array([1.0, 0])], stochastic=True) for _ in range(1000)]
    assert np.mean(actions) == pytest.approx(0.05, abs=0.03)


def test_advantage_is_the_quadratic_form_of_its_metric():
    entries, best, action = (np.random.randn(4, n).astype("float32") for n in (6, 3, 3))
    expected = []
    for row, offset in zip(entries, action - best, strict=True):
        factor = np.zeros((3, 3))
        factor[np.tril_indices(3)] = row
        np.fill_diagonal(factor, np.exp(factor.diagonal()))
        expected.append([-0.5 * offset @ factor @ factor.T @ offset])
    np.testing.assert_allclose(advantage(entries, best, action, "full"), expected, 1e-5)
    diagonal = -0.5 * (entries[:, :3] * (action - best) ** 2).sum(1, keepdims=True)
    np.testing.assert_allclose(advantage(entries[:, :3], best, action, "diag"), diagonal, 1e-5)


class Mirror:
    """One step, whose best action is half of the observation."""

    def reset(self):
        self.goal = np.random.uniform(-1, 1, 1)
        return self.goal

    def step(self, action):
        return self.goal, 1 - float((action[0] - self.goal[0] / 2) ** 2), True, {}


def naf(entries=1, **settings):
    def with_bias(inputs, outputs):
        given = layers.Flatten()(inputs[-1])
        return keras.Model(inputs if inputs[1:] else inputs[0], layers.Dense(outputs)(given))

    value, best = (with_bias([keras.Input((1, 1))], 1) for _ in range(2))
    metric = with_bias([keras.Input((1,)), keras.Input((1, 1))], entries)
    steps, noise = memory.SequentialMemory(500, window_length=1), random.GaussianWhiteNoiseProcess()
    agent = NAFAgent(value, metric, best, noise, nb_actions=1, memory=steps, **settings)
    agent.compile(keras.optimizers.Adam(0.03))
    return agent


@pytest.mark.parametrize("cadence", [0.1, 20])
def test_naf_finds_the_best_action_and_its_value_and_reloads(cadence):
    agent, other = (naf(nb_steps_warmup=20, target_model_update=cadence) for _ in range(2))
    agent.fit(Mirror(), 400, verbose=0)
    state = np.full((1, 1, 1), 0.8)
    assert agent.target_V_model.predict(state)[0, 0] == pytest.approx(1, abs=0.05)
    agent.save_weights("naf.h5f")
    other.load_weights("naf.h5f")
    assert other.select_action(state[0])[0] == pytest.approx(0.4, abs=0.03)
    assert other.target_V_model.predict(state) == agent.V_model.predict(state)


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"L_model's output shape to be \(None, 1\)"):
        naf(entries=2)
    with pytest.raises(TypeError, match="EpisodeParameterMemory"):
        CEMAgent(linear(), 2, memory.SequentialMemory(9, window_length=1))
    with pytest.raises(ValueError, match=r"\(None, 3\), a Q-value"):
        SARSAAgent(linear(), 3)


def test_agent_of_a_users_own_is_built_from_the_bases_and_the_helpers():
    class Steps(memory.Memory):
        def __init__(self):
            super().__init__(window_length=1)
            self.steps = memory.RingBuffer(50)

        def append(self, observation, action, reward, terminal, training=True):
            super().append(observation, action, reward, terminal, training)
            self.steps.append(([observation], action, reward))

        def sample(self, batch_size, batch_idxs=None):
            return [self.steps[n] for n in memory.sample_batch_indexes(0, len(self.steps), 8)]

    class Bandit(AbstractDQNAgent):
        def compile(self, optimizer):
            self.model = krp.accelerate(linear())
            self.target = util.clone_model(self.model)
            updates = util.get_soft_target_model_updates(self.target, self.model, 0.2)
            optimizer = util.AdditionalUpdatesOptimizer(optimizer, updates)
            self.model.compile(optimizer, lambda y, q: util.huber_loss(y, q, 1.0), metrics=[mean_q])
            self.compiled = True

        def forward(self, observation):
            q = self.compute_q_values(self.memory.get_recent_state(observation))
            self.taken = observation, np.random.randint(2) if self.training else q.argmax()
            return self.taken[1]

        def backward(self, reward, terminal):
            self.memory.append(*self.taken, reward, terminal)
            states, actions, rewards = map(np.array, zip(*self.memory.sample(8), strict=True))
            q = self.compute_batch_q_values(states)
            q[range(8), actions] = rewards
            return self.model.train_on_batch(states, q)

    agent = Bandit(2, Steps())
    agent.compile(keras.optimizers.Adam(0.05))
    agent.fit(toy_envs.Match(), 200, verbose=0)
    np.testing.assert_allclose(agent.target.get_weights(), agent.model.get_weights(), atol=0.2)
    assert agent.test(toy_envs.Match(), 2, verbose=0).history["episode_reward"] == [5, 5]
    assert copy.deepcopy(agent.memory.steps).maxlen == 50 and issubclass(DQNAgent, AbstractDQNAgent)


def test_normalizer_follows_what_it_has_seen():
    normalizer = util.WhiteningNormalizer((2,))
    normalizer.update(np.array([[1, 5], [3, 5]]))
    np.testing.assert_allclose(normalizer.normalize(np.array([4, 5.01])), [2, 1], 1e-4)
    np.testing.assert_allclose(normalizer.denormalize(np.array([2, 1])), [4, 5.01], 1e-4)
