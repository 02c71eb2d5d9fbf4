import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from helpers import QUIET, block_graph, replicas, run_block, small_agent, spaces_of, weights_of

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.algorithms import averaging
from keras_rl_parallel.algorithms.d3qn import D3QNUpdate, dueling_head, huber_loss, td_target
from keras_rl_parallel.learner import function_cache, gradient_step
from keras_rl_parallel.learner.devices import Placement
from keras_rl_parallel.learner.gradient_step import Update
from keras_rl_parallel.learner.keras_learner import Task
from keras_rl_parallel.learner.replica import current_replica
from keras_rl_parallel.learner.tensorflow_learner import TensorFlowLearner
from keras_rl_parallel.networks.validation import bind
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.storage import Transitions

PAIR = spaces_of((2,))


def test_plain_target_takes_the_best_next_value_and_stops_at_terminals():
    next_q = tf.constant([[4.0, 10.0], [50.0, 60.0]])
    target = td_target(tf.constant([1.0, 2.0]), tf.constant([0.5, 0.0]), next_q)
    np.testing.assert_allclose(target, [1 + 0.5 * 10, 2])


def test_double_target_values_the_online_networks_choice():
    next_q, online = tf.constant([[4.0, 10.0]]), tf.constant([[99.0, 0.0]])
    np.testing.assert_allclose(td_target(1.0, 0.5, next_q, online), [1 + 0.5 * 4])


def test_huber_loss_is_square_near_zero_and_linear_beyond():
    np.testing.assert_allclose(huber_loss(tf.constant([0.5, -1.0, -3.0])), [0.125, 0.5, 2.5])


def test_dueling_head_centres_advantages_within_each_sample():
    features = keras.Input((4,))
    model = keras.Model(features, dueling_head(features, 3))
    model.get_layer("value_and_advantages").set_weights([np.eye(4), np.zeros(4)])
    q = model(np.array([[10.0, 1, 2, 6], [0, 30, 30, 30]]))
    np.testing.assert_allclose(q, [[10 - 2, 10 - 1, 10 + 3], [0, 0, 0]], atol=1e-5)
    assert len(model.trainable_weights) == 2


