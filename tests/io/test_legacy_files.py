import base64
import json
import marshal
import shutil
from pathlib import Path

import gymnasium
import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import ROOT, weights_of
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.compat import keon, pylessons
from keras_rl_parallel.compat.rl.agents import DDPGAgent, DQNAgent
from keras_rl_parallel.compat.rl.memory import SequentialMemory

SAMPLES = ROOT.parent / "shared" / "legacy_weights"

needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason=f"{SAMPLES} is absent")

STATE = np.array([[0.01, -0.02, 0.03, 0.04]])


def stack(x, widths, outputs):
    for width in widths:
        x = layers.Activation("relu")(layers.Dense(width)(x))
    return layers.Dense(outputs)(x)


def rl_dqn(widths=(16, 16, 16)):
    state = keras.Input((1, 4))
    model = keras.Model(state, stack(layers.Flatten()(state), widths, 2))
    memory = SequentialMemory(100, window_length=1)
    agent = DQNAgent(model, nb_actions=2, memory=memory, nb_steps_warmup=2)
    agent.compile("adam")
    return agent


def rl_ddpg(critic_width=32):
    state, action = keras.Input((1, 3)), keras.Input((1,))
    flat = layers.Flatten()(state)
    actor = keras.Model(state, stack(flat, [16] * 3, 1))
    q = stack(layers.Concatenate()([action, flat]), [critic_width] * 3, 1)
    memory, critic = SequentialMemory(100, window_length=1), keras.Model([action, state], q)
    warmups = {"nb_steps_warmup_critic": 2, "nb_steps_warmup_actor": 2}
    agent = DDPGAgent(1, actor, critic, action, memory, **warmups)
    agent.compile("adam")
    return agent


def mean_return(name, act):
    env, total = gymnasium.make(name), 0
    for seed in range(20):
        (state, _), done = env.reset(seed=seed), False
        while not done:
            state, reward, *ends, _ = env.step(act(state))
            total, done = total + reward, any(ends)
    return total / 20


@needs_samples
@pytest.mark.parametrize(
    ("file", "output", "score"),
    [
        ("pylessons_cartpole-dqn.h5", [28.371355, 30.618101], 500),
        ("generated_d3qn_lambda.h5", [0.223610, 0.063150], 9.2),
        ("keon_cartpole-dqn.h5", [20.015583, 19.850958], 86.75),
    ],
)
@pytest.mark.slow
def test_tutorial_files_give_their_outputs_and_returns_and_train_on(file, output, score):
    agent = keon.DQNAgent(4, 2) if "keon" in file else pylessons.DQNAgent()
    agent.load(SAMPLES / file)
    agent.epsilon, agent.batch_size, agent.train_start = 0, 1, 1
    for model in (agent.model, agent.target_model):
        assert model.predict(STATE, verbose=0)[0] == pytest.approx(output, abs=1e-4)
    assert mean_return("CartPole-v1", agent.act) == score
    before = weights_of(agent)
    agent.remember(STATE, 0, 1.0, STATE, True)
    agent.replay(1)
    assert (weights_of(agent) != before).any()
    if "keon" not in file:
        native = krp.load(SAMPLES / file, "CartPole-v1", warmup_steps=5)
        assert native.evaluate(20, seed=0, actors=0, verbose=0).mean == score
        assert native.fit(9, actors=0, run_dir=None, eval_every=None, verbose=0).updates == 2


@needs_samples
@pytest.mark.slow
def test_keras_rl_files_give_their_outputs_and_returns_and_train_on():
    dqn, ddpg = rl_dqn(), rl_ddpg()
    dqn.load_weights(SAMPLES / "dqn_CartPole-v0_weights.h5f")
    assert dqn.compute_q_values(STATE) == pytest.approx([101.873245, 103.309074])
    assert mean_return("CartPole-v1", dqn.forward) == 269.15
    ddpg.load_weights(SAMPLES / "ddpg_Pendulum-v0_weights.h5f")
    state = np.array([[0.6, 0.8, -0.5]])
    assert ddpg.select_action(state) == pytest.approx([-16.860085], 1e-5)
    value = ddpg.target_critic([np.array([[0.5]]), state[None]])
    assert float(value[0, 0]) == pytest.approx(-92.79576, 1e-5)
    assert mean_return("Pendulum-v1", ddpg.forward) == pytest.approx(-147.43, abs=0.01)
    for agent, env in ((dqn, "CartPole-v1"), (ddpg, "Pendulum-v1")):
        before = agent.layers[-1].get_weights()[0]
        agent.fit(gymnasium.make(env), 6, verbose=0)
        assert (agent.layers[-1].get_weights()[0] != before).any()


