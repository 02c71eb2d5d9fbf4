"""Whole runs with actor processes."""

import functools
import json

import gymnasium
import numpy as np
import pytest
import toy_envs
from helpers import QUIET, Spy, policy_at, run_python, small_agent, weights_of, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.training.time_split import PARTS


def test_learns_with_default_settings():
    agent = krp.D3QN(toy_envs.Match)
    agent.fit(2000, verbose=0)
    assert agent.restore_best().evaluate(20, verbose=0).mean == 5


def test_learns_from_discrete_observations_with_priorities():
    class Shifted(toy_envs.Match):
        observation_space = gymnasium.spaces.Discrete(2, start=5)

        def observe(self):
            return 5 + super().observe().argmax()

    agent = small_agent(Shifted, prioritized=True)
    agent.fit(1000, **QUIET)
    assert agent.predict([5, 6]).tolist() == [0, 1]


@pytest.mark.parametrize(("actors", "ratio"), [(0, 0.3), (1, 2.0), (4, 0.3), (4, 2.0)])
def test_updates_per_step_holds_throughout(actors, ratio):
    leads = []

    class Lead(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            history = self.agent.history
            leads.append(max(0, history.steps - 100) - history.updates / ratio)

    def uneven_env(index):
        return toy_envs.Sleepy(0.002) if index == 1 else toy_envs.Match()

    agent = small_agent(uneven_env, updates_per_step=ratio, warmup_steps=100)
    history = agent.fit(6000, actors=actors, envs_per_actor=1, callbacks=[Lead()], **QUIET)
    assert (history.steps, history.updates) == (6000, round(5900 * ratio))
    assert min(leads) >= 0 and max(leads) <= 0.02 * 6000
    with (learner := run_of(agent).learner).keras_variables():
        assert learner.update.gradient_steps[0].optimizer.iterations == history.updates


def sync_run(seed=3, **options):
    agent = small_agent(toy_envs.Jittery, seed, prioritized=True)
    history = agent.fit(900, mode="sync", run_dir=None, verbose=0, **options)
    return weights_of(agent).tolist(), history.history, history.evaluations


@pytest.mark.parametrize(
    "options", [{"actors": 3}, {"actors": 2, "envs_per_actor": 2}, {"actors": 0}]
)
def test_sync_runs_repeat_whatever_the_timing_and_evaluation(options):
    first, second = (sync_run(eval_every=200, **options) for _ in range(2))
    assert first == second and len(first[2]) == 5
    assert sync_run(eval_every=None, **options)[:2] == first[:2]


def test_sync_runs_repeat_with_every_auto_value_and_differ_by_seed():
    assert sync_run() == sync_run() != sync_run(seed=4)


def test_second_fit_trains_on_with_its_schedule_folder_and_history():
    agent = small_agent(epsilon_start=1.0, epsilon_end=0.0, epsilon_decay_steps=400)
    first = agent.fit(100, actors=0, verbose=0)
    assert policy_at(agent, first.steps).epsilon == 0.75
    second = agent.fit(100, actors=1, verbose=0)
    assert policy_at(agent, second.steps).epsilon == 0.5
    assert (first.steps, first.updates, second.steps, second.updates) == (100, 40, 200, 90)
    assert second is agent.history and second.run_dir == first.run_dir
    assert second.history["step"][:20] == first.history["step"] == list(range(5, 101, 5))
    assert len((second.run_dir / "episodes.csv").read_text().splitlines()) == 1 + 40


def test_episode_budget_is_exact_and_epsilon_still_decays():
    agent = small_agent(epsilon_end=0.0)
    history = agent.fit(episodes=200, actors=2, **QUIET)
    returns = history.history["episode_return"]
    assert (len(returns), history.stop_reason) == (200, "episodes")
    assert np.mean(returns[:10]) < 4 and np.mean(returns[-20:]) == 5


def test_evaluation_uses_eval_env_and_shared_seeds():
    agent = small_agent(toy_envs.Jittery, warmup_steps=1000)
    history = agent.fit(
        300,
        actors=2,
        eval_every=100,
        eval_episodes=5,
        eval_env=functools.partial(toy_envs.Jittery, length=40),
        run_dir=None,
        verbose=0,
    )
    first, *later = history.evaluations
    assert first["lengths"] == [40] * 5 and later
    assert all(logs["returns"] == first["returns"] for logs in later)


def test_endless_episode_trains_on_and_evaluation_stops_at_a_cap():
    agent = small_agent(toy_envs.Endless)
    with pytest.warns(UserWarning, match="had not ended after 1,000 steps") as warned:
        history = agent.fit(3000, eval_every=1000, eval_episodes=2, run_dir=None, verbose=0)
    assert len(warned) == 1 and history.steps == 3000 and history.history["step"] == []
    assert [logs["capped"] for logs in history.evaluations] == [2, 2, 2]
    with pytest.warns(UserWarning, match="10,000 steps"):
        assert agent.evaluate(1, actors=0, verbose=0).lengths == [10_000]
    assert agent.evaluate(1, actors=0, max_episode_steps=7, verbose=0).lengths == [7]


def test_evaluate_gives_the_same_episodes_on_any_number_of_actors():
    agent = krp.D3QN("CartPole-v1", seed=0)
    here, apart = (agent.evaluate(6, actors=n, seed=10, verbose=0) for n in (0, 2))
    env, expected = gymnasium.make("CartPole-v1"), []
    for seed in range(10, 16):
        (observation, _), over = env.reset(seed=seed), False
        expected.append(0)
        while not over:
            observation, reward, over, _, _ = env.step(agent.predict(observation))
            expected[-1] += reward
    assert here.returns == apart.returns == here.lengths == expected


def test_failing_callback_keeps_the_work_and_the_agent_trains_on():
    class Failing(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            if episode == 30:
                raise KeyError("mine")

    agent, spy = small_agent(), Spy()
    with pytest.raises(KeyError, match="mine"):
        agent.fit(1000, actors=1, run_dir="run", verbose=0, callbacks=[Failing(), spy])
    assert spy.events[-1][1]["stop_reason"] == "error"
    assert krp.load("run").history.steps > 0
    history = agent.fit(100, actors=0, **QUIET)
    assert history.updates == (history.steps - 20) // 2


def test_callbacks_may_set_the_first_weights_and_evaluate():
    class Meddling(krp.callbacks.Callback):
        def on_train_begin(self, logs):
            model = self.agent.model
            model.set_weights([np.zeros_like(weights) for weights in model.get_weights()])

        def on_episode_end(self, episode, logs):
            if episode == 0:
                self.during = self.agent.evaluate(1, verbose=0)

    agent, callback = small_agent(normalize_observations=False), Meddling()
    agent.fit(22, callbacks=[callback], **QUIET)
    assert np.abs(weights_of(agent)).max() < 0.02 and callback.during.lengths == [5]


def test_env_bound_run_says_so_and_suggests_actors_and_the_preset(capsys):
    agent = small_agent(functools.partial(toy_envs.Sleepy, 0.02))
    history = agent.fit(150, actors=1, eval_every=None, verbose=2)
    assert history.bottleneck == "env" and list(history.busy) == list(PARTS)
    output = capsys.readouterr().out
    assert "Bottleneck: env. Raise `actors` from 1" in output and "sample_efficient" in output
    events = EventAccumulator(str(history.run_dir / "tensorboard")).Reload()
    assert b"Bottleneck: env" in events.Tensors("bottleneck")[0].tensor_proto.string_val[0]
    peaks = {part: max(point.value for point in events.Scalars(f"busy/{part}")) for part in PARTS}
    assert max(peaks, key=peaks.get) == "env"


def test_learner_bound_run_says_so(capsys):
    agent = small_agent(hidden=(256, 256), batch_size=128, updates_per_step=8, prioritized=False)
    assert agent.fit(100, **QUIET | {"verbose": 2}).bottleneck == "update"
    output = capsys.readouterr().out
    assert "Lower `updates_per_step`" in output and "sample_efficient" not in output


def test_warm_up_begins_while_tensorflow_loads_and_its_steps_count_once():
    script = """
        import json, sys, time
        import toy_envs
        import keras_rl_parallel as krp
        from keras_rl_parallel.callbacks.base import BuiltInCallback

        class Stamping(toy_envs.Match):
            def info(self):
                return {"at": time.time()}

        class Watch(BuiltInCallback):  # A user's own `on_train_begin` would put the warm-up off.
            stamps = []

            def on_train_begin(self, logs):
                self.begun = time.time()

            def on_episode_end(self, episode, logs):
                self.stamps.append(logs["info"]["at"])

        agent = krp.D3QN(Stamping, hidden=(8,), warmup_steps=100, epsilon_decay_steps=500)
        history = agent.fit(600, actors=2, callbacks=[watch := Watch()], eval_every=None, verbose=0)
        early = sum(at < watch.begun for at in watch.stamps)
        print(json.dumps([early, history.steps, history.updates, len(watch.stamps)]))
    """
    early, steps, updates, episodes = json.loads(run_python(write("s.py", script)).stdout)
    # Epsilon stays above 0.9 for 50 steps, which is ten episodes.
    assert 1 <= early <= 10 and (steps, updates) == (600, 250) and 110 < episodes <= 120


def test_the_best_model_of_a_gamble_is_chosen_on_enough_episodes():
    agent = krp.D3QN(toy_envs.Gamble, seed=0)
    history = agent.fit(8000, run_dir=None, verbose=0)
    assert "best model beats" in history.verdict
    assert agent.restore_best().predict(np.eye(2)).tolist() == [0, 1]
