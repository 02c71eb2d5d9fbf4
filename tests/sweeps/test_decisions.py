"""A sweep's decisions, checked without starting a worker."""

import functools
import json
import math
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import names_in
from optuna.distributions import FloatDistribution, IntDistribution
from sweep_fixtures import GB, defined, planner_for, profiled, scored

import keras_rl_parallel as krp
from keras_rl_parallel.sweeps import ranking, rounds, selection
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.messages import Outcome
from keras_rl_parallel.sweeps.options import Scorer
from keras_rl_parallel.sweeps.records import Round, Score
from keras_rl_parallel.sweeps.space import Space


@pytest.mark.parametrize("seeds", [1, 2, 3, 5])
def test_interval_covers_the_true_mean_about_as_often_as_it_says(seeds):
    rng, covered = np.random.default_rng(seeds), 0
    for _ in range(200):
        episodes = rng.normal(size=(seeds, 1)) * (seeds > 1) + 0.3 * rng.normal(size=(seeds, 10))
        covered += abs(episodes.mean()) <= ranking.half_interval(episodes.tolist())
    assert 180 <= covered <= 199


def test_interval_of_steady_seeds_is_students():
    # The standard error of 1, 2 and 3 is 1 / sqrt(3), and t is 4.303.
    assert ranking.half_interval([[1] * 5, [2] * 5, [3] * 5]) == pytest.approx(2.484, rel=0.05)
    assert ranking.half_interval([[0.1, 0.1]] * 3) == pytest.approx(0, abs=1e-12)
    assert ranking.half_interval([[4]]) == math.inf


@pytest.mark.parametrize(
    ("candidates", "words"),
    [
        ([[[5], [7], [9]], [[6], [8], [10]]], "#1 a leads with 8 .* cannot be told apart"),
        (
            [[[5], [5.1], [5.2]], [[9], [9.1], [9.2]]],
            "clearly ahead of #0 a.* scores 2 .* over 40 episodes\\.$",
        ),
        ([[[5, 5]], [[9, 9]]], "one training seed cannot rule out luck"),
        ([[[2, 2.2]], [[2, 2.2]]], "#0 a leads.*cannot be told apart.*not clearly better than"),
        ([[[0, 0]], [[0, 0]]], "^No candidate beats a random policy.* is #0 a, with 0\\.$"),
    ],
)
def test_verdict_says_no_more_than_the_scores_allow(candidates, words):
    assert re.search(words, ranking.verdict(scored(*candidates)[1], "Match"))


@pytest.mark.parametrize(
    ("candidates", "sizes"),
    [(1, [1]), (2, [2]), (3, [3, 2]), (16, [16, 8, 4, 2]), (200, [200, 63, 20, 6, 2])],
)
def test_halving_ends_with_two_finalists(candidates, sizes):
    rounds = selection.usual_rounds("halving", candidates, 1000, is_timed=False)
    assert [
        selection.candidates_in_round("halving", candidates, n, rounds) for n in range(rounds)
    ] == sizes


def test_seed_that_fails_counts_as_a_random_policy():
    definition, record = scored([[9], [3]], [[9], [3]])
    for candidate in record.candidates:
        candidate.status = "training"
    record.candidates[0].trials[1].score, record.candidates[0].trials[1].error = None, "Diverged."
    selection.close_round(definition, record, Round(0, {}, {}, is_final=True))
    found = [(each.candidate.number, each.score) for each in ranking.standings(record, "Match")]
    assert found == [(1, 6), (0, 5.5)]


def test_resuming_on_other_terms_is_refused():
    record = profiled(defined(envs={"e": toy_envs.Match}))
    defined(envs={"e": toy_envs.Match}, fit_options={"actors": 3}).check_resumes(record, "s")
    with pytest.raises(krp.RunError, match="other `spaces`"):
        defined(envs={"e": "CartPole-v1"}).check_resumes(record, "s")
    with pytest.raises(krp.RunError, match="other `max_episode_steps`"):
        defined(None, None, {"e": toy_envs.Match}, {"max_episode_steps": 3}).check_resumes(
            record, "s"
        )


def test_first_round_outlasts_a_long_warm_up():
    space = {"gamma": np.linspace(0.5, 0.9, 16)}
    planner, record = planner_for(defined(space))
    planner.choose_terms(math.inf)
    assert planner.next_round(math.inf).steps == {"Match": 2000} and not record.notes
    planner, record = planner_for(
        defined(space, {"a": functools.partial(krp.D3QN, warmup_steps=3000)})
    )
    planner.choose_terms(math.inf)
    assert planner.next_round(math.inf).steps == {"Match": 8000} and "2 rounds" in record.notes[0]


