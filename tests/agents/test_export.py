import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from gymnasium import spaces
from helpers import QUIET, SMALL, names_in, small_agent

import keras_rl_parallel as krp

NAMES = ["policy.tflite", "policy.onnx", "saved model.v1.2"]


def run_exported(path, **inputs):
    """In the format's own runtime. Returns the one output's name and value."""
    inputs = {name: np.float32(values) for name, values in inputs.items()}
    if path.endswith(".tflite"):
        litert = pytest.importorskip("ai_edge_litert.interpreter")
        outputs = litert.Interpreter(path).get_signature_runner()(**inputs)
    elif path.endswith(".onnx"):
        runtime = pytest.importorskip("onnxruntime")
        runtime.disable_telemetry_events()
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs = {session.get_outputs()[0].name: session.run(None, inputs)[0]}
    else:
        outputs = tf.saved_model.load(path).signatures["serving_default"](**inputs)
    ((name, values),) = outputs.items()
    return name, np.asarray(values)


@pytest.fixture(scope="module")
def continuous():
    observations = spaces.Box(np.float32([900, -0.01]), np.float32([1100, 0.01]))
    actions = spaces.Box(np.float32([[0, -100], [5, 1]]), np.float32([[1, 300], [6, 9]]))
    env = toy_envs.Sampled(observations, actions)
    agent = krp.SAC(env, seed=0, normalize_observations=True, **SMALL)
    agent.fit(60, actors=0, **QUIET)
    return agent, np.array([observations.sample() for _ in range(7)])


@pytest.mark.parametrize("name", NAMES)
def test_normalization_and_action_scaling_are_inside(name, continuous):
    agent, batch = continuous
    agent.export(name)
    for rows in (batch, batch[:1]):
        output, actions = run_exported(name, observation=rows)
        assert output == "action"
        np.testing.assert_allclose(actions, agent.predict(rows), rtol=1e-3, atol=1e-3)
    assert agent.predict(batch)[:, 0, 1].std() > 1 and names_in() == [name]


@pytest.mark.parametrize("name", NAMES)
def test_nested_images_and_choices_give_the_same_actions(name):
    space = spaces.Dict(
        {
            "camera": spaces.Box(0, 255, (3, 16, 16), np.uint8),
            "gear": spaces.Discrete(3, start=-1),
            "arm-1": spaces.Dict({"angle": spaces.Box(-9, 9, (2,))}),
        }
    )
    agent = small_agent(
        toy_envs.Sampled(space, spaces.Discrete(5, start=2)), layer_normalization=True
    )
    agent.export(name)
    rows = [space.sample() for _ in range(40)]
    inputs = {key: [row[key] for row in rows] for key in ("camera", "gear")}
    output, q = run_exported(name, arm_1_angle=[row["arm-1"]["angle"] for row in rows], **inputs)
    assert output == "q_values"
    assert (q.argmax(axis=1) + 2).tolist() == agent.predict(rows).tolist()
    assert len(set(q.argmax(axis=1))) > 1


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.stages = [keras.layers.Dense(8), keras.layers.BatchNormalization()]
        self.stages += [keras.layers.Dropout(0.5), keras.layers.Dense(2)]

    def call(self, x):
        for stage in self.stages:
            x = stage(x)
        return x - keras.ops.mean(x, axis=1, keepdims=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_subclassed_model_is_exported_in_inference_mode(name):
    agent, batch = small_agent(model=Subclassed), np.random.default_rng(0).normal(size=(5, 2))
    agent.export(name)
    np.testing.assert_allclose(
        run_exported(name, observation=batch)[1], agent.model(batch), atol=1e-5
    )


def test_a_saved_model_replaces_only_another_and_errors_leave_nothing(monkeypatch):
    first, second = small_agent(seed=1), small_agent(seed=2)
    first.export("saved")
    second.export("saved")
    batch = np.eye(2, dtype=np.float32)
    np.testing.assert_allclose(tf.saved_model.load("saved").serve(batch), second.model(batch), 1e-5)
    with pytest.raises(krp.RunError, match="holds other files"):
        first.export(".")
    for name in ("policy.keras", "policy.h5", "policy.tflight"):
        with pytest.raises(ValueError, match=r"\.tflite or \.onnx"):
            first.export(name)
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(ImportError, match="pip install tf2onnx"):
        first.export("policy.onnx")
    assert names_in() == ["saved"]


@pytest.mark.parametrize("name", NAMES[:2])
def test_an_op_that_a_format_lacks_is_named(name):
    odd = keras.layers.Lambda(lambda x: tf.math.bessel_i0e(x))
    agent = small_agent(model=keras.Sequential([keras.layers.Dense(2), odd, keras.layers.Dense(2)]))
    with pytest.raises(krp.RunError, match=r"(?s)BesselI0e.*SavedModel"):
        agent.export(name)
    assert names_in() == []
