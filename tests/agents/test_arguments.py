import dataclasses
import inspect
from pathlib import Path

import keras
import numpy as np
import pytest
import toy_envs

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.algorithms.d3qn import D3QNSettings
from keras_rl_parallel.callbacks import BestModels, StopOn, TensorBoard
from keras_rl_parallel.training.options import EvaluateOptions, FitOptions


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"learning_rat": 1}, TypeError, "Did you mean `learning_rate`"),
        ({"lr": 1}, TypeError, "Did you mean `learning_rate`"),
        ({"actors": 2}, TypeError, "Pass it to `fit`"),
        ({"gamma": 1.5}, ValueError, "`gamma` to be a number from 0 to 1. Received: gamma=1.5"),
        ({"gamma": "0.9"}, TypeError, "`gamma`"),
        ({"learning_rate": float("nan")}, ValueError, "`learning_rate`"),
        ({"batch_size": 0}, ValueError, "from 1 to 65,536"),
        ({"batch_size": True}, TypeError, "`batch_size`"),
        ({"n_step": 1.5}, ValueError, "whole number"),
        ({"hidden": (64, 0)}, ValueError, "layer sizes"),
        ({"double": "no"}, TypeError, "True or False"),
        ({"updates_per_step": 0}, ValueError, "above 0"),
        ({"tau": 0}, ValueError, "`tau`"),
        ({"optimizer": "adma"}, ValueError, "'adam'"),
        ({"optimizer": keras.optimizers.SGD(), "learning_rate": 1}, ValueError, "its own"),
        ({"buffer_size": 10**12}, ValueError, r"needs [\d,.]+ GB.*Try [\d,]+"),
        ({"seed": -1}, ValueError, "`seed`"),
        ({"model": "model.keras"}, TypeError, "Keras model"),
        ({"strategy": "mirrored"}, TypeError, "MirroredStrategy"),
    ],
)
def test_bad_setting_names_the_cause_and_the_fix(settings, error, message):
    with pytest.raises(error, match=message):
        krp.D3QN(toy_envs.Match, **settings)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": None}, ValueError, "budget"),
        ({"steps": -5}, ValueError, "`steps`"),
        ({"actors": "all"}, ValueError, "or 'auto'"),
        ({"envs_per_actor": 0}, ValueError, "`envs_per_actor`"),
        ({"mode": "synchronous"}, ValueError, "'async' or 'sync'"),
        ({"run_dir": ""}, ValueError, "a path"),
        ({"eval_env": "CartPole-v1"}, ValueError, r"shape \(2,\).*Received: .*shape \(4,\)"),
        ({"callbacks": [StopOn]}, TypeError, "instance of"),
        ({"callbacks": [BestModels(), BestModels()]}, ValueError, "one `BestModels`"),
        ({"callbacks": [StopOn("evaluation", 1)], "eval_every": None}, ValueError, "needs eval"),
        ({"callbacks": [TensorBoard()], "run_dir": None}, ValueError, "`log_dir`"),
    ],
)
def test_bad_fit_argument_is_refused_before_anything_is_written(options, error, message):
    with pytest.raises(error, match=message):
        krp.D3QN(toy_envs.Match).fit(**{"steps": 10, **options})
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: BestModels(k=0),
        lambda: BestModels(format="pt"),
        lambda: BestModels(monitor="loss"),
        lambda: StopOn("reward", 1),
        lambda: StopOn("seconds", 1, window=0),
    ],
)
def test_bad_callback_argument_is_refused(make):
    with pytest.raises(ValueError, match="Expected"):
        make()


def test_ordinary_spellings_read_like_the_plain_ones():
    config = krp.D3QNConfig(hidden=[np.int64(8)], buffer_size=1e5, gamma=1, optimizer="RMSprop")
    assert config == krp.D3QNConfig(hidden=8, buffer_size=100_000, gamma=1.0, optimizer="rmsprop")
    assert type(config.buffer_size) is int
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.gamma = 0.5


def test_editors_and_signatures_show_what_the_dataclasses_hold():
    assert list(D3QNSettings.__annotations__) == krp.D3QNConfig.names()
    for method, options in [(krp.D3QN.fit, FitOptions), (krp.D3QN.evaluate, EvaluateOptions)]:
        parameters = inspect.signature(method).parameters
        for field in dataclasses.fields(options):
            assert parameters[field.name].default == field.default


@pytest.mark.parametrize(
    ("algorithm", "env", "updates"), [(krp.D3QN, toy_envs.Match, 2), (krp.SAC, toy_envs.Aim, 2)]
)
def test_preset_changes_defaults_only_and_survives_a_file(algorithm, env, updates):
    agent = algorithm(env, preset="sample_efficient", hidden=(8,))
    assert (agent.config.updates_per_step, agent.config.hidden) == (updates, (8,))
    assert (
        algorithm(env, preset="sample_efficient", updates_per_step=1).config.updates_per_step == 1
    )
    assert "LayerNormalization" in run_of(agent).models.live.network.describe()
    assert not run_of(agent).models.live.program.notice  # Actors still run it in NumPy.
    agent.save("preset.keras")
    assert krp.load("preset.keras").config == agent.config
    algorithm(env, hidden=(8,)).save("plain.keras")
    later = krp.load("plain.keras", preset="sample_efficient").config
    assert (later.updates_per_step, later.layer_normalization) == (updates, False)
    with pytest.raises(ValueError, match="sample_efficient"):
        algorithm(env, preset="fast")
