import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import toy_envs
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import QUIET, weights_of

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main

SMALL = {"hidden": (16,), "learning_rate": 1e-2, "gamma": 0.3, "batch_size": 32}


def test_ppo_with_a_memory_repeats_in_sync_mode_over_two_actors():
    memory = {"recurrent": "gru", "sequence_length": 4, "recurrent_units": 4}
    agents = [krp.PPO(toy_envs.Jittery, seed=0, **SMALL, **memory) for _ in range(2)]
    for agent in agents:
        assert agent.fit(800, actors=2, mode="sync", **QUIET).updates > 200
    np.testing.assert_array_equal(*map(weights_of, agents))


@pytest.mark.filterwarnings("ignore:.*restart")
def test_ppo_learns_on_a_vector_env_that_keeps_breaking():
    env = functools.partial(
        SyncVectorEnv, [functools.partial(toy_envs.Faulty, lambda env: 1 / 0, 300)] * 3
    )
    history = krp.PPO(env, seed=0, **SMALL).fit(3000, verbose=0)
    assert history.steps == 3000 and history.restarts >= 2
    assert "beats a random" in history.verdict


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_async_vector_env_runs_in_an_actor_with_masks_and_is_the_same_env_when_resumed():
    env = functools.partial(AsyncVectorEnv, [toy_envs.Masked] * 2)
    first, second = (
        krp.PPO(env, seed=0, **SMALL).fit(1500, run_dir="run", resume=True, verbose=0)
        for _ in range(2)
    )
    assert first.restarts == 0 and set(first.history["episode_return"]) == {5}
    assert len(second.evaluations) == len(first.evaluations)
    scaled = [lambda: gymnasium.wrappers.NormalizeReward(toy_envs.Match())]
    with pytest.raises(ValueError, match=r"Remove `NormalizeReward"):
        krp.PPO(lambda: AsyncVectorEnv(scaled))


def test_ppo_from_the_command_line_and_in_a_sweep_on_a_vector_env(capsys):
    flags = ["--algorithm=ppo", "--steps=600", "--epochs=2", "--recurrent=lstm", "--run-dir=run"]
    assert main(["train", "CartPole-v1", *flags, "--sequence-length=4"]) == 0
    assert json.loads(Path("run/config.json").read_text())["settings"]["recurrent"] == "lstm"
    assert main(["evaluate", "run", "--env=CartPole-v1", "--episodes=2"]) == 0
    assert main(["train", "CartPole-v1", "--algorithm=ppo", "--buffer-size=100"]) == 2
    assert "That is for agents with a replay" in capsys.readouterr().err
    env = functools.partial(gymnasium.make_vec, "CartPole-v1", 4)
    rates = {"learning_rate": [1e-9, 1e-3]}
    result = krp.sweep({"ppo": krp.PPO}, {"cart": env}, space=rates, steps=8000, seeds=1, verbose=0)
    assert result.best().config.learning_rate == 1e-3
