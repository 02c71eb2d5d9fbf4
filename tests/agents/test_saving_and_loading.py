"""Prediction, saving, loading and the best models."""

import json
from pathlib import Path

import gymnasium
import h5py
import keras
import numpy as np
import pytest
import toy_envs
from helpers import QUIET, small_agent, weights_of, write
from keras import layers

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.io import model_file
from keras_rl_parallel.io.best_models import BestFiles, RankedModel, Ranking
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.networks.weights import Snapshot

CUES = np.eye(2, dtype=np.float32)


def network(*middle, inputs=2, outputs=2):
    return keras.Sequential([keras.Input((inputs,)), *middle, layers.Dense(outputs)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: network(inputs=3), r"\(None, 2\).*Received: \(None, 3\)"),
        (lambda: network(outputs=5), r"\(None, 2\).*Received: \(None, 5\)"),
    ],
)
def test_unsuitable_model_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        krp.D3QN(toy_envs.Match, model=build)


def test_seed_decides_the_first_weights():
    for model in (None, network):
        same, again, other = (weights_of(small_agent(seed=s, model=model)) for s in (1, 1, 2))
        assert same.tolist() == again.tolist() != other.tolist()


class Shifted(toy_envs.Toy):
    action_space = gymnasium.spaces.Discrete(3, start=-1)


@pytest.fixture
def shifted():
    model = network(outputs=3)
    model.set_weights([np.array([[3, 2, 1], [1, 2, 3]]), np.zeros(3)])
    return krp.D3QN(Shifted, model=model, seed=0)


def test_predict_takes_one_observation_or_a_batch_and_a_mask(shifted):
    assert type(shifted.predict([1, 0])) is int and shifted.predict([1, 0]) == -1
    assert shifted.predict(CUES).tolist() == [-1, 1]
    assert shifted.predict(CUES, action_mask=[0, 1, 1]).tolist() == [0, 1]
    explored = shifted.predict([[1, 0]] * 99, deterministic=False, action_mask=[0, 1, 1])
    assert set(explored) == {0, 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3],), r"shape \(2,\).*has shape \(3,\)"),
        (((CUES[0], {}),), "pass the first"),
        (([np.nan, 0],), "holds nan"),
        (([1, 0], True, [0, 0, 0]), "allows no action"),
        (([1, 0], True, [1, 1]), "each of the 3 actions"),
    ],
)
def test_predict_refuses_bad_input(shifted, arguments, message):
    with pytest.raises(ValueError, match=message):
        shifted.predict(*arguments)


@pytest.mark.parametrize("name", ["new folder/my.model.keras", "größe.h5"])
def test_file_alone_is_enough_to_predict(shifted, name):
    shifted.save(name)
    loaded = krp.load(name)
    assert loaded.predict(CUES).tolist() == [-1, 1]
    with pytest.raises(ValueError, match=r"needs an env.*env=\.\.\."):
        loaded.evaluate()
    with pytest.raises(krp.RunError, match=r"trained for .*start=-1.*has .*Discrete\(2\)"):
        krp.load(name, env=toy_envs.Toy)


def test_weights_file_loads_into_the_model(shifted):
    shifted.save("w.weights.h5")
    other = krp.D3QN(Shifted, model=network(outputs=3))
    other.model.load_weights("w.weights.h5")
    assert other.predict(CUES).tolist() == [-1, 1]
    with pytest.raises(krp.RunError, match="load_weights"):
        krp.load("w.weights.h5")


def test_plain_keras_q_network_loads(shifted):
    shifted.model.save("plain.keras")
    assert krp.load("plain.keras").predict(CUES).tolist() == [0, 2]
    assert krp.load("plain.keras", env=Shifted).predict(CUES).tolist() == [-1, 1]


def test_failed_save_leaves_the_old_file(shifted, monkeypatch):
    def half_written(self, path):
        Path(path).write_text("half")
        raise OSError(28, "No space left on device")

    shifted.save("model.keras")
    before = Path("model.keras").read_bytes()
    monkeypatch.setattr(keras.Model, "save", half_written)
    with pytest.raises(krp.RunError, match="No space left"):
        shifted.save("model.keras")
    with pytest.raises(ValueError, match=r"ending in \.keras"):
        shifted.save("model.pt")
    assert [path.read_bytes() for path in Path().iterdir()] == [before]


@pytest.mark.parametrize("format", ["keras", "h5"])
def test_unusable_files_are_run_errors(shifted, format):
    shifted.save(whole := Path(f"whole.{format}"))
    Path(f"cut.{format}").write_bytes(whole.read_bytes()[:2000])
    write(f"text.{format}", "not a model")
    for name in (f"cut.{format}", f"text.{format}", f"missing.{format}", "."):
        with pytest.raises(krp.RunError):
            krp.load(name)


def test_newer_format_is_refused(shifted):
    shifted.save("model.h5")
    with h5py.File("model.h5", "a") as file:
        file.attrs["keras_rl_parallel.json"] = '{"format_version": 3}'
    with pytest.raises(krp.RunError, match="newer"):
        krp.load("model.h5")


