import csv
from pathlib import Path

import keras
import numpy as np
import pytest
import toy_envs
from helpers import QUIET, names_in, small_agent, weights_of

import keras_rl_parallel as krp


def test_early_stopping_counts_episodes_and_restores_the_best_weights():
    agent, seen = small_agent(toy_envs.Hill), {}
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda episode, _: seen.update({episode: weights_of(agent)})
    )
    stop = keras.callbacks.EarlyStopping("episode_return", patience=9, restore_best_weights=True)
    options = QUIET | {"run_dir": "run"}
    history = agent.fit(10_000, actors=0, send_every=5, callbacks=[note, stop], **options)
    assert (history.stop_reason, list(seen)) == ("stop_training", list(range(30)))
    assert (weights_of(agent) == seen[20]).all() and (seen[29] != seen[20]).any()
    assert (weights_of(krp.load("run")) == seen[20]).all()


def test_model_checkpoint_sees_the_last_evaluation_and_keeps_its_best_over_a_resume():
    def fit(steps, pay):
        best = keras.callbacks.ModelCheckpoint("top.keras", "evaluation", save_best_only=True)
        named = keras.callbacks.ModelCheckpoint(
            "{average_return:.0f}.weights.h5", "average_return", save_weights_only=True
        )
        env = type("Paying", (toy_envs.Toy,), {"reward": lambda *_: pay})
        small_agent(env).fit(
            steps, actors=0, run_dir="run", resume=True, callbacks=[best, named], verbose=0
        )
        return krp.load("top.keras").history.steps

    assert [fit(50, 2.0), fit(100, 1.0), fit(105, 3.0)] == [50, 50, 105]
    assert sorted(path.name for path in Path().glob("*.h5")) == ["8.weights.h5"]


def test_csv_logger_and_model_checkpoint_get_every_log():
    agent = small_agent()
    callbacks = [
        keras.callbacks.CSVLogger("log.csv"),
        keras.callbacks.ModelCheckpoint("top.keras", "evaluation", save_best_only=True),
    ]
    options = QUIET | {"eval_every": 100, "actors": 0}
    history = agent.fit(500, callbacks=callbacks, **options)
    with Path("log.csv").open() as file:
        rows = list(csv.DictReader(file))
    returns = history.history["episode_return"]
    assert [(int(row["epoch"]), float(row["episode_return"])) for row in rows] == [
        *enumerate(returns)
    ]
    assert float(rows[-1]["average_return"]) == pytest.approx(np.mean(returns[-20:]))
    assert (
        rows[0]["evaluation"] == rows[0]["loss"] == rows[18]["average_return"] == ""
        and float(rows[-1]["loss"]) > 0
    )
    assert float(rows[-1]["evaluation"]) in [logs["mean"] for logs in history.evaluations]
    assert krp.load("top.keras").predict([1, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("callback", "advice"),
    [
        (keras.callbacks.EarlyStopping, "one of episode_return.*val_loss"),
        (lambda: keras.callbacks.EarlyStopping("evaluation"), "`eval_every` cannot be None"),
        (lambda: keras.callbacks.EarlyStopping("episode_length"), 'mode="max"'),
        (keras.callbacks.ReduceLROnPlateau, "one of episode_return.*val_loss"),
        (keras.callbacks.TensorBoard, "krp.callbacks.TensorBoard"),
        (lambda: keras.callbacks.BackupAndRestore("x"), "resume=True"),
    ],
)
def test_those_that_cannot_work_are_refused_before_anything_starts(callback, advice):
    with pytest.raises(ValueError, match=advice):
        small_agent().fit(10, eval_every=None, callbacks=[callback()])
    assert names_in() == []


def test_a_sweep_points_to_fit_options():
    callback = keras.callbacks.LambdaCallback(on_epoch_end=print)
    with pytest.raises(ValueError, match="fit_options"):
        krp.sweep([krp.D3QN], ["CartPole-v1"], steps=1000, callbacks=[callback])
    options = {"callbacks": [keras.callbacks.CSVLogger("log.csv")]}
    with pytest.raises(ValueError, match="one file"):
        krp.sweep([krp.D3QN], ["CartPole-v1"], steps=1000, fit_options=options)