@pytest.mark.parametrize(
    ("machine", "options", "workers"),
    [
        ({}, {}, 8),
        ({"step_seconds": 0.5, "busy_share": 0.01}, {}, 32),
        ({"step_seconds": 0.5, "busy_share": 0.01, "memory": 4 * GB}, {}, 3),
        ({"gpus": 3}, {}, 3),
        ({"gpus": 1}, {}, 4),
        ({}, {"parallel": 11}, 11),
        ({"cores": 256, "memory": 999 * GB}, {}, 48),
    ],
)
def test_workers_follow_cores_memory_gpus_and_waiting(machine, options, workers):
    definition = defined({"gamma": np.linspace(0.5, 0.9, 16)}, **options)
    assert planner_for(definition, **machine)[0].workers == workers


def test_env_that_takes_several_cores_runs_fewer_trials_at_once():
    planner, _ = planner_for(defined(seeds=8), step_seconds=0.1, busy_share=3.0)
    assert planner.has_room(["Match"], "Match") and not planner.has_room(["Match"] * 2, "Match")


def test_timed_rounds_follow_the_measured_speed():
    definition = defined(steps=None, seconds=1000, method="full", fit_options={"actors": 1})
    planner, record = planner_for(definition, step_seconds=0.1, busy_share=0.01)
    planner.choose_terms(1000)
    record.rounds.append(first := planner.next_round(1000))
    assert 1800 < first.steps["Match"] < 2000  # A fifth of the time at 10 a second, less set-up.
    for trial in record.candidates[0].trials:
        trial.steps, trial.pace = 1900, 0.5
    last = planner.next_round(800)
    assert last.is_final and planner.slice_of(last, ["Match"] * 3, 800) == 800
    # Half the planned speed, with a margin so that all three end in time.
    seconds = 0.85 * 800 - planner.overhead(last, "Match")
    assert last.steps["Match"] == pytest.approx(1900 + 5 * seconds, rel=0.01)


def test_each_agent_gets_the_settings_that_it_has():
    space = {"gamma": [0.9, 0.5, 0.9], "double": [True, False], "hidden": [(8, 8)]}
    record = defined(space, [krp.D3QN, krp.SAC], [toy_envs.Match, toy_envs.Aim]).new_record()
    found = [(c.agent, c.env, c.status, len(c.settings)) for c in record.candidates]
    assert found == [
        *[("D3QN", "Match", "training", 3)] * 4,
        ("SAC", "Match", "skipped", 0),
        ("D3QN", "Aim", "skipped", 0),
        *[("SAC", "Aim", "training", 2)] * 2,
    ]


def test_draws_are_different_repeatable_and_in_range():
    def builder():
        pass

    given = {"rate": FloatDistribution(1e-5, 1e-1, log=True), "net": [builder, (8, 8), None]}
    space = Space(given)
    drawn = space.draw(space.names, 40, seed=3)
    assert drawn == Space(given).draw(space.names, 40, seed=3) != space.draw(space.names, 40, 4)
    assert 10 < sum(1e-5 <= settings["rate"] < 1e-3 for settings in drawn) < 30
    assert {space.values(settings)["net"] for settings in drawn} == {builder, (8, 8), None}
    assert space.store("net", builder) == "<builder>"
    grid = Space({"a": range(1000), "b": range(1000), "c": range(1000)})
    assert len({str(settings) for settings in grid.draw(grid.names, 7, 0)}) == 7


