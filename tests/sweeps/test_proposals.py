"""Optuna proposes a sweep's later settings from its earlier results."""

import json
import math
import pickle

import numpy as np
import pytest
from optuna.distributions import FloatDistribution
from sweep_fixtures import defined, planner_for

from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.messages import Outcome
from keras_rl_parallel.sweeps.records import Score
from keras_rl_parallel.sweeps.rounds import RoundScheduler

RANGE = {"learning_rate": FloatDistribution(1e-7, 1, log=True)}


class Worker:
    kept, job = (), None

    def start(self, job):
        self.job = job


class Pool:
    gpu_use = None

    def __init__(self, size):
        self.workers = [Worker() for _ in range(size)]

    @property
    def idle(self):
        return [worker for worker in self.workers if not worker.job]


def distance(settings):
    return abs(math.log10(settings["learning_rate"] / 1e-3))


def first_round(space, workers, seed=0, finishing_seed=0, trials=32):
    """The settings as drawn and as trained. A learning rate of 1e-3 scores best."""
    options = {"trials": trials, "seeds": [seed], "parallel": workers, "method": "full"}
    planner, record = planner_for(definition := defined(space, **options))
    planner.choose_terms(math.inf)
    record.rounds.append(round := planner.next_round(math.inf))
    drawn, stored = ([candidate.settings for candidate in record.candidates] for _ in range(2))
    pool, rng = Pool(workers), np.random.default_rng(finishing_seed)
    scheduler = RoundScheduler(definition, record, SweepFolder.at("sweep"), planner, pool, round)

    def save_record():
        stored[:] = [candidate.settings for candidate in record.candidates]
        return True

    while not scheduler.is_over:
        scheduler.dispatch(save_record)
        worker = rng.choice([worker for worker in pool.workers if worker.job])
        job, worker.job = worker.job, None
        settings = pickle.loads(job.pickled_spec).settings
        assert settings == stored[json.loads(job.key)[0]]  # Or a killed sweep would mix two.
        score = Score([-distance(settings)], 0, 0, 0, "shared", "best.keras")
        scheduler.complete(job, Outcome(steps=job.steps, score=score))
    return drawn, stored


def test_later_trials_are_nearer_the_best_value_than_random_ones():
    rounds = [first_round(RANGE, workers=2, seed=seed) for seed in range(5)]
    drawn, trained = (
        np.mean([[*map(distance, each[side][16:])] for each in rounds]) for side in (0, 1)
    )
    assert trained < 0.7 * drawn


def test_proposals_do_not_depend_on_which_trial_finishes_first():
    (drawn, first), (_, second) = (first_round(RANGE, 3, finishing_seed=n) for n in (0, 1))
    assert first == second and first[:6] == drawn[:6] and first[6] != drawn[6]


@pytest.mark.parametrize(
    ("space", "workers"), [(RANGE, 8), ({"learning_rate": np.logspace(-6, 0, 20)}, 1)]
)
def test_nothing_is_proposed_if_all_trials_run_at_once_or_there_is_no_range(space, workers):
    drawn, trained = first_round(space, workers, trials=8)
    assert drawn == trained
