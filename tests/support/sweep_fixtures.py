"""Sweeps that are defined, profiled and scored without a worker."""

import numpy as np
import toy_envs

import keras_rl_parallel as krp
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.options import SweepOptions
from keras_rl_parallel.sweeps.planning import Capacity, Planner
from keras_rl_parallel.sweeps.records import EnvProfile, Score

GB = 1 << 30


def defined(space=None, agents=None, envs=(toy_envs.Match,), fit_options=None, **options):
    options = SweepOptions(**{"steps": 16_000} | options)
    return Definition(agents or {"a": krp.D3QN}, envs, space, None, fit_options, options)


def profiled(definition, step_seconds=1e-5, busy_share=1.0):
    record = definition.new_record()
    for env in definition.envs:
        record.profiles[env] = EnvProfile(
            step_seconds, busy_share, 0.3, 20, GB // 20, [1, 3] * 20, 2, 200
        )
    return record


def planner_for(definition, cores=8, memory=64 * GB, gpus=0, **pace):
    record = profiled(definition, **pace)
    return Planner(definition, record, Capacity(cores, memory, gpus, GB // 2, 4.0)), record


def scored(*candidates):
    """Each candidate is a list of seeds, and each seed a list of episodes."""
    definition = defined(
        {"gamma": np.linspace(0.1, 0.9, len(candidates))}, seeds=len(candidates[0])
    )
    record = profiled(definition)
    for candidate, seeds in zip(record.candidates, candidates, strict=True):
        candidate.status = "finished"
        for trial, values in zip(candidate.trials, seeds, strict=True):
            trial.steps, trial.score = 100, Score(values, 0, 0, 0, "fresh", "best.keras")
    return definition, record