def write_keras_2_dueling(path, value_units=1):
    """As the tutorial saved it. Its Lambdas' code would leave a file behind."""
    code = marshal.dumps((lambda x: open("ran", "w") and x).__code__)  # noqa: PTH123, SIM115
    function = {
        "function": [base64.b64encode(code).decode(), None, None],
        "function_type": "lambda",
    }
    graph = [
        ("InputLayer", "in", {"batch_input_shape": [None, 4], "dtype": "float32"}, []),
        ("Dense", "a", {"units": 2, "activation": "linear"}, ["in"]),
        ("Dense", "v", {"units": value_units, "activation": "linear"}, ["in"]),
        ("Lambda", "la", function, ["a"]),
        ("Lambda", "lv", function, ["v"]),
        ("Add", "q", {}, ["la", "lv"]),
    ]
    described = [
        {
            "class_name": kind,
            "name": name,
            "config": {"name": name, **config},
            "inbound_nodes": [[[source, 0, 0, {}] for source in sources]] if sources else [],
        }
        for kind, name, config, sources in graph
    ]
    ends = {"input_layers": [["in", 0, 0]], "output_layers": [["q", 0, 0]]}
    config = {
        "class_name": "Model",
        "config": {"name": "My (D3QN) model", "layers": described} | ends,
    }
    with h5py.File(path, "w") as file:
        file.attrs["model_config"] = json.dumps(config).encode()
        root = file.create_group("model_weights")
        root.attrs["layer_names"] = np.array([b"in", b"a", b"v", b"la", b"lv", b"q"])
        arrays = {
            "a": [np.eye(4, 2), np.zeros(2)],
            "v": [np.ones((4, value_units)), np.zeros(value_units)],
        }
        for _, name, _, _ in graph:
            names = [f"{name}/kernel:0", f"{name}/bias:0"] if name in arrays else []
            root.create_group(name).attrs["weight_names"] = np.array(names, "S")
            for weight, array in zip(names, arrays.get(name, []), strict=True):
                root[name][weight] = array


def test_dueling_lambdas_are_rebuilt_and_others_refused_without_running_them():
    write_keras_2_dueling("Dueling DDQN.h5")
    agent, states = pylessons.DQNAgent(), np.array([[1.0, 3, 0, 0], [8, 0, 0, 0]])
    agent.load("Dueling DDQN.h5")
    for model in (agent.model, krp.load("Dueling DDQN.h5").model):
        assert model.predict(states, verbose=0).tolist() == [[3, 5], [12, 4]]
    write_keras_2_dueling("other.h5", value_units=2)
    with pytest.raises(krp.RunError, match=r"Lambda.*never run.*load_weights"):
        agent.load("other.h5")
    with pytest.raises(krp.RunError, match=r"Lambda.*never run.*model="):
        krp.load("other.h5")
    assert not Path("ran").exists() and agent.model(states)[0, 0] == 3

    state = keras.Input((4,))
    summed = keras.Model(state, layers.Dense(2)(state) + layers.Dense(2)(state))
    assert krp.load("other.h5", model=summed).model(states).numpy().tolist() == [[5, 7], [16, 8]]
    with pytest.raises(ValueError, match=r"\(None, 4\).*\(None, 6\)"):
        pylessons.DQNAgent("Acrobot-v1").load("Dueling DDQN.h5")


def write_checkpoint(model, prefix):
    root = tf.Module()
    for number, layer in enumerate(layer for layer in model.layers if layer.weights):
        part = tf.Module()
        part.bias, part.kernel = tf.Variable(layer.bias.numpy()), tf.Variable(layer.kernel.numpy())
        setattr(root, f"layer_with_weights-{number}", part)
    tf.train.Checkpoint(root).write(prefix)


@pytest.mark.parametrize("name", ["w.h5f", "w.h5", "w.weights.h5", "a b/wéights", "checkpoint.h5f"])
def test_weights_make_a_round_trip_and_a_mismatch_changes_nothing(name):
    saved, loaded, mismatched = rl_dqn([3] * 11), rl_dqn([3] * 11), rl_dqn([3] * 10 + [5])
    if name.startswith("checkpoint"):
        write_checkpoint(saved.model, name)
    else:
        saved.save_weights(name)
    loaded.load_weights(name)
    assert weights_of(loaded).tolist() == weights_of(saved).tolist()
    assert loaded.target_model.get_weights()[0].tolist() == saved.model.get_weights()[0].tolist()
    before, layer = weights_of(mismatched), mismatched.layers[-3].name
    with pytest.raises(krp.RunError) as raised:
        mismatched.load_weights(name)
    assert all(part in str(raised.value) for part in (layer, "(3, 5)", "(3, 3)"))
    assert weights_of(mismatched).tolist() == before.tolist()


def test_ddpg_files_are_a_pair_that_loads_whole_or_not_at_all():
    saved, mismatched = rl_ddpg(), rl_ddpg(critic_width=8)
    saved.save_weights("w.h5f")
    assert sorted(path.name for path in Path().iterdir()) == ["w_actor.h5f", "w_critic.h5f"]
    before = mismatched.actor.get_weights()[0]
    with pytest.raises(ValueError, match=r"w_critic"):
        mismatched.load_weights("w.h5f")
    assert (mismatched.actor.get_weights()[0] == before).all()
    with pytest.warns(UserWarning, match="overwrite=True"):
        mismatched.save_weights("w.h5f")
    mismatched.load_weights("new1_w.h5f")
    saved.load_weights("w.h5f")


@pytest.mark.parametrize("damage", ["cut", "text", "empty", "other hdf5", "cut data", "missing"])
def test_cut_off_or_foreign_file_says_what_to_do(damage):
    agent, path = pylessons.DQNAgent(), Path("file.h5")
    agent.model = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
    agent.save("whole.h5")
    if damage == "other hdf5":
        with h5py.File(path, "w") as file:
            file["temperatures"] = [1, 2]
    elif damage == "cut data":
        write_checkpoint(agent.model, str(path))
        (data,) = Path().glob("*.data-*")
        data.write_bytes(data.read_bytes()[:9])
    elif damage != "missing":
        shutil.copy("whole.h5", path)
        path.write_bytes({"cut": path.read_bytes()[:-900], "text": b"<html>", "empty": b""}[damage])
    before = weights_of(agent)
    with pytest.raises(
        krp.RunError, match="no weights at" if damage == "missing" else "Copy it again"
    ):
        agent.load(path)
    assert weights_of(agent).tolist() == before.tolist()
