"""Users' models of every kind: in the learner, in actors and in files."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from custom_models import Subclassed, around
from helpers import QUIET, graph_text, learner_of, replicas, run_block, small_agent, weights_of
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.storage import Transitions

CUES = np.eye(2, dtype=np.float32)


class WithoutConfig(Subclassed):
    def __init__(self, helper):
        super().__init__()
        self.helper = helper


@pytest.mark.parametrize("file", ["model.keras", "model.h5"])
def test_model_that_cannot_describe_itself_still_keeps_its_weights(file):
    agent = small_agent(model=WithoutConfig(object()))
    agent.save(file)
    with pytest.raises(krp.RunError, match="cannot describe themselves"):
        krp.load(file)
    loaded = krp.load(file, model=lambda: WithoutConfig(object()), seed=1)
    assert weights_of(loaded).tolist() == weights_of(agent).tolist()


def test_compiled_model_saves_without_its_loss():
    model = around()
    model.compile("adam", lambda true, predicted: true - predicted)
    small_agent(model=model, normalize_observations=True).save("wrapped.keras")
    small_agent(model=model).save("plain.h5")
    for file in ("wrapped.keras", "plain.h5"):
        np.testing.assert_allclose(keras.models.load_model(file)(CUES), model(CUES), atol=1e-5)


def test_subclassed_model_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"\(None, 3\), a Q-value.*Received: \(None, 2\)"):
        small_agent("Acrobot-v1", model=Subclassed)
    (built := Subclassed())(CUES)
    with pytest.raises(ValueError, match=r"(?s)one argument of shape \(None, 4\).*value 2"):
        small_agent("CartPole-v1", model=built)


def one_update(model, repeats=1, **settings):
    """On observations of all 3, with no reward and the discount 1. Returns errors and weights."""
    plain = {"optimizer": "sgd", "learning_rate": 1e-30, "batch_size": 16}
    plain |= {"normalize_observations": False, "average_weights": False}
    learner = learner_of(krp.D3QN(toy_envs.Match, model=model, seed=0, **plain | settings))
    zeros, threes = np.zeros((repeats, 16), np.float32), np.full((repeats, 16, 2), 3, np.float32)
    steps = Transitions(threes, zeros.astype(np.int32), zeros, zeros + 1, threes)
    result = run_block(learner, Sample(steps, zeros + 1, zeros, 0))
    return result.outputs["td_error"], result.weights, learner


def summing(*before, **options):
    return keras.Sequential(
        [*before, layers.Dense(2, use_bias=False, kernel_initializer="ones", **options)]
    )


def test_dropout_is_in_the_trained_pass_alone_and_differs_by_update_and_replica():
    errors, _, _ = one_update(summing(layers.Dropout(0.5)), repeats=2, strategy=replicas(2))
    assert set(errors.ravel()) == {6 - 0, 6 - 6, 6 - 12}  # The target is always 6.
    assert len({tuple(half) for half in errors.reshape(4, 8)}) == 4


def test_batch_norm_moves_its_statistics_once_and_targets_use_theirs():
    errors, weights, _ = one_update(summing(layers.BatchNormalization(momentum=0.5, epsilon=1e-6)))
    np.testing.assert_allclose(errors, 6 - 0, atol=1e-2)  # Only the trained pass is centred.
    online, target = weights.reshape(2, -1)
    assert (online[4:8].tolist(), target[4:8].tolist()) == ([1.5, 1.5, 0.5, 0.5], [0, 0, 1, 1])


def test_regularizers_constraints_and_frozen_layers_hold():
    frozen = layers.Dense(2, use_bias=False, kernel_initializer="identity", trainable=False)
    options = {"kernel_regularizer": keras.regularizers.L2(0.25)}
    _, weights, _ = one_update(summing(frozen, **options), learning_rate=1.0, max_grad_norm=None)
    assert weights[:8].tolist() == [1, 0, 0, 1, 0.5, 0.5, 0.5, 0.5]
    _, weights, _ = one_update(summing(kernel_constraint=keras.constraints.MaxNorm(0.1)))
    np.testing.assert_allclose(weights[:4], 0.1 / np.sqrt(2), rtol=1e-4)


def test_any_optimizer_and_a_schedule_of_ones_own():
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5 ** tf.cast(step + 1, tf.float32)

    shrinking = {"kernel_regularizer": keras.regularizers.L1(1.0)}
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(Halving()))
    agent = krp.D3QN(toy_envs.Match, model=summing(**shrinking), optimizer=optimizer, gamma=0)
    agent.fit(4, actors=0, **QUIET | {"run_dir": "run"})
    with run_of(agent).learner.keras_variables():
        rate = run_of(agent).learner.update.gradient_steps[0].optimizer.learning_rate
    assert agent.history.updates == 2 and rate == 0.125
    for optimizer in (
        keras.optimizers.Ftrl(),
        keras.optimizers.Lamb(use_ema=True, ema_overwrite_frequency=2),
    ):
        agent = krp.D3QN(toy_envs.Match, hidden=[4], optimizer=optimizer)
        before = weights_of(agent)
        agent.fit(10, actors=0, **QUIET)
        assert (weights_of(agent) != before).any()


@pytest.mark.parametrize(("dtype", "count"), [("float16", 2), (True, 1)])
def test_mixed_precision_learns_in_half_and_keeps_a_float32_model(dtype, count):
    agent = small_agent(mixed_precision=dtype, hidden=(16, 16), strategy=replicas(count))
    agent.fit(400, actors=0, **QUIET)
    assert agent.predict(CUES).tolist() == [0, 1]
    graph = graph_text(run_of(agent).learner)
    assert "DT_HALF" in graph or (dtype is True and "DT_BFLOAT16" in graph)
    assert {layer.compute_dtype for layer in agent.model.layers} == {"float32"}


def test_float16_overflow_drops_the_update_and_lowers_the_loss_scale():
    wide = layers.Dense(16, use_bias=False, kernel_initializer="ones")
    model = summing(wide, activity_regularizer=keras.regularizers.L2(100))
    _, weights, learner = one_update(model, mixed_precision="float16", learning_rate=1.0)
    assert (weights == 1).all() and learner.get_state()["loss_scales"] == [2**14]


def test_op_that_xla_lacks_only_inside_a_loop_falls_back_too():
    model = keras.Sequential([layers.CategoryEncoding(2, "multi_hot"), layers.Dense(2)])
    agent = small_agent(model=model)
    assert agent.fit(30, actors=0, **QUIET).updates == 5
    assert not run_of(agent).learner.execution.uses_xla


@pytest.mark.parametrize("fits_inside", [False, True])
def test_model_optimizer_and_agent_may_be_made_in_the_users_scope(fits_inside):
    strategy = replicas(2)
    with strategy.scope():
        model = keras.Sequential([keras.Input((2,)), layers.Dropout(0.1), layers.Dense(2)])
        optimizer, before = keras.optimizers.Adam(), model.get_weights()[0]
        agent = krp.D3QN(toy_envs.Match, model=model, optimizer=optimizer, batch_size=4)
    with strategy.scope() if fits_inside else contextlib.nullcontext():
        agent.fit(20, actors=0, **QUIET | {"run_dir": "run"})
        assert agent.predict(CUES).shape == (2,)
    assert (
        run_of(agent).learner.strategy.num_replicas_in_sync == 2
        and (model.get_weights()[0] != before).any()
    )


def test_h5_of_a_model_with_ops_warns_and_still_loads():
    state = keras.Input((2,))
    q = layers.Dense(2)(state)
    agent = small_agent(model=keras.Model(state, 2.0 * q - keras.ops.mean(q, 1, keepdims=True)))
    with pytest.warns(UserWarning, match="use .keras"):
        agent.save("model.h5")
    assert np.array_equal(krp.load("model.h5").model(CUES), agent.model(CUES))


def test_adapted_normalization_follows_loaded_weights():
    def build(data):
        normalization = layers.Normalization()
        normalization.adapt(np.float32(data))
        return keras.Sequential([keras.Input((2,)), normalization, layers.Dense(2)])

    agent = small_agent(model=build([[5, 1], [9, 2]]))
    agent.save("model.keras")
    loaded = krp.load("model.keras", model=build(CUES))
    expected = agent.model(CUES)
    np.testing.assert_allclose(loaded.model(CUES), expected)
    np.testing.assert_allclose(
        run_of(loaded).models.live.for_actors().compile()(CUES), expected, 1e-5
    )


def test_model_that_cannot_run_in_mixed_precision_trains_in_float32():
    class Skip(keras.Model):
        def __init__(self):
            super().__init__()
            self.wide, self.head = layers.Dense(16), layers.Dense(2)

        def call(self, x):
            return self.head(tf.concat([self.wide(x), x], 1))

    agent = small_agent(model=Skip(), mixed_precision=True, normalize_observations=False)
    assert "trains in float32" in run_of(agent).prepare_learner().execution.notices[0]
    assert run_of(agent).learner.execution.dtype_policy is None


def test_actors_and_critics_that_would_mislead_are_refused_and_a_critics_edits_count():
    state, action, shared = keras.Input((3,)), keras.Input((1,)), layers.Dense(4)
    small = layers.Dense(1, "tanh", kernel_initializer="zeros")
    actor = keras.Model(state, small(layers.LayerNormalization()(shared(state))))
    q = layers.Dense(1)(layers.Concatenate()([shared(state), action]))
    critic = keras.Model([state, action], q)
    with pytest.raises(ValueError, match="share weights"):
        krp.DDPG("Pendulum-v1", actor=actor, critic=critic)
    with pytest.raises(ValueError, match="can reach 2"):
        krp.DDPG("Pendulum-v1", actor=keras.Model(state, 2 * actor(state)))
    with pytest.warns(UserWarning, match="upper half"):
        krp.DDPG("Pendulum-v1", actor=keras.Sequential([layers.Dense(1, "sigmoid")]))
    agent = krp.DDPG("Pendulum-v1", critic=critic, hidden=[4])
    agent.model.save("whole.keras")
    with pytest.raises(ValueError, match=r"agent\.save"):
        krp.load("whole.keras")
    run_of(agent).prepare_learner()
    critic.set_weights([np.full_like(array, 7) for array in critic.get_weights()])
    assert (run_of(agent).prepare_learner().weights() == 7).sum() == 2 * critic.count_params()
