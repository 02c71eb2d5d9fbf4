import json
import math
from pathlib import Path

import gymnasium
import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from helpers import weights_of
from keras import layers
from keras_rl_agents import ddpg, dqn

from keras_rl_parallel.compat.rl import callbacks, policy, processors, random
from keras_rl_parallel.compat.rl.agents import DQNAgent
from keras_rl_parallel.compat.rl.core import Processor
from keras_rl_parallel.compat.rl.memory import SequentialMemory


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


class Counter:
    """Old API: shows 1, 2, 3, ... and ends after three steps."""

    def reset(self):
        self.count = 1
        return np.array([1.0])

    def step(self, action):
        self.count += 1
        return np.array([float(self.count)]), 1.0, self.count == 4, {"cost": 2, "name": "x"}


def one_transition(agent, first, second, reward):
    agent.training, agent.step = True, 0
    agent.forward(np.array(first))
    assert np.isnan(agent.backward(reward, terminal=False)).all()
    agent.step = 7
    agent.forward(np.array(second))
    return agent.backward(0, terminal=False)


@pytest.mark.parametrize(
    ("options", "error", "moved"),
    [({}, 4.5, 4.5), ({"enable_double_dqn": True}, 3.5, 3.5), ({"delta_range": (-1, 1)}, 4.5, 1)],
)
def test_dqn_update_by_hand(options, error, moved):
    options = {
        "gamma": 0.5,
        "target_model_update": 0.25,
        "policy": policy.GreedyQPolicy(),
    } | options
    agent = dqn(optimizer=keras.optimizers.SGD(1.0), **options)
    agent.model.set_weights([np.array([[1, 0], [3, 5]])])
    agent.target_model.set_weights([np.array([[0, 0], [9, 7]])])
    metrics = one_transition(agent, [1, 0], [0, 1], reward=1)
    assert agent.metrics_names == ["loss", "mae", "mean_q"]
    assert metrics == pytest.approx([moved * (error - moved / 2), error / 2, 1])
    assert agent.compute_q_values([[1, 0]]) == pytest.approx([1 + moved, 0])
    assert agent.target_model.get_weights()[0][0, 0] == pytest.approx((1 + moved) / 4)


@pytest.mark.parametrize(("warmup", "actor"), [(0, 5 + 0.1 * 3.125), (100, 5)])
def test_ddpg_update_by_hand_with_the_action_first_and_unclipped(warmup, actor):
    optimizers = [keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.05)]
    warmups = {"nb_steps_warmup_critic": 0, "nb_steps_warmup_actor": warmup}
    agent = ddpg(optimizers, gamma=0.5, target_model_update=1000, **warmups)
    agent.actor.set_weights([np.array([[5]])])
    agent.critic.set_weights([np.array([[2], [1]])])
    agent.update_target_models_hard()
    # Q is 11, and its target 4.5 + 0.5 * 22. The action's weight then gains 0.05 * 4.5 * 5.
    assert one_transition(agent, [1], [2], reward=4.5) == pytest.approx([4.5**2 / 2, 11])
    assert agent.critic.get_weights()[0].ravel() == pytest.approx([3.125, 1.225])
    assert agent.select_action([[1]]) == pytest.approx([actor])
    assert agent.target_critic.get_weights()[0].ravel().tolist() == [2, 1]


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="It is about the CPU.")
def test_a_model_that_the_native_learner_cannot_run_trains_and_names_its_layer():
    model = keras.Sequential([keras.Input((2, 1)), layers.GRU(3), layers.Dense(2)])
    memory, before = SequentialMemory(50, window_length=2), model.get_weights()[-1]
    agent = DQNAgent(model, nb_actions=2, memory=memory, nb_steps_warmup=8, batch_size=4)
    with pytest.warns(UserWarning, match="trains in TensorFlow.* in its GRU layer"):
        agent.compile(keras.optimizers.SGD(0.1))
        agent.fit(Counter(), 12, verbose=0)
    assert (model.get_weights()[-1] != before).any()


