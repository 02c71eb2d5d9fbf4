"""Models that act in actor processes, and their files in other programs."""

import functools
import json
import shutil
import zipfile

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from custom_models import Subclassed, around
from gymnasium import spaces
from helpers import QUIET, ROOT, Spy, policy_at, run_python, small_agent, weights_of, write
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.actors import programs as runtimes
from keras_rl_parallel.actors.programs import NumpyProgram
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.callbacks import BestModels
from keras_rl_parallel.cli.main import main
from keras_rl_parallel.envs.observations import split_leaves

EXAMPLE = ROOT / "examples/run_exported.py"

NAMES = ["policy.tflite", "policy.onnx", "saved model.v1.2"]


@pytest.mark.parametrize("name", NAMES[:2])
def test_the_example_plays_as_the_agent_does_without_tensorflow(name):
    agent = krp.D3QN("CartPole-v1", seed=3)
    agent.save("model.keras")
    assert main(["export", "model.keras", name]) == 0
    hide = "import runpy, sys; sys.modules.update(tensorflow=None, keras=None)"
    done = run_python("-c", f"{hide}; runpy.run_path({str(EXAMPLE)!r})", name)
    expected = agent.evaluate(1, seed=0, actors=0, verbose=0).mean
    assert done.stdout == f"Return: {expected}\n", done.stderr


CUES = np.eye(2, dtype=np.float32)


def fading_run(folder, best, **options):
    agent = small_agent(epsilon_decay_steps=1000, gamma=0.9)
    agent.fit(
        500,
        actors=1,
        envs_per_actor=2,
        mode="sync",
        send_every=10,
        eval_every=100,
        eval_episodes=1,
        eval_env=toy_envs.Fading,
        run_dir=folder,
        callbacks=[best],
        verbose=0,
    )
    return agent, json.loads((folder / "best/index.json").read_text())


@pytest.fixture(scope="module", params=["keras", "h5"])
def faded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return *fading_run(folder, BestModels(2, request.param)), folder / f"best.{request.param}"


def test_top_k_are_kept_with_the_weights_that_earned_their_scores(faded):
    agent, index, best = faded
    # The env's first episode was the random policy's.
    assert [(entry["score"], entry["step"]) for entry in index] == [(-10, 100), (-15, 200)]
    files = [best.parent / "best" / entry["file"] for entry in index]
    assert set((best.parent / "best").iterdir()) == {*files, best.parent / "best/index.json"}
    assert best.read_bytes() == files[0].read_bytes()

    saved, last = weights_of(krp.load(best)), weights_of(agent)
    assert saved.tolist() != last.tolist()
    snapshot = run_of(agent).state.ranking.candidates[0].snapshot
    assert weights_of(agent.restore_best()).tolist() == saved.tolist()
    assert run_of(agent).learner.weights().tolist() == snapshot.weights.tolist()  # The target too.


def test_best_model_trains_on_from_its_place(faded):
    loaded = krp.load(faded[2], env=toy_envs.Match, n_step=2)
    assert (loaded.config.gamma, loaded.config.batch_size, loaded.config.n_step) == (0.9, 16, 2)
    assert policy_at(loaded, loaded.history.steps).epsilon == pytest.approx(0.9, abs=0.01)
    history = loaded.fit(50, actors=0, run_dir=None, verbose=0)
    assert [logs["step"] for logs in history.evaluations] == [100, 150]


def test_stock_keras_loads_the_best_model_without_this_package(faded):
    shutil.copy(faded[2], name := faded[2].name)
    script = f"""
        import sys
        sys.modules["keras_rl_parallel"] = None  # Any import of it now fails.
        import keras, numpy
        model = keras.models.load_model("{name}", safe_mode=True)
        print(model(numpy.eye(2)).numpy().tolist())
    """
    done = run_python(write("stock.py", script))
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), krp.load(name).model(CUES), rtol=1e-5)
    assert zipfile.is_zipfile(name) == name.endswith(".keras")


def test_threshold_gates_the_list_but_not_the_best_file(tmp_path):
    _, index = fading_run(tmp_path, BestModels(threshold=0))
    assert index == [] and krp.load(tmp_path / "best.keras").history.steps == 100


def test_ctrl_c_during_tensorflows_import_is_raised_after_it():
    script = """
        import signal, sys
        import keras_rl_parallel as krp

        def interrupt(event, arguments):
            if event == "import" and arguments[0] == "tensorflow.python.ops.math_ops":
                print("sent")
                signal.raise_signal(signal.SIGINT)

        sys.addaudithook(interrupt)
        agent = krp.D3QN("CartPole-v1")
        try:
            agent.model
        except KeyboardInterrupt:
            print("keras" in sys.modules, agent.model.output_shape)
    """
    assert run_python(write("interrupted.py", script)).stdout == "sent\nTrue (None, 2)\n"


IN_AN_ACTOR = {"actors": 1, "run_dir": "run", "eval_episodes": 4, "verbose": 2}


class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[1:], initializer="ones")

    def call(self, x):
        return tf.math.sin(x) * self.gain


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
    assert "XLA cannot compile this update" in capsys.readouterr().out
    resumed = small_agent(model=build, seed=1)
    resumed.fit(600, resume=True, **IN_AN_ACTOR)
    assert weights_of(resumed).tolist() == weights_of(agent).tolist()
    with pytest.raises(krp.RunError, match="Pass the function that builds"):
        krp.load("run/best.keras")
    assert krp.load("run/best.keras", model=build).predict(CUES).tolist() == [0, 1]


