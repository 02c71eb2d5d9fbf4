"""What the trainer asks of actors and the learner, and when, on a fake clock."""

import collections
import itertools

import numpy as np
import pytest
from helpers import Spy
from simulation import FakeLearner, Simulation

import keras_rl_parallel as krp


class Lead(krp.callbacks.Callback):
    """The most steps by which the actors were ahead of the learner."""

    most = 0

    def on_episode_end(self, episode, logs):
        self.most = max(self.most, logs["step"] - 100 - 2 * self.agent.history.updates)


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("update_seconds", [1e-5, 1])
@pytest.mark.parametrize("ratio", [0.3, 2])
def test_steps_and_updates_are_exact_whichever_side_is_slow(mode, update_seconds, ratio):
    run = Simulation(
        update_seconds=update_seconds,
        settings={"updates_per_step": ratio},
        steps=503,
        actors=3,
        mode=mode,
    ).train()
    assert run.history.steps == sum(request.steps for _, request, _ in run.pool.sent) == 503
    assert run.history.updates == run.learner.updates == int(403 * ratio)


def test_actors_wait_for_a_slow_learner_which_never_waits_for_them():
    lead = Lead()
    run = Simulation(update_seconds=1, callbacks=[lead], steps=1000, actors=2, send_every=10)
    assert run.train().clock() == pytest.approx(run.learner.busy_seconds, abs=1)
    assert 0 < lead.most <= 5 * 10 + 10 + 2  # Two requests each, one for the learner, and the last.


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_gpus_blocks_are_whole_groups_and_no_update_is_lost(mode, monkeypatch):
    monkeypatch.setattr(FakeLearner, "updates_together", 4)
    run = Simulation(update_seconds=1, steps=503, actors=2, send_every=10, mode=mode).train()
    counts = [len(block.weights) for block in run.learner.blocks]
    assert sum(counts) == 201 and max(counts) >= 4
    assert all(count < 4 or count % 4 == 0 for count in counts)


def test_a_slow_actor_holds_nobody_up_and_its_steps_are_used():
    run = Simulation(lambda actor: [1, 0.01][actor], steps=1000, actors=2, send_every=1).train()
    steps = collections.Counter(run.history.history["actor"])
    assert run.clock() < 1.25 * 10 and 8 <= steps[0] <= 12


def test_sync_mode_trains_on_the_same_batches_whatever_the_timing():
    def batches(seed, mode):
        rng = np.random.default_rng(seed)
        options = {"steps": 400, "actors": 3, "send_every": 8, "mode": mode}
        run = Simulation(lambda actor: rng.exponential(0.01), 0.1**seed, **options).train()
        return [block.transitions.observation.tolist() for block in run.learner.blocks]

    assert batches(1, "sync") == batches(4, "sync")
    assert batches(1, "async") != batches(4, "async")


def test_actors_get_the_latest_weights_that_have_come_back():
    run = Simulation(steps=600, actors=1, send_every=10).train()
    lags = [
        (request.first_step - 100) / 2 - context.weights.updates
        for _, request, context in run.pool.sent
        if request.first_step > 100
    ]
    assert lags and max(lags) <= 2 * 10 / 2  # The two requests that an actor has in hand.


@pytest.mark.filterwarnings("ignore:.*It broke")
@pytest.mark.parametrize("mode", ["async", "sync"])
def test_what_a_fault_loses_is_asked_for_again(mode):
    run = Simulation(
        fails=lambda actor, number: actor == 1 and number % 3 == 0,
        steps=600,
        actors=2,
        send_every=20,
        eval_every=100,
        eval_episodes=4,
        mode=mode,
    ).train()
    assert (run.history.steps, run.history.updates) == (600, 250)
    assert run.history.restarts == sum(actor == 1 for actor, _, _ in run.pool.sent) // 3 > 2
    assert [len(each["returns"]) for each in run.history.evaluations] == [4] * 6


