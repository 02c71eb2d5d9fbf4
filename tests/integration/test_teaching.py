"""Demonstrations, curricula and comparisons, with actor processes."""

import os
from pathlib import Path

import pytest
import toy_envs
from helpers import small_agent, write
from toy_envs import Levelled

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main


def test_controller_plays_in_flaky_actors_and_each_env_has_its_own():
    class Steady:
        """It fails unless it sees one episode at a time."""

        def reset(self):
            self.steps = 0

        def __call__(self, observation):
            self.steps += 1
            assert self.steps <= 5 and os.getpid() != caller
            return int(observation.argmax())

    class Flaky(toy_envs.Match):
        def step(self, action):
            if self.t == 3 and toy_envs.is_first("broken"):
                os._exit(1)
            return super().step(action)

    caller, agent = os.getpid(), small_agent(Flaky, epsilon_start=0, epsilon_end=0)
    options = {"actors": 2, "envs_per_actor": 2, "demonstration_episodes": 12, "verbose": 0}
    history = agent.fit(60, demonstrations=Steady(), **options)
    assert history.restarts == 1 and history.steps == 60
    assert history.evaluations[0]["step"] == 0 and history.evaluations[0]["mean"] == 5
    assert set(history.history["episode_length"]) == {5}


def test_edits_reach_every_actor_and_those_that_are_restarted():
    class Director(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            envs = self.agent.envs
            if episode == 10:
                envs.set_attr("level", 1)
                seen.extend([envs.call("go_up", by=2), pids := envs.call("pid")])
                with pytest.raises(krp.EnvError, match="calling `go_up` raised"):
                    envs.call("go_up", "far")
                os.kill(pids[0], 9)
            elif seen and len({*envs.call("pid")} - {*seen[1]}) == 1 and len(seen) == 2:
                seen.append(envs.call("level"))
                self.agent.stop_training = True

    seen, agent = [], small_agent(Levelled)
    history = agent.fit(10**6, actors=2, envs_per_actor=2, callbacks=[Director()], verbose=0)
    assert seen[0] == seen[2] == [3] * 4 and len({*seen[1]}) == 2 and history.restarts == 1
    assert history.evaluations[-1]["mean"] < -140
    assert krp.load(history.run_dir, Levelled).envs.call("level") == [3]
    assert krp.load(history.run_dir, Levelled, env_kwargs={"level": 7}).envs.call("level") == [7]


def test_sweep_by_a_score_plots_that_score():
    fit = {"demonstrations": toy_envs.name_the_cue, "actors": 0}
    env = lambda: toy_envs.Recall(pay=100)  # noqa: E731
    result = krp.sweep(
        [krp.D3QN], [env], steps=60, seeds=1, score="hits", fit_options=fit, verbose=0
    )
    curves = result.plot().axes[1]
    assert curves.get_ylabel() == "hits" and set(curves.lines[0].get_ydata()) == {6}


def test_sweep_file_gives_its_envs_arguments_and_a_teacher_and_its_runs_compare(capsys):
    toys = Path(toy_envs.__file__).as_posix()
    text = f"""
        agents = ["d3qn"]
        steps = 60
        seeds = 1
        run_dir = "sweep"
        env_kwargs = {{ length = 3 }}

        [envs]
        easy = "{toys}:Levelled"
        hard = {{ env = "{toys}:Levelled", env_kwargs = {{ level = 1, length = 2 }} }}

        [fit_options]
        demonstrations = "{toys}:name_the_cue"
    """
    assert main(["sweep", str(write("sweep.toml", text)), "--verbose", "0"]) == 0
    runs = sorted(Path("sweep/trials").glob("*/seed-0"))
    assert [row["score"] for row in krp.compare(runs).table] == [3, -18]
    comparison = krp.compare(runs, toy_envs.Match, episodes=4)
    assert [row["score"] for row in comparison.table] == [5, 5]
    assert "cannot be told apart" in comparison.notes[0]
    assert len(comparison.plot("runs.png").axes[1].lines) == 2 and Path("runs.png").exists()