def test_varied_settings_always_change_and_stay_in_their_space():
    space = Space(
        {
            "rate": FloatDistribution(1e-4, 1e-2, log=True),
            "n": IntDistribution(1, 9, step=2),
            "size": [64, 16, 32],
            "fixed": [1, 2],
        }
    )
    rng, settings = np.random.default_rng(0), {"rate": 1e-2, "n": 1, "size": 64, "fixed": 1}
    for _ in range(200):
        before, settings = settings, space.vary(settings, ["rate", "n", "size"], rng)
        assert settings != before and settings["fixed"] == 1 and 1e-4 <= settings["rate"] <= 1e-2
        assert settings["n"] in (1, 3, 5, 7, 9) and type(settings["n"]) is int
        assert settings["size"] / before["size"] in (0.5, 1, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"space": {"learning_rat": [1]}}, "Did you mean `learning_rate`"),
        ({"space": {"gamma": [0.5, 1.5]}}, "gamma=1.5"),
        ({"space": {"gamma": FloatDistribution(0.5, 2)}}, "gamma=2"),
        ({"space": {"batch_size": FloatDistribution(16, 64)}}, "whole number"),
        ({"space": {"gamma": 0.5}}, r"write \[0.5\]"),
        ({"space": {"gamma": []}}, "is empty"),
        ({"space": {"actors": [1, 2]}}, "`fit_options`"),
        ({"space": dict.fromkeys(["gamma", "tau"], np.linspace(0.1, 1, 99))}, "29,403 trials"),
        ({"agents": {"a": functools.partial(krp.D3QN, gama=1)}}, "Did you mean `gamma`"),
        ({"agents": {"a": functools.partial(krp.D3QN, "CartPole-v1")}}, "positional"),
        ({"agents": {"a": "D3QN"}}, "such as `krp.D3QN`"),
        ({"agents": {}}, "`agents` is empty"),
        ({"agents": {"a": krp.SAC}}, "No agent fits any env"),
        ({"envs": ["CartPol-v1"]}, "^Unknown env"),
        ({"envs": [functools.partial(toy_envs.Toy, threading.Lock())]}, "cannot be copied"),
        ({"steps": None}, "budget"),
        ({"method": "grid"}, "'halving' or 'full' or 'pbt'"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"score": 3}, "function of an episode's logs"),
        ({"resume": True}, "name the sweep's folder"),
        ({"fit_options": {"steps": 5}}, "The sweep sets that"),
        ({"fit_options": {"actors": -1}}, "actors=-1"),
        ({"fit_options": {"checkpoint_every": None}}, "goes on from checkpoints"),
        ({"callbacks": [krp.callbacks.BestModels()]}, "watches one run"),
    ],
)
def test_bad_argument_is_refused_before_anything_starts(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        krp.sweep(**{"agents": {"a": krp.D3QN}, "envs": [toy_envs.Match], "steps": 99} | arguments)
    assert names_in() == []


def test_score_that_cannot_be_taken_names_what_there_is():
    assert Scorer(lambda logs: logs["info"]["x"] / logs["episode_length"])(0, 4, {"x": 2}) == 0.5
    with pytest.raises(ValueError, match=r"had the keys \['x'\]"):
        Scorer("y")(0, 4, {"x": 2})
    for value in (None, math.nan, "3"):
        with pytest.raises(ValueError, match="finite number"):
            Scorer("x")(0, 4, {"x": value})


def test_folder_of_a_newer_version_or_of_a_run_is_refused_untouched():
    sweep = functools.partial(krp.sweep, [krp.D3QN], [toy_envs.Match], steps=99, resume=True)
    for name, words in [
        ("sweep.json", "newer keras_rl_parallel"),
        ("config.json", "already holds"),
    ]:
        Path(name[:-5]).mkdir()
        (file := Path(name[:-5], name)).write_text('{"format_version": 99}')
        with pytest.raises(krp.RunError, match=words):
            sweep(run_dir=file.parent)
        assert names_in(file.parent) == [name]


class OneWorker:
    """A pool whose jobs run on a made-up clock, each candidate at its own steps a second."""

    gpu_use = None

    def __init__(self, speeds):
        self.now, self.kept, self.job, self._speeds = 0.0, (), None, speeds
        self.workers, self._steps = [self], {}

    @property
    def idle(self):
        return [] if self.job else [self]

    def start(self, job):
        self.job = job

    def finish(self):
        job, self.job = self.job, None
        number = json.loads(job.key)[0]
        speed, done = self._speeds[number], self._steps.get(job.key, 0)
        taken = max(1, min(job.steps - done, int(speed * job.seconds)))
        self.now += taken / speed
        self._steps[job.key] = steps = done + taken
        score = Score([number], 0, 0, 0, "shared", "best.keras")
        return job, Outcome(steps=steps, score=score, was_cut=steps < job.steps)


def played_round(speeds):
    """The first of two rounds, in 1,000 seconds. The candidates score in their order."""
    space = {"gamma": np.linspace(0.1, 0.9, len(speeds))}
    definition = defined(space, steps=None, seconds=1000, seeds=1, parallel=1)
    planner, record = planner_for(definition)
    planner.choose_terms(1000)
    record.rounds.append(round := planner.next_round(1000))
    pool = OneWorker(speeds)
    scheduler = rounds.RoundScheduler(
        definition, record, SweepFolder.at("sweep"), planner, pool, round, clock=lambda: pool.now
    )
    scheduler.set_deadlines(1000)
    while not scheduler.is_over:
        scheduler.dispatch(save_record=lambda: True)
        scheduler.complete(*pool.finish())
    selection.close_round(definition, record, round)
    return record


@pytest.mark.parametrize("speeds", [[100, 50, 200, 100], [0.2, 50, 200, 100]])
def test_rivals_get_the_same_steps_on_a_machine_far_slower_than_planned(speeds):
    record = played_round(speeds)
    (steps,) = {candidate.steps for candidate in record.candidates}
    assert steps >= 50
    assert [c.status for c in record.candidates] == ["dropped"] * 2 + ["training"] * 2


def test_when_time_runs_out_nobody_is_dropped_and_the_ranking_is_undecided():
    selection.finish(record := played_round([100, 100, 0.5, 100]))
    assert [c.status for c in record.candidates] == ["finished"] * 2 + ["undecided"] * 2
    assert "undecided" in ranking.verdict(record, "Match")
    assert ranking.winners(record, ["Match"], 1) == [record.candidates[1]]
    selection.reopen(record)
    assert {candidate.status for candidate in record.candidates} == {"training"}
