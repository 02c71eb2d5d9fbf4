import dataclasses

import pytest
from helpers import write

from keras_rl_parallel.common import machine
from keras_rl_parallel.training.options import Budget, FitOptions
from keras_rl_parallel.training.plan import Measurements, make_plan


def plan(step_seconds, steps=1_000_000, facts=None, **options):
    usual = Measurements(
        budget=Budget(steps, None),
        episode_limit=500,
        step_seconds=step_seconds,
        busy_share=1.0,
        learner_seconds_per_step=100e-6,
        steps_per_block=256,
        buffer_size=100_000,
        cores=16,
        actors_that_fit=100,
        is_local=False,
        can_copy=True,
    )
    facts = dataclasses.replace(usual, **facts or {})
    return make_plan(FitOptions(steps=steps, **options), facts)


def test_very_fast_env_gets_one_actor_with_many_envs():
    fast = plan(15e-6, facts={"learner_seconds_per_step": 25e-6})
    assert (fast.actors, fast.envs_per_actor, fast.send_every) == (1, 64, 256)


def test_one_env_trains_where_that_keeps_the_learner_busy_and_evaluation_is_still_batched():
    fast = plan(10e-6, facts={"learner_seconds_per_step": 600e-6})
    assert (fast.actors, fast.envs_per_actor, fast.evaluation_envs) == (1, 1, 20)
    assert plan(10e-6, actors=1, envs_per_actor=1).evaluation_envs == 0


def test_a_quick_learner_gets_a_few_envs_so_that_the_actor_leaves_it_the_cores():
    assert plan(10e-6, facts={"learner_seconds_per_step": 150e-6}).envs_per_actor == 4


def test_slow_env_gets_every_core_single_steps_and_little_evaluation():
    slow = plan(0.1)
    assert (slow.actors, slow.envs_per_actor, slow.send_every) == (16, 1, 1)
    assert (slow.eval_episodes, slow.evaluation_envs) == (3, 0)


def test_env_that_waits_gets_more_actors_than_cores():
    assert plan(0.1, facts={"cores": 2, "busy_share": 0.2}).actors == 8
    assert plan(0.1, facts={"cores": 2, "busy_share": 0.0, "actors_that_fit": 5}).actors == 5


def test_auto_respects_cores_memory_and_budget():
    assert plan(0.1, facts={"cores": 1}).actors == 1
    assert plan(0.1, facts={"actors_that_fit": 3}).actors == 3
    assert plan(0.1, steps=10_000).actors == 5  # Four episodes of 500 steps each.
    quick = {"learner_seconds_per_step": 20e-6}
    assert (
        plan(10e-6, steps=60_000, facts=quick | {"episode_limit": 1500}, actors=1).envs_per_actor
        == 5
    )


def test_actors_get_the_learners_core_too_once_it_would_wait_for_them():
    facts = {"cores": 2, "learner_seconds_per_step": 12e-6}
    assert [plan(seconds, facts=facts).actors for seconds in (8e-6, 15e-6)] == [1, 2]


def test_a_short_run_gets_few_envs_as_more_would_save_no_time():
    quick = {"learner_seconds_per_step": 5e-6, "episode_limit": 6}
    counts = [plan(10e-6, steps, quick).envs_per_actor for steps in (2400, 20_000, 600_000)]
    assert counts == [1, 3, 64]


def test_given_numbers_are_kept():
    given = plan(10e-6, actors=3, envs_per_actor=2, send_every=10, eval_episodes=4)
    assert dataclasses.astuple(given)[:5] == (3, 2, 2, 10, 4)


def test_local_run_keeps_to_a_single_env():
    assert plan(10e-6, actors=0, facts={"is_local": True}).envs_per_actor == 1


def test_chunks_fit_a_small_replay():
    assert plan(10e-6, facts={"buffer_size": 32}).send_every <= 16


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_container_cpu_limit_counts(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in files.items():
        write(name, text)
    assert machine.usable_cores(tmp_path) == cores


def test_container_memory_limit_counts(tmp_path):
    write("memory.max", "123456\n")
    assert machine.total_memory(tmp_path) == 123456
