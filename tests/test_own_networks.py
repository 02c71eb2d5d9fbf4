"""Users' models of every kind: in the learner, in actors and in files."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from helpers import QUIET, Spy, replicas, small_agent, weights_of
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.actors import runtimes
from keras_rl_parallel.replay.buffers import Sample
from keras_rl_parallel.replay.storage import Transitions

CUES = np.eye(2, dtype=np.float32)
IN_AN_ACTOR = {"actors": 1, "run_dir": "run", "eval_episodes": 4, "verbose": 2}


class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[1:], initializer="ones")

    def call(self, x):
        return tf.math.sin(x) * self.gain


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.hidden, self.drop, self.q = (
            layers.Dense(16, "relu"),
            layers.Dropout(0.1),
            layers.Dense(2),
        )

    def call(self, x, training=False):
        return self.q(self.drop(self.hidden(x), training=training))


class WithoutConfig(Subclassed):
    def __init__(self, helper):
        super().__init__()
        self.helper = helper


def around(*middle):
    return keras.Sequential([layers.Dense(16, "relu"), *middle, layers.Dense(2)])


def assert_actors_played_it(agent):
    assert agent.history.evaluations[-1]["mean"] == 5 and agent.history.restarts == 0
    assert agent.predict(CUES).tolist() == [0, 1]


def test_custom_layer_acts_in_litert_and_loads_with_custom_objects(capsys):
    agent, spy = small_agent(toy_envs.Reporter, model=lambda: around(Gain())), Spy()
    with pytest.warns(UserWarning, match=r'custom_objects=\{"Gain": Gain\}'):
        agent.fit(600, callbacks=[spy], **IN_AN_ACTOR)
    assert_actors_played_it(agent)
    assert capsys.readouterr().out.count("Gain is a custom layer, so actors run it in LiteRT") == 1
    assert spy.episodes[-1]["info"]["heavy_modules"] == []
    with pytest.raises(krp.RunError, match=r'custom_objects=\{"Gain": Gain\}'):
        krp.load("run/best.keras")
    assert (
        weights_of(krp.load("run", custom_objects={"Gain": Gain})).tolist()
        == weights_of(agent).tolist()
    )


def test_subclassed_model_acts_in_tensorflow_without_litert_and_saves_as_h5(capsys, monkeypatch):
    monkeypatch.setattr(runtimes, "LITERT_MODULE", "not_installed.interpreter")
    agent = small_agent(model=(model := Subclassed()))
    with pytest.warns(UserWarning, match="Subclassed"):
        agent.fit(600, step_timeout=1, **IN_AN_ACTOR)  # Loading TensorFlow takes longer than that.
    assert_actors_played_it(agent)
    assert agent.model is model and "loads TensorFlow to run it" in capsys.readouterr().out
    agent.save("model.h5")
    for file in ("model.h5", "run/best.keras"):
        loaded = krp.load(file, custom_objects={"Subclassed": Subclassed})
        assert loaded.predict(CUES).tolist() == [0, 1]


def test_op_that_xla_lacks_trains_in_the_graph_loop_and_a_lambda_resumes(capsys):
    def build():
        def in_python(x):
            return tf.ensure_shape(tf.numpy_function(lambda x: 2 * x, [x], tf.float32), x.shape)

        return keras.Sequential([layers.Lambda(in_python, output_shape=(2,)), around()])

    agent = small_agent(model=build)
    with pytest.warns(UserWarning, match=r"Lambda.*model=the_function"):
        agent.fit(600, **IN_AN_ACTOR)
    assert_actors_played_it(agent)
    assert "XLA lacks an op" in capsys.readouterr().out
    resumed = small_agent(model=build, seed=1)
    resumed.fit(600, resume=True, **IN_AN_ACTOR)
    assert weights_of(resumed).tolist() == weights_of(agent).tolist()
    with pytest.raises(krp.RunError, match="Pass the function that builds"):
        krp.load("run/best.keras")
    assert krp.load("run/best.keras", model=build).predict(CUES).tolist() == [0, 1]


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
    with pytest.raises(ValueError, match=r"(?s)inputs of shape \(None, 4\).*value 2"):
        small_agent("CartPole-v1", model=built)


def one_update(model, repeats=1, **settings):
    """On observations of all 3, with no reward and the discount 1. Returns errors and weights."""
    plain = {"optimizer": "sgd", "learning_rate": 1e-30, "batch_size": 16}
    learner, _ = krp.D3QN(toy_envs.Match, model=model, seed=0, **plain | settings)._prepare()
    zeros, threes = np.zeros((repeats, 16), np.float32), np.full((repeats, 16, 2), 3, np.float32)
    steps = Transitions(threes, zeros.astype(np.int32), zeros, zeros + 1, threes)
    with contextlib.closing(learner.new_feed()) as feed:
        feed.put(Sample(steps, zeros + 1, zeros, 0))
        output = learner.run_block(feed)
    return output.td_errors.numpy()[:repeats], output.weights.numpy(), learner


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
    rate = agent._learner.update.descents[0].optimizer.learning_rate
    assert agent.history.updates == 2 and rate == 0.125
    for optimizer in (keras.optimizers.Ftrl(), keras.optimizers.Lamb(use_ema=True)):
        agent = krp.D3QN(toy_envs.Match, hidden=[4], optimizer=optimizer)
        before = weights_of(agent)
        agent.fit(10, actors=0, **QUIET)
        assert (weights_of(agent) != before).any()


@pytest.mark.parametrize(("dtype", "count"), [("float16", 2), (True, 1)])
def test_mixed_precision_learns_in_half_and_keeps_a_float32_model(dtype, count):
    agent = small_agent(mixed_precision=dtype, hidden=(16, 16), strategy=replicas(count))
    agent.fit(400, actors=0, **QUIET)
    assert agent.predict(CUES).tolist() == [0, 1]
    graph = str(agent._learner._next_block.graph.as_graph_def())
    assert "DT_HALF" in graph or (dtype is True and "DT_BFLOAT16" in graph)
    assert {layer.compute_dtype for layer in agent.model.layers} == {"float32"}


def test_float16_overflow_drops_the_update_and_lowers_the_loss_scale():
    wide = layers.Dense(16, use_bias=False, kernel_initializer="ones")
    model = summing(wide, activity_regularizer=keras.regularizers.L2(100))
    _, weights, learner = one_update(model, mixed_precision="float16", learning_rate=1.0)
    assert (weights == 1).all() and learner.update.descents[0]._loss_scale.numpy() == 2**14


def test_op_that_xla_lacks_only_inside_a_loop_falls_back_too():
    model = keras.Sequential([layers.CategoryEncoding(2, "multi_hot"), layers.Dense(2)])
    agent = small_agent(model=model)
    assert agent.fit(30, actors=0, **QUIET).updates == 5
    assert not agent._learner.engine.uses_xla