def table_learner(online, target, count=1, batch_size=2, **settings):
    """With one-hot observations, this network's kernel is a table of Q-values."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    plain = {"optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": None, "loss": "huber"}
    plain |= {"average_weights": False, "weight_decay": 0}
    config = krp.D3QNConfig(**{**plain, **settings})
    update = D3QNUpdate(bind(model, PAIR.observation), config, seed=0)
    strategy = Placement(strategy=replicas(count)).strategy
    learner = TensorFlowLearner(Task(update, PAIR, batch_size), strategy)
    learner.load_weights(np.array([online, target], np.float32).ravel())
    return learner


def run(learner, state, action, reward, discount, next_state, weights=None, repeats=1, masked=None):
    def block(values, dtype=np.float32):
        return np.array([values] * repeats, dtype)

    one_hot = np.eye(2)
    steps = Transitions(
        block(one_hot[state]),
        block(action, np.int32),
        block(reward),
        block(discount),
        block(one_hot[next_state]),
        masked and block(masked, bool),
    )
    output = run_block(learner, Sample(steps, block(weights or [1] * len(state)), block(state), 0))
    online, target = output.weights.reshape(-1, 2, 2)[:2]
    return output, online, target


@pytest.mark.parametrize("count", [1, 2])
def test_one_update_worked_by_hand(count):
    learner = table_learner([[1, 2], [5, 3]], [[0, 0], [4, 8]], count, reward_scale=2.0)
    output, online, target = run(learner, [0, 1], [0, 1], [1, 1.25], [0.5, 0], [1, 0], [1, 0.5])
    # Targets: 2 + 0.5 * 4, as the online network prefers action 0; and 2.5.
    np.testing.assert_allclose(output.outputs["td_error"][0], [4 - 1, 2.5 - 3])
    assert output.metric_sums == pytest.approx({"loss": (2.5 + 0.5 * 0.125) / 2, "q": (1 + 3) / 2})
    # Each value moves by its clipped error, times its weight, over the batch size.
    np.testing.assert_allclose(online, [[1 + 1 / 2, 2], [5, 3 - 0.5 * 0.5 / 2]])
    np.testing.assert_allclose(target, [[0, 0], [4, 8]])


@pytest.mark.parametrize("most_joined", [0, 100])
def test_squared_loss_and_weight_decay_worked_by_hand(most_joined, monkeypatch):
    monkeypatch.setattr(gradient_step, "_MOST_WEIGHTS_TO_JOIN", most_joined)
    settings = {"loss": "squared", "learning_rate": 0.5, "weight_decay": 0.2}
    learner = table_learner([[10, 20], [50, 30]], np.zeros((2, 2)), **settings)
    output, online, _ = run(learner, [0, 1], [0, 0], [18, 50], [0, 0], [0, 0])
    # Every weight loses a tenth. The first also gains the rate times its error over the batch size.
    np.testing.assert_allclose(online, [[9 + 0.5 * 8 / 2, 18], [45, 27]])
    np.testing.assert_allclose(output.outputs["gap"][0], [20 - 10, 0])


@pytest.mark.parametrize(("most_weights", "lag"), [(100, 199), (0, 192)])
def test_the_policy_is_the_average_of_recent_weights(most_weights, lag, monkeypatch):
    monkeypatch.setattr(averaging, "_MOST_WEIGHTS_TO_AVERAGE_ALWAYS", most_weights)
    learner = table_learner(np.zeros((2, 2)), np.zeros((2, 2)), average_weights=True)
    learner.start_at(8000)
    for _ in range(8):  # Q rises by 1 at each update.
        run(learner, [0, 0], [0, 0], [1e6, 1e6], [0, 0], [0, 0], repeats=256)
    average, _, online = learner.weights()[::4]
    assert (online, online - average) == pytest.approx((2048, lag), abs=0.1)


@pytest.mark.parametrize("double", [True, False])
def test_target_never_values_a_masked_action(double):
    learner = table_learner([[0, 0], [3, 5]], [[0, 0], [4, 8]], double=double)
    output, _, _ = run(learner, [0, 0], [0, 0], [0, 0], [0.5, 0.5], [1, 1], masked=[[0, 1], [0, 0]])
    np.testing.assert_allclose(output.outputs["td_error"][0], [2, 4])


def test_without_double_the_target_network_chooses():
    learner = table_learner([[1, 2], [5, 3]], [[0, 0], [4, 8]], double=False)
    output, _, _ = run(learner, [0, 0], [0, 1], [0, 0], [0.5, 0.5], [1, 1])
    np.testing.assert_allclose(output.outputs["td_error"][0], [4 - 1, 4 - 2])


@pytest.mark.parametrize(
    "clipping",
    [
        lambda: {"max_grad_norm": 0.1},
        lambda: {"optimizer": keras.optimizers.SGD(1.0, global_clipnorm=0.1)},
    ],
    ids=["ours", "the optimizer's"],
)
def test_clipping_acts_on_the_summed_gradient(clipping):
    learner = table_learner(np.zeros((2, 2)), np.zeros((2, 2)), count=2, **clipping())
    _, online, _ = run(learner, [0, 1], [0, 0], [0.6, 0.8], [0, 0], [0, 0])
    # The replicas' steps, 0.3 and 0.4, have a joint norm of 0.5.
    np.testing.assert_allclose(online, [[0.06, 0], [0.08, 0]], rtol=1e-5)


def test_target_is_copied_on_its_interval_within_and_across_blocks():
    learner = table_learner(np.zeros((2, 2)), np.zeros((2, 2)), target_update_interval=3)
    climb = ([0, 0], [0, 0], [99, 99], [0, 0], [0, 0])  # Q rises by 1 at each update.
    seen = [run(learner, *climb, repeats=repeats)[1:] for repeats in (2, 2, 4)]
    assert [(online[0, 0], target[0, 0]) for online, target in seen] == [(2, 0), (4, 3), (8, 6)]


def test_tau_alone_blends_at_every_update():
    learner = table_learner(np.zeros((2, 2)), np.zeros((2, 2)), tau=0.5)
    _, _, target = run(learner, [0, 0], [0, 0], [99, 99], [0, 0], [0, 0], repeats=2)
    assert target[0, 0] == 0.5 + 0.5 * (2 - 0.5)


def test_learning_rate_schedule_goes_on_from_an_earlier_run():
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([10], [1.0, 0.25])
    learner = table_learner(np.zeros((2, 2)), np.zeros((2, 2)), learning_rate=schedule)
    learner.start_at(10)
    _, online, _ = run(learner, [0, 0], [0, 0], [99, 99], [0, 0], [0, 0], repeats=3)
    assert online[0, 0] == 1 + 0.25 + 0.25


def test_each_replica_gets_its_own_part_of_the_batch():
    usual = table_learner(np.zeros((2, 2)), np.zeros((2, 2))).update

    class TellsReplica(Update):
        metrics, trained, targets, gradient_steps = ("q",), usual.trained, usual.targets, ()

        def __call__(self, batch, number):
            told = batch.transitions.reward + 100 * tf.cast(current_replica().number, tf.float32)
            return {"td_error": told, "q": told}

    learner = TensorFlowLearner(
        Task(TellsReplica(), PAIR, 8), Placement(strategy=replicas(4)).strategy
    )
    output, _, _ = run(learner, [0] * 8, [0] * 8, list(range(8)), [0] * 8, [0] * 8)
    np.testing.assert_array_equal(
        output.outputs["td_error"][0], [0, 1, 102, 103, 204, 205, 306, 307]
    )


def trained(**settings):
    agent = small_agent(prioritized=True, max_grad_norm=0.05, target_update_interval=7, **settings)
    start = weights_of(agent)
    agent.fit(100, actors=0, mode="sync", **QUIET)
    assert np.abs(weights_of(agent) - start).max() > 0.01
    return weights_of(agent)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_one_two_and_four_replicas_give_the_same_weights(optimizer):
    rate = {"adam": 1e-3, "sgd": 0.1}[optimizer]
    one, two, four = (
        trained(strategy=replicas(count), optimizer=optimizer, learning_rate=rate)
        for count in (1, 2, 4)
    )
    np.testing.assert_allclose(two, one, atol=1e-5, rtol=0)
    np.testing.assert_allclose(four, one, atol=1e-5, rtol=0)


def test_optimizing_one_flat_vector_changes_nothing(monkeypatch):
    flat = trained(learning_rate=1e-3)
    monkeypatch.setattr(gradient_step, "_MOST_WEIGHTS_TO_JOIN", 0)
    np.testing.assert_allclose(trained(learning_rate=1e-3), flat, atol=1e-6)
    np.testing.assert_allclose(trained(learning_rate=1e-3, strategy=replicas(2)), flat, atol=1e-5)


def test_agents_with_different_networks_and_replicas_share_a_process():
    for hidden, count in [((8,), 2), ((12, 6), 2), ((5,), 3)]:
        agent = krp.D3QN(toy_envs.Match, hidden=hidden, strategy=replicas(count))
        assert agent.fit(40, actors=0, **QUIET).updates > 0
        assert agent.config.batch_size % count == 0


def test_tensorflow_runs_the_fused_loop_under_a_mirrored_strategy():
    agent = small_agent(learner="tensorflow")
    learner = run_of(agent).prepare_learner()
    assert isinstance(learner.strategy, tf.distribute.MirroredStrategy)
    with contextlib.closing(learner.new_feed()) as feed:
        assert isinstance(feed.iterator, tf.data.Iterator)
    outside_xla = {op.type for op in block_graph(learner).trace().graph.get_operations()}
    assert learner.execution.is_fused and "While" not in outside_xla


def test_agents_share_compiled_code_only_if_their_updates_are_equal():
    def train(**settings):
        agent = small_agent(
            **{"model": with_dropout, "tau": 0.5, "learner": "tensorflow"} | settings
        )
        agent.fit(60, actors=0, mode="sync", **QUIET)
        return weights_of(agent), len(function_cache._functions)

    def with_dropout():
        layers = keras.layers
        return keras.Sequential([layers.Dense(7), layers.Dropout(0.3), layers.Dense(2)])

    function_cache._functions.clear()
    alone, compiled = train(seed=1, learning_rate=0.02)
    function_cache._functions.clear()
    assert train(seed=0)[1] == compiled
    shared, count = train(seed=1, learning_rate=0.02)
    assert count == compiled and (shared == alone).all()
    other, count = train(seed=1, learning_rate=0.02, tau=0.25)
    assert count == compiled + 1 and (other != alone).any()


def test_uneven_batch_is_refused_with_a_size_that_fits():
    with pytest.raises(ValueError, match=r"over 4 replicas.*batch_size=30\. Try 32"):
        small_agent(strategy=replicas(4), batch_size=30)