def test_windows_history_logs_and_time_limits():
    class Told(callbacks.Callback):
        def on_step_end(self, step, logs):
            steps.append((step, logs["reward"], logs["info"], self.model, self.env))

    agent, env, steps = dqn((2, 1)), Counter(), []
    history = agent.fit(env, 7, callbacks=[Told()], verbose=0).history
    assert history == {"episode_reward": [3, 3], "nb_episode_steps": [3, 3], "nb_steps": [3, 6]}
    assert steps[4] == (1, 1, {"cost": 2}, agent, env) and agent.memory.nb_entries == 9
    stored = agent.memory.sample(4, batch_idxs=[0, 1, 2, 3])
    assert [
        (np.ravel(e.state0).tolist(), np.ravel(e.state1).tolist(), e.terminal1) for e in stored
    ] == [
        ([0, 1], [1, 2], False),
        ([1, 2], [2, 3], False),
        ([2, 3], [3, 4], True),
        ([0, 1], [1, 2], False),
    ]
    agent.fit(env, 1, action_repetition=2, nb_max_episode_steps=1, callbacks=[Told()], verbose=0)
    last = agent.memory.sample(1, [-1])[0]
    assert (np.ravel(last.state1).tolist(), last.reward, last.terminal1) == ([1, 3], 2, False)
    assert steps[-1][2] == {"cost": 4} and agent.step == 1
    assert agent.test(env, 2, verbose=0).history == {"episode_reward": [3, 3], "nb_steps": [3, 3]}
    assert agent.memory.nb_entries == 11


def test_memory_interval_keeps_true_neighbours():
    agent = dqn((1, 1), memory_interval=2)
    agent.fit(Counter(), 12, verbose=0)
    steps = agent.memory.sample(30)
    assert {float(e.state1[0][0] - e.state0[0][0]) for e in steps} == {1}


def test_learns_with_own_processor_annealing_and_the_stock_callbacks(capsys):
    class Scaled(Processor):
        metrics_names, metrics = ["seven"], [7]

        def process_observation(self, observation):
            return (100 * observation).astype(np.uint8)

        def process_state_batch(self, batch):
            assert batch.dtype == np.uint8 and batch.shape[1:] == (1, 2)
            return batch / 100

    annealed = policy.LinearAnnealedPolicy(policy.EpsGreedyQPolicy(), "eps", 1, 0.1, 0, 100)
    agent = dqn(policy=annealed, processor=Scaled(), gamma=0.1, target_model_update=10)
    epochs = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.append(epoch))
    files = [
        callbacks.FileLogger("log.json"),
        callbacks.ModelIntervalCheckpoint("w{step}.h5f", 150),
    ]
    board = keras.callbacks.TensorBoard("board", write_graph=True, update_freq="batch")
    seen, boards = [], [keras.callbacks.CSVLogger("log.csv"), board]
    agent.fit(toy_envs.Match(), 300, callbacks=[*files, *boards, epochs], log_interval=150)
    assert agent.test(toy_envs.Match(), 3).history["episode_reward"] == [5] * 3
    log = json.loads(Path("log.json").read_text())
    assert log["episode"] == seen == list(range(60)) and math.isnan(log["loss"][0])
    assert (log["mean_eps"][-1], log["seven"][-1]) == pytest.approx((0.1, 7))
    assert Path("w150.h5f").is_file() and Path("w300.h5f").is_file()
    assert len(Path("log.csv").read_text().split()) == 61
    printed = capsys.readouterr().out
    assert "150/300: 30 episodes" in printed and "Episode 1: reward: 5.000, steps: 5" in printed


def test_ctrl_c_returns_the_history_so_far(capsys):
    class Interrupt(callbacks.Callback):
        def on_episode_begin(self, episode, logs):
            if episode == 2:
                raise KeyboardInterrupt

        def on_train_end(self, logs):
            self.logs = logs

    history = dqn((1, 1)).fit(Counter(), 100, callbacks=[told := Interrupt()], verbose=2)
    assert history.history["nb_steps"] == [3, 6] and told.logs == {"did_abort": True}
    assert "6/100: episode: 2, episode steps: 3" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "centre"), [("avg", 3), ("max", 4), ("naive", 0)])