def test_evaluations_come_on_time_on_the_same_seeds_and_the_last_weights_get_one():
    options = {"steps": 950, "actors": 2, "send_every": 10, "eval_every": 300, "eval_episodes": 5}
    run = Simulation(callbacks=[spy := Spy()], **options).train()
    assert [logs["step"] // 20 * 20 for logs in spy.evaluations] == [300, 600, 900, 940]
    assert [*collections.Counter(seed for _, seed in run.pool.evaluated).values()] == [4] * 5
    assert run.pool.sent[-1][1].finish_evaluations and run.history.updates == 425


def test_checkpoints_follow_the_clock_and_count_the_blocks_in_flight():
    run = Simulation(update_seconds=0.5, steps=1100, actors=1, checkpoint_every=60)
    times, missed = zip(*run.train().checkpoints, strict=True)
    assert len(times) == 3 and set(missed) == {0}
    assert all(60 <= b - a <= 60 + 3 * 8 for a, b in itertools.pairwise([0, *times]))


def test_a_stop_counts_no_later_step_and_runs_the_updates_that_are_due():
    class Stop(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            self.agent.stop_training = episode == 299

    run = Simulation(update_seconds=0.1, callbacks=[Stop()], steps=9999, actors=3, send_every=10)
    history = run.train().history
    assert len(history.history["step"]) == 300 and 300 <= history.steps < 310
    assert history.updates == (history.steps - 100) // 2


def test_a_budget_of_episodes_is_met_exactly():
    run = Simulation(episodes=333, actors=4, send_every=7).train()
    assert len(run.history.history["step"]) == 333


def test_a_job_runs_between_the_updates_that_were_due_and_the_later_ones():
    class Asks(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            if episode in (200, 300):
                due = (self.agent.history.steps - 100) // 2
                run.trainer.after_due_updates(lambda: found.append(run.learner.updates - due))

    found = []
    (run := Simulation(update_seconds=0.1, callbacks=[Asks()], steps=500, actors=2)).train()
    assert found == [0, 0]


def test_an_env_that_only_waits_gets_more_actors_than_cores_once_it_is_timed():
    run = Simulation(lambda actor: 1.0, steps=400).train()
    assert len(run.pool) == 32 and run.clock() < 3 + 2 * 400 / 32


def test_weights_that_are_not_finite_end_the_run_and_never_reach_an_actor():
    run = Simulation(steps=1000, actors=2)
    run.learner.diverges_at = 50
    with pytest.raises(krp.DivergenceError, match="learning_rate"):
        run.train()
    assert all(np.isfinite(context.weights.weights).all() for _, _, context in run.pool.sent)
    assert run.history.updates < 50


def test_budget_of_seconds_ends_the_run_and_its_schedules_follow_it():
    run = Simulation(seconds=100, actors=1, settings={"warmup_steps": 0}).train()
    assert 100 <= run.history.seconds < 101 and 9900 < run.history.steps <= 10_100
    epsilons = {r.first_step: r.policy.scalars()["epsilon"] for _, r, _ in run.pool.sent}
    halfway = min(step for step, epsilon in epsilons.items() if epsilon < 0.52)
    assert halfway == pytest.approx(run.history.steps / 10, rel=0.1)


def test_resumed_runs_progress_counts_from_where_it_began():
    class Watch(krp.callbacks.Callback):
        def on_progress(self, progress):
            seen.append((progress.step, progress.fraction))

    seen = []
    Simulation(steps=1000, first_step=800, callbacks=[Watch()]).train()
    assert seen[0][1] < 0.1 and all(x == pytest.approx((step - 800) / 200) for step, x in seen)


@pytest.mark.parametrize(
    ("settings", "options", "ratio"),
    [
        ({}, {}, 2),
        ({}, {"update_seconds": 0.6}, 1),
        ({}, {"update_seconds": 1.5}, 0.5),
        ({}, {"mode": "sync"}, 0.5),
        ({}, {"step_seconds": lambda actor: 0.001, "update_seconds": 1e-5}, 0.5),
        ({"extra_updates": False}, {}, 0.5),
    ],
)
def test_slow_envs_idle_time_goes_to_extra_updates_and_costs_no_steps(settings, options, ratio):
    options = {"step_seconds": lambda actor: 1.0} | options
    run = Simulation(steps=600, actors=1, settings={"extra_updates": True} | settings, **options)
    assert run.train().history.updates == pytest.approx(500 * ratio, rel=0.02)
    assert run.clock() < 1.01 * 600 * options["step_seconds"](0)


def test_extra_updates_are_the_default_only_where_the_user_has_not_chosen():
    def has_them(**settings):
        return krp.D3QN("CartPole-v1", **settings).config.extra_updates

    assert has_them() and not has_them(updates_per_step=0.5)