EVERYTHING = spaces.Dict(
    [
        ("z/cue", spaces.Discrete(2, start=5)),
        ("camera", spaces.Box(0, 255, (6, 6, 3), np.uint8)),
        ("arm", spaces.Tuple([spaces.Box(-1, 1, (2, 2)), spaces.Dict(q=spaces.Box(0, 1, ()))])),
        ("dials", spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]])),
        ("flags", spaces.MultiBinary(3)),
        ("either", spaces.OneOf([spaces.Discrete(2, start=1), spaces.Box(0, 1, (2,))])),
    ]
)


def hidden_cue():
    class HiddenCue(toy_envs.Sampled):
        def observe(self):
            self.shown = super().observe()
            return self.shown

        def reward(self, action):
            return float(action == self.shown["z/cue"] - 5)

    return HiddenCue(EVERYTHING)


def test_nested_observations_train_resume_predict_and_load_in_stock_keras():
    agent = small_agent(hidden_cue(), normalize_observations=True, hidden=(32,), n_step=1)
    history = agent.fit(1200, actors=1, run_dir="run", verbose=0)
    assert history.evaluations[-1]["mean"] > 4.5
    assert isinstance(run_of(agent).models.live.program, NumpyProgram)
    EVERYTHING.seed(0)
    shown = [EVERYTHING.sample() for _ in range(6)]
    actions = [agent.predict(observation) for observation in shown]
    assert krp.load("run").predict(shown).tolist() == actions

    spec = run_of(agent).algorithm.spaces.observation
    batch = spec.nest(iter(split_leaves(np.array([spec.convert(o) for o in shown]))))
    for file in ("model.keras", "model.h5"):
        agent.save(file)
        assert krp.load(file).predict(shown).tolist() == actions
        np.testing.assert_allclose(keras.models.load_model(file)(batch), agent.model(batch), 1e-5)


def test_atari_game_runs_end_to_end():
    pytest.importorskip("ale_py")

    def pong():
        game = gymnasium.make("ale_py:ALE/Pong-v5", obs_type="grayscale")
        space = spaces.Box(0, 255, (42, 40), np.uint8)
        game = gymnasium.wrappers.TransformObservation(game, lambda x: x[::5, ::4], space)
        return gymnasium.wrappers.FrameStackObservation(game, 4)

    agent = krp.D3QN(pong, buffer_size=2_000_000, hidden=[16], updates_per_step=0.05)
    history = agent.fit(300, max_episode_steps=50, eval_episodes=1, run_dir="run", verbose=0)
    assert (history.updates, history.restarts) == (13, 0)
    assert "native" in run_of(agent).learner.summary
    assert krp.load("run/best.keras").predict(pong().reset()[0]) in range(6)


def statistics_of(agent):
    return np.hstack(agent.model.get_weights()[:2])


def test_normalization_follows_all_actors_into_files_resume_and_restore_best():
    def make():
        return small_agent(lambda: toy_envs.Distant(), normalize_observations=True)

    agent, options = make(), {"actors": 2, "run_dir": "run", "resume": True, "verbose": 0}
    assert agent.fit(1000, **options).evaluations[-1]["mean"] == 5
    storage = run_of(agent).buffer.storage
    seen = storage.gather(np.flatnonzero(storage.has_step)).observation.astype(float)
    np.testing.assert_allclose(statistics_of(agent), [*seen.mean(0), *seen.var(0)], rtol=0.02)
    cues = np.float32([[0.03, 5000], [0.03, 5000.1]])
    agent.save("model.h5")
    assert keras.models.load_model("model.h5")(cues).numpy().argmax(axis=1).tolist() == [0, 1]

    resumed = make()
    with pytest.warns(UserWarning, match="ranked by evaluation"):
        resumed.fit(3000, **options | {"actors": 0, "eval_every": None})
    assert run_of(resumed).buffer.scaling.observations.get_state()[0] == 3000
    best = statistics_of(krp.load("run/best.keras"))
    assert statistics_of(resumed)[0] > 1.5 * best[0]
    np.testing.assert_equal(statistics_of(resumed.restore_best()), best)
    for each in (resumed, krp.load("run/best.keras", toy_envs.Distant)):
        each.fit(
            24, actors=0, **QUIET | {"keep_best": 0}
        )  # Those statistics are the ones to go on.
        np.testing.assert_allclose(statistics_of(each)[0], best[0], rtol=0.15)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_a_unix_time_is_read_to_the_second_by_actors_files_and_exports(dtype):
    onnxruntime = pytest.importorskip("onnxruntime")
    agent = small_agent(functools.partial(toy_envs.Clock, dtype), gamma=0.0)
    history = agent.fit(1500, actors=1, run_dir="run", verbose=0)
    times, expected = (
        (toy_envs.Clock.START + np.arange(10)[:, None]).astype(dtype),
        [0] * 5 + [1] * 5,
    )
    assert history.evaluations[-1]["mean"] == 5
    assert agent.predict(times).tolist() == krp.load("run").predict(times).tolist() == expected
    agent.save("model.h5")
    agent.export("model.onnx")
    agent.export("folder")
    outputs = [
        keras.models.load_model("model.h5")(times),
        onnxruntime.InferenceSession("model.onnx").run(None, {"observation": times})[0],
        tf.saved_model.load("folder").serve(times),
    ]
    if dtype is np.float64:
        with pytest.raises(krp.RunError, match="LiteRT cannot compute in float64"):
            agent.export("model.tflite")
    else:
        agent.export("model.tflite")
        interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter("model.tflite")
        outputs.append(interpreter.get_signature_runner()(observation=times)["q_values"])
    for values in outputs:
        np.testing.assert_allclose(values, agent.q_values(times), atol=1e-4)