def test_dueling_rewrite(kind, centre):
    agent = dqn(enable_dueling_network=True, dueling_type=kind)
    agent.model.set_weights([np.array([[10, 2, 4], [0, 0, 0]]), np.zeros(3)])
    assert agent.compute_q_values([[1, 0]]).tolist() == [12 - centre, 14 - centre]
    assert agent.model(np.array([[[1, 0]], [[0, 0]]]))[0].numpy().tolist() == [
        12 - centre,
        14 - centre,
    ]


@pytest.mark.parametrize("actors", [{}, {"actors": 0, "run_dir": None}])
def test_several_inputs(actors):
    space = gymnasium.spaces.Tuple([gymnasium.spaces.Box(0, 1, (n,)) for n in (2, 3)])
    inputs = [keras.Input((2, 2)), keras.Input((2, 3))]
    model = keras.Model(inputs, layers.Dense(2)(layers.Flatten()(layers.Concatenate()(inputs))))
    memory, processor = SequentialMemory(50, window_length=2), processors.MultiInputProcessor(2)
    agent = DQNAgent(model, nb_actions=2, memory=memory, processor=processor, nb_steps_warmup=3)
    agent.compile("adam")
    before = weights_of(agent)
    agent.fit(toy_envs.Sampled(space), 12, verbose=0, **actors)
    assert (weights_of(agent) != before).any()
    window = memory.sample(1)[0].state1
    expected = model([np.array([[o[part] for o in window]]) for part in (0, 1)])
    np.testing.assert_allclose(agent.compute_batch_q_values([window]), expected, 1e-5)


def test_whitening_standardizes_by_all_it_has_seen():
    whitening = processors.WhiteningNormalizerProcessor()
    whitening.process_state_batch(np.array([[[0.0, 5]]]))
    assert whitening.process_state_batch(np.array([[[4.0, 5]]])).tolist() == [[[1, 0]]]


def test_policies_and_noise_have_their_distributions():
    def share_of_best(chooser):
        return np.mean([chooser.select_action(q_values=np.array([0, 1.0])) for _ in range(4000)])

    soft = 1 / (1 + math.exp(-2))
    assert share_of_best(policy.EpsGreedyQPolicy(0.4)) == pytest.approx(0.8, abs=0.03)
    assert share_of_best(policy.BoltzmannQPolicy(0.5)) == pytest.approx(soft, abs=0.03)
    assert share_of_best(policy.BoltzmannQPolicy(clip=(-1, 0))) == pytest.approx(0.5, abs=0.03)
    both = policy.MaxBoltzmannQPolicy(0.5, 0.5)
    assert share_of_best(both) == pytest.approx((1 + soft) / 2, abs=0.03)
    assert 0.99 < share_of_best(gumbel := policy.BoltzmannGumbelQPolicy()) < 1
    assert gumbel.action_counts.sum() == 4002
    assert policy.SoftmaxPolicy().select_action(3, [0, 0, 1]) == 2

    white = random.GaussianWhiteNoiseProcess(2, 1, sigma_min=0.5, n_steps_annealing=2, size=9999)
    assert [white.sample().std() for _ in range(4)] == pytest.approx([1, 0.75, 0.5, 0.5], abs=0.03)
    drifting = random.OrnsteinUhlenbeckProcess(theta=2, mu=1, sigma=3, dt=0.25, size=9999)
    before = drifting.x_prev
    kicks = drifting.sample() - before - 0.5 * (1 - before)
    assert (before.std(), kicks.mean(), kicks.std()) == pytest.approx((3, 0, 1.5), abs=0.08)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"visualize": True}, "visualize=True` needs the env in this process"),
        ({"callbacks": [callbacks.ModelIntervalCheckpoint("{reward}.h5", 5)]}, "{reward} in"),
        ({"action_repetition": 0}, "at least 1"),
    ],
)
def test_what_actors_cannot_do_is_refused_first(arguments, message):
    with pytest.raises(ValueError, match=message):
        dqn().fit(toy_envs.Match(), 10, actors=2, **arguments)
    assert not Path("runs").exists()


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"\(None, 3\).*\(None, 2\)"):
        dqn(nb_actions=3)
    with pytest.raises(ValueError, match="target_model_update"):
        dqn(target_model_update=-1)
    with pytest.raises(ValueError, match=r"shape \(1, 1, 2\).*\(1, 1, 4\)"):
        dqn().fit(gymnasium.make("CartPole-v1"), 5, verbose=0)
    agent = dqn()
    agent.compile("adam", metrics=["accuracy"])
    assert len(one_transition(agent, [1, 0], [0, 1], reward=1)) == 3

    class Curriculum(callbacks.Callback):
        def on_train_begin(self, logs):
            self.env.level = 2

    with pytest.raises(AttributeError, match="`level`, which needs the env in this process"):
        agent.fit(toy_envs.Match(), 10, actors=2, callbacks=[Curriculum()])
    with pytest.raises(RuntimeError, match="compile"):
        DQNAgent(agent.model, nb_actions=2, memory=agent.memory).fit(Counter(), 1)


