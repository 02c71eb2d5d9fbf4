import copy
import dataclasses
import pickle
import runpy
import types
import warnings

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT
from keras import layers

import keras_rl_parallel as krp

AGENTS = runpy.run_path(str(ROOT / "examples/tutorial_agents.py"))["AGENTS"]
X, Y = np.random.default_rng(0).normal(size=(2, 70, 3))
# Earlier versions draw a new order for each epoch, from a stream that only a dataset has.
HAS_FIXED_ORDER = hasattr(keras.src.trainers.data_adapters.ArrayDataAdapter, "_tf_shuffle")


def twins(build):
    """The same model twice: as it is, and accelerated."""
    made = []
    for _ in range(2):
        keras.backend.clear_session(free_memory=False)  # For the same names.
        keras.utils.set_random_seed(0)
        made.append(build())
    return made[0], krp.accelerate(made[1])


def dense(*middle, optimizer="adam", **compiling):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(8, "tanh"), *middle, layers.Dense(3)])
    model.compile(optimizer, **{"loss": "mse"} | compiling)
    return model


def assert_close(ours, theirs):
    keras.tree.assert_same_structure(ours, theirs)
    for pair in zip(*map(keras.tree.flatten, (ours, theirs)), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-6)


@pytest.fixture
def nothing_is_left_to_keras():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*left to Keras")
        yield