@pytest.mark.parametrize("format", ["keras", "h5"])
def test_loading_never_runs_stored_code(format):
    model = network(layers.Lambda(lambda x: (open("ran", "w").close(), x)[1]))  # noqa: PTH123
    model.save(f"lambda.{format}")
    Path("ran").unlink()
    with pytest.raises(krp.RunError, match="Lambda"):
        krp.load(f"lambda.{format}")
    assert not Path("ran").exists()


def test_stored_settings_cannot_name_code_to_run(shifted):
    shifted.save("model.h5")
    planted = {"module": "os", "class_name": "function", "config": "getcwd"}
    with h5py.File("model.h5", "a") as file:
        metadata = json.loads(file.attrs["keras_rl_parallel.json"])
        metadata["settings"]["optimizer"] = planted
        file.attrs["keras_rl_parallel.json"] = json.dumps(metadata)
        del file.attrs["keras_rl_parallel.sha256"]
    with pytest.warns(UserWarning, match="`optimizer`.*cannot be rebuilt"):
        assert krp.load("model.h5").config.optimizer == "adam"


def test_keras_optimizer_is_used_and_stored():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 10, 0.5)
    agent = krp.D3QN(toy_envs.Match, hidden=[4], optimizer=keras.optimizers.AdamW(schedule))
    agent.fit(40, actors=0, run_dir="run", verbose=0)
    assert isinstance(
        run_of(agent).learner.update.gradient_steps[0].optimizer, keras.optimizers.AdamW
    )
    loaded = krp.load("run").config.optimizer
    assert type(loaded) is keras.optimizers.AdamW and loaded.learning_rate == 0.5


@pytest.mark.parametrize(("steps", "monitor"), [(100, "average_return"), (3, "last")])
def test_run_without_evaluation_still_leaves_a_best_model(steps, monitor):
    history = small_agent().fit(steps, actors=0, **QUIET | {"run_dir": "run"})
    best = json.loads(Path("run/best/index.json").read_text())[0]
    returns = history.history["episode_return"]
    averages = [np.mean(returns[i : i + 5]) for i in range(len(returns) - 4)]
    assert (best["monitor"], best["score"]) == (monitor, max(averages, default=None))
    assert krp.load("run/best.keras").history.steps == best["step"]


def test_ranking_prefers_later_ties_and_evaluation_and_prunes_its_files(tmp_path):
    ranking, folder = Ranking(), RunFolder(tmp_path)
    files = BestFiles(folder)

    def save(candidate, path, rank):
        model_file.write_model(None, path, {"rank": rank}, candidate.snapshot.weights)

    offers = [("average_return", 99), ("evaluation", 1), ("evaluation", 2), ("evaluation", 2)]
    for step, (monitor, score) in enumerate([*offers, ("average_return", 99), ("last", None)]):
        ranking.offer(RankedModel(Snapshot(np.zeros(1), step), step, monitor, score), k=2)
        files.write(ranking, "h5", None, save)
    assert [candidate.step for candidate in ranking.candidates] == [3, 2]
    steps = [model_file.read_metadata(path)["rank"]["step"] for path in tmp_path.rglob("*.h5")]
    assert sorted(steps) == [2, 3, 3]


def test_restore_best_needs_a_run():
    with pytest.raises(krp.RunError, match="Call `fit`"):
        small_agent().restore_best()


def test_best_model_is_scored_again_when_evaluation_changes():
    agent = small_agent(toy_envs.Endless)
    options = {"actors": 0, "eval_episodes": 1, "run_dir": "run", "verbose": 0}
    agent.fit(40, max_episode_steps=20, **options)
    agent.fit(40, max_episode_steps=4, **options)
    index = json.loads(Path("run/best/index.json").read_text())
    assert [(entry["score"], entry["step"]) for entry in index] == [(4, 80), (4, 40)]


def test_one_lucky_episode_of_a_later_fit_is_not_an_average():
    class Lucky(toy_envs.Toy):
        episodes = 0

        def reset(self, **options):
            self.episodes += 1
            self.length = 2 if self.episodes <= 5 else 12
            return super().reset(**options)

    agent = small_agent(Lucky(), warmup_steps=0)
    agent.fit(10, actors=0, **QUIET)
    agent.fit(12, actors=0, **QUIET)
    assert run_of(agent).state.ranking.candidates[0].score == (2 + 2 + 2 + 2 + 12) / 5


def test_load_refuses_to_reshape_the_network(shifted):
    shifted.save("model.keras")
    with pytest.raises(ValueError, match="`hidden` shapes a new network"):
        krp.load("model.keras", hidden=[9])


def test_predict_reads_observations_as_training_does():
    env = toy_envs.Toy()
    env.observation_space = gymnasium.spaces.Box(0, 1, (1,))
    agent = small_agent(env)
    assert agent.predict(0.5) == agent.predict([0.5]) == agent.predict([[0.5]])[0]
    with pytest.raises(ValueError, match=r"99, which is outside Discrete\(16\)"):
        small_agent("FrozenLake-v1").predict(99)