def test_one_element_array_in_info_reaches_step_hooks():
    class Shop(Counter):
        def step(self, action):
            return *super().step(action)[:-1], {"cash": np.array([7.0]), "stock": np.ones(2)}

    class Told(callbacks.Callback):
        def on_step_end(self, step, logs):
            infos.append(logs["info"])

    infos = []
    dqn((1, 1)).fit(Shop(), 1, action_repetition=2, callbacks=[Told()], verbose=0)
    assert infos == [{"cash": np.array([14.0])}]


@pytest.mark.parametrize("actors", [{}, {"actors": 0, "run_dir": None}])
def test_subclass_of_a_logger_may_replace_its_hooks_and_read_its_lists(actors):
    class Quiet(callbacks.TrainEpisodeLogger):
        def on_train_begin(self, logs):
            self.seen = []

        def on_episode_end(self, episode, logs):
            assert len(self.metrics[episode][0]) == len(self.metrics_names)
            self.seen.append((self.rewards[episode], np.ravel(self.observations[episode]).tolist()))

    class Interval(callbacks.TrainIntervalLogger):
        def on_train_begin(self, logs):
            pass

    quiet, interval = Quiet(), Interval(100)
    dqn((1, 1)).fit(Counter(), 7, callbacks=[quiet, interval], verbose=0, **actors)
    assert quiet.seen == [([1, 1, 1], [2, 3, 4])] * 2 and (quiet.step, interval.step) == (7, 7)


@pytest.mark.parametrize(("layer", "gates"), [(layers.LSTM, 4), (layers.GRU, 3)])
def test_weights_of_a_cudnn_layer_load_into_the_plain_one(layer, gates):
    model = keras.Sequential([keras.Input((5, 3)), layer(2), layers.Dense(2)])
    agent = DQNAgent(model, nb_actions=2, memory=SequentialMemory(9, window_length=5))
    agent.compile("adam")
    width = 2 * gates
    blocks = {"kernel": (3, 2), "recurrent_kernel": (2, 2)}
    stored = {
        name: np.tile(np.arange(math.prod(shape)).reshape(shape), gates)
        for name, shape in blocks.items()
    }
    stored["bias"] = np.repeat([1, 10], width)
    with h5py.File("old.h5f", "w") as file:
        file.attrs["layer_names"] = ["cu_dnn_1", "dense_1"]
        dense = {"kernel": np.ones((2, 2)), "bias": np.ones(2)}
        for name, arrays in (("cu_dnn_1", stored), ("dense_1", dense)):
            file.create_group(name).attrs["weight_names"] = list(arrays)
            file[name].update(arrays)
    agent.load_weights("old.h5f")
    kernel, recurrent, bias = model.get_weights()[:3]
    assert kernel.tolist() == np.tile([[0, 3], [1, 4], [2, 5]], gates).tolist()
    assert recurrent.tolist() == np.tile([[0, 2], [1, 3]], gates).tolist()
    assert bias.tolist() == ([11] * width if gates == 4 else [[1] * width, [10] * width])