class OutOfSteps(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_tutorial_agent_gets_the_weights_that_it_would_without(name, nothing_is_left_to_keras):
    """benchmarks/handwritten compares them after a hundred steps, which take Keras minutes."""
    make, env_maker, train, _ = AGENTS[name]

    def weights(prepare):
        def step(action):
            if next(steps, None) is None:
                raise OutOfSteps
            return own_step(action)

        keras.utils.set_random_seed(0)
        agent = prepare(make())
        env = gymnasium.make(env_maker) if isinstance(env_maker, str) else env_maker()
        env.reset(seed=0)
        agent.batch_size, own_step, env.step = 2, env.step, step
        steps = iter(range(60 if name == "a2c" else 6))
        models = [each for each in vars(agent).values() if isinstance(each, keras.Model)]
        before = models[0].get_weights()
        with pytest.raises(OutOfSteps):
            train(agent, env)
        assert (models[0].get_weights()[-1] != before[-1]).any()
        return [model.get_weights() for model in models]

    assert_close(weights(krp.accelerate), weights(lambda agent: agent))


def test_fit_has_keras_order_noise_weights_and_history(nothing_is_left_to_keras, capsys):
    def build():
        middle = layers.Dropout(0.3), layers.BatchNormalization()
        regularized = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
        optimizer = keras.optimizers.Adam(0.01, use_ema=True, clipnorm=1.0)
        return dense(*middle, regularized, optimizer=optimizer, metrics=["mae"])

    plain, fast = twins(build)
    options = {"epochs": 3, "initial_epoch": 1, "sample_weight": abs(X[:, 0])}
    options["shuffle"] = HAS_FIXED_ORDER
    for rows in (70, 5):
        given = options | {"sample_weight": options["sample_weight"][:rows]}
        ours, theirs = (
            fast.fit(X[:rows], Y[:rows], **given),
            plain.fit(X[:rows], Y[:rows], verbose=0, **given),
        )
        assert_close(ours.history, theirs.history)
        assert (ours.epoch, ours.params, fast.history) == (theirs.epoch, theirs.params, ours)
    assert_close(fast.get_weights(), plain.get_weights())
    assert_close(fast.predict(X), plain.predict(X, verbose=0))
    assert int(fast.optimizer.iterations) == 8 and not capsys.readouterr().out


def test_fit_shuffles_unless_told_not_to():
    plain, fast = twins(dense)
    plain.fit(X, Y, shuffle=False, verbose=0), fast.fit(X, Y)
    assert not np.allclose(fast.get_weights()[0], plain.get_weights()[0], atol=1e-5)


def test_nested_inputs_and_outputs_come_back_as_from_keras(nothing_is_left_to_keras):
    def build():
        inputs = {"x": keras.Input((3,), name="x"), "n": keras.Input((), dtype="int32", name="n")}
        joined = layers.Concatenate()([inputs["x"], layers.Embedding(4, 2)(inputs["n"])])
        model = keras.Model(inputs, [layers.Dense(3)(joined), layers.Dense(1)(joined)])
        model.compile("sgd", ["mse", "huber"], loss_weights=[1, 3])
        return model

    x, y = {"n": np.arange(70) % 4, "x": tf.constant(X)}, [Y, Y[:, 0]]
    calls = [
        lambda m: m.train_on_batch(x, y),
        lambda m: m.train_on_batch(x, y, [abs(X[:, 0]), abs(X[:, 1])], return_dict=True),
        lambda m: m.fit(x, y, 70, verbose=0, sample_weight=abs(X[:, 0])).history,
        lambda m: m.predict(x, batch_size=16, verbose=0),
        lambda m: m.predict_on_batch(x),
    ]
    plain, fast = twins(build)
    for call in calls:
        assert_close(call(fast), call(plain))


def test_own_train_step_and_a_layer_that_mixes_rows_keep_their_meaning(nothing_is_left_to_keras):
    class Own(keras.Model):
        def build(self, shape):
            self.shift = self.add_weight((3,), "zeros")

        def call(self, x):
            return x - keras.ops.mean(x) + self.shift

        def train_step(self, data):
            self.shift.assign_add(keras.ops.cast(keras.ops.sum(data[1], axis=0), "float32"))
            return {"rows": tf.shape(data[0])[0]}

    def build():
        (model := Own()).compile()
        model.build((None, 3))
        return model

    plain, fast = twins(build)
    ours, theirs = (each.fit(X, Y, verbose=0, shuffle=HAS_FIXED_ORDER) for each in (fast, plain))
    assert ours.history == theirs.history == {"rows": [6]}
    assert_close(fast.predict(X), plain.predict(X, verbose=0))


def test_every_change_takes_effect_at_once(nothing_is_left_to_keras):
    def changed(model):
        model.fit(X[:4], Y[:4], verbose=0)
        model.optimizer.learning_rate = 0.5
        model.layers[0].kernel.assign(np.ones((3, 8)))
        model.fit(X[:4], Y[:4], verbose=0)
        model.layers[0].trainable = False
        model.compile(keras.optimizers.SGD(0.1), "mae")
        model.fit(X[:4], Y[:4], verbose=0)
        given = [2 * each for each in model.get_weights()]
        model.set_weights(given)
        given[0] += 1
        model.get_weights()[1] += 1
        return model.predict(X, verbose=0), model(X).numpy(), model.get_weights()

    assert_close(*map(changed, twins(dense)))


def test_tapes_and_optimizers_follow_each_setting():
    def trained(model):
        optimizer = model.optimizer
        for step in range(6):
            optimizer.beta_1, model.layers[2].trainable = 0.9 if step < 4 else 0.1, step != 3
            with tf.GradientTape() as tape:
                tape.watch(x := tf.constant(X[: 9 + step], tf.float32))
                loss = tf.reduce_sum(model(x, training=step != 2) ** 2)
            *gradients, of_inputs = tape.gradient(loss, [*model.trainable_variables, x])
            optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        in_graph = tf.function(lambda: model(x, training=False))()
        return model.get_weights(), of_inputs.numpy(), in_graph.numpy()

    def build():
        # The normalization all but cancels a bias's gradient, and Adam would blow its rounding up.
        middle = layers.Dropout(0.5), layers.BatchNormalization(center=False)
        return dense(*middle, optimizer=keras.optimizers.Adam(epsilon=0.01))

    assert_close(*map(trained, twins(build)))


def test_what_only_keras_can_do_goes_there_and_is_said_once(capsys):
    plain, fast = twins(dense)
    with pytest.warns(UserWarning) as said:
        for _ in range(2):
            options = {"validation_split": 0.2, "shuffle": False}
            ours, theirs = fast.fit(X, Y, **options), plain.fit(X, Y, verbose=0, **options)
        from_dataset = fast.predict(tf.data.Dataset.from_tensors(X))
    assert [str(each.message) for each in said if "left to" in str(each.message)] == [
        "`model.fit` is left to Keras, and is slow, where it gets `validation_split`.",
        "`model.predict` is left to Keras, and is slow, where its data is not arrays of numbers "
        "with the same number of rows.",
    ]
    assert_close((ours.history, from_dataset), (theirs.history, plain.predict(X, verbose=0)))
    assert not capsys.readouterr().out


def test_mistakes_get_the_errors_of_keras():
    model = krp.accelerate(dense())
    with pytest.raises(ValueError, match=r"expected.*3"):
        model.predict(np.zeros((1, 4)))
    with pytest.raises(ValueError, match="cardinality"):
        model.fit(X, Y[:5])
    with pytest.raises(ValueError, match="not compatible"):
        model.set_weights([each.T for each in model.get_weights()])


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_model_saves_loads_and_copies_as_plain_keras(name):
    model = krp.accelerate(dense(loss="mean_squared_error"))
    model.fit(X, Y)
    model.save(name)
    for other in (
        keras.models.load_model(name),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        assert type(other) is keras.Sequential and "predict" not in vars(other)
        assert_close(other.predict(X, verbose=0), model.predict(X))


def test_models_are_found_in_attributes_and_containers(capsys):
    @dataclasses.dataclass
    class Brain:
        networks: dict

    models = [dense() for _ in range(3)]
    agent = types.SimpleNamespace(memory=[(1, 2)] * 100_000, pair=(None, models[0]))
    agent.brains, agent.itself = [Brain({"q": models[1], "twins": [models[2]]})], agent
    assert krp.accelerate(krp.accelerate(agent)) is agent
    for model in models:
        model.predict(X)
    assert not capsys.readouterr().out
    with pytest.raises(ValueError, match=r"no Keras model in this Brain.*self\.model = "):
        krp.accelerate(Brain({}))
