import functools
import math

import gymnasium
import keras
import numpy as np
import pytest
import toy_envs
from helpers import QUIET, Spy, policy_at, small_agent, weights_of

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of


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


def learned_q(env, n_step, **options):
    agent = small_agent(
        env, gamma=0.5, n_step=n_step, target_update_interval=10, epsilon_end=1.0, hidden=()
    )
    agent.fit(2500, actors=0, **options, **QUIET)
    return agent.model(env().reset()[0][None])[0]


@pytest.mark.filterwarnings("ignore:All 50 episodes")
@pytest.mark.parametrize("n_step", [1, 3, 8])
def test_time_limit_bootstraps(n_step):
    np.testing.assert_allclose(learned_q(toy_envs.Endless, n_step, max_episode_steps=5), 2, 0.02)


@pytest.mark.filterwarnings("ignore:All 50 episodes")
def test_termination_does_not_bootstrap():
    np.testing.assert_allclose(learned_q(functools.partial(toy_envs.Toy, 1), 3), 1, 0.02)


@pytest.mark.parametrize(("actors", "ratio"), [(0, 0.3), (1, 2.0), (4, 0.3), (4, 2.0)])
@pytest.mark.slow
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
    assert run_of(agent).learner.update.gradient_steps[0].optimizer.iterations == history.updates


def sync_run(seed=3, **options):
    agent = small_agent(toy_envs.Jittery, seed, prioritized=True)
    history = agent.fit(900, mode="sync", run_dir=None, verbose=0, **options)
    return weights_of(agent).tolist(), history.history, history.evaluations


@pytest.mark.parametrize(
    "options", [{"actors": 3}, {"actors": 2, "envs_per_actor": 2}, {"actors": 0}]
)
@pytest.mark.slow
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


def test_the_budget_that_runs_out_first_ends_the_run():
    history = small_agent().fit(steps=23, episodes=100, actors=0, **QUIET)
    assert (history.steps, history.stop_reason) == (23, "steps")


def test_users_model_is_the_start_and_holds_the_result():
    model = keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dense(2)])
    agent = small_agent(model=model, warmup_steps=50, gamma=0)
    model.set_weights([np.full_like(weights, 0.25) for weights in model.get_weights()])
    agent.fit(50, actors=0, **QUIET)
    assert agent.model is model and set(weights_of(agent)) == {0.25}
    agent.fit(500, actors=0, **QUIET)
    assert model.predict_on_batch(np.eye(2)).argmax(axis=1).tolist() == [0, 1]

    model.set_weights([np.zeros_like(weights) for weights in model.get_weights()])
    agent.fit(2, actors=0, **QUIET)
    assert 0 < np.abs(weights_of(agent)).max() < 0.1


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


def test_evaluation_that_falls_due_while_the_env_is_timed_is_not_skipped():
    history = small_agent().fit(200, actors=0, eval_every=50, run_dir=None, verbose=0)
    assert [logs["step"] // 50 for logs in history.evaluations] == [1, 2, 3, 4]


def test_endless_episode_trains_on_and_evaluation_stops_at_a_cap():
    agent = small_agent(toy_envs.Endless)
    with pytest.warns(UserWarning, match="had not ended after 1,000 steps") as warned:
        history = agent.fit(3000, eval_every=1000, eval_episodes=2, run_dir=None, verbose=0)
    assert len(warned) == 1 and history.steps == 3000 and history.history["step"] == []
    assert [logs["capped"] for logs in history.evaluations] == [2, 2, 2]
    with pytest.warns(UserWarning, match="10,000 steps"):
        assert agent.evaluate(1, actors=0, verbose=0).lengths == [10_000]
    assert agent.evaluate(1, actors=0, max_episode_steps=7, verbose=0).lengths == [7]


def test_constant_returns_warn_once():
    with pytest.warns(UserWarning, match="same return, 5.*ignores the action") as warned:
        small_agent(toy_envs.Toy).fit(1000, actors=0, **QUIET)
    assert len(warned) == 1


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


def test_evaluation_statistics():
    result = krp.Evaluation([1.0, 3.0], [1, 1])
    assert (result.mean, result.std, result.ci95) == (2, 1, 12.706)
    assert krp.Evaluation([1.0, 3.0] * 5, [1] * 10).ci95 == pytest.approx(2.262 / 3, rel=1e-3)
    assert krp.Evaluation([1.0], [1]).ci95 == math.inf


def test_divergence_is_an_error_that_keeps_finite_weights():
    class Huge(toy_envs.Match):
        def observe(self):
            return super().observe() * 1e20

    agent = small_agent(Huge, optimizer="sgd", learning_rate=1e20, max_grad_norm=None)
    with pytest.raises(krp.DivergenceError, match="learning_rate"):
        agent.fit(1000, actors=0, run_dir="run", verbose=0)
    assert np.isfinite(weights_of(agent)).all() and np.isfinite(weights_of(krp.load("run"))).all()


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


def test_auto_warmup_is_a_tenth_of_an_episode_budget():
    agent = krp.D3QN(functools.partial(toy_envs.Match, 2), hidden=[4])
    history = agent.fit(episodes=200, actors=0, mode="sync", send_every=2, **QUIET)
    assert (history.steps, history.updates) == (400, (400 - 40) // 2)


def test_fit_that_ends_within_the_warmup_says_so():
    with pytest.warns(UserWarning, match="10 steps do not get past the warm-up of 20"):
        small_agent().fit(10, actors=0, **QUIET)


def test_fit_that_fails_at_once_leaves_the_schedule_open():
    env = toy_envs.Match()
    agent, env.step = small_agent(env, epsilon_end=0.25), None
    with pytest.raises(krp.EnvError), pytest.warns(UserWarning, match="restarted"):
        agent.fit(10**6, actors=0, **QUIET)
    del env.step
    assert policy_at(agent, agent.fit(100, actors=0, **QUIET).steps).epsilon == 0.25


def test_evaluation_does_not_move_where_a_sync_episode_budget_ends():
    def run(eval_every):
        agent = small_agent()
        options = QUIET | {"eval_every": eval_every, "send_every": 13}
        return agent.fit(episodes=30, mode="sync", actors=0, **options).steps, weights_of(agent)

    np.testing.assert_equal(run(13), run(None))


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


def test_single_env_can_be_evaluated_once_training_has_let_go_of_it(tmp_path):
    class Scoring(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            with pytest.raises(RuntimeError, match="single env"):
                self.agent.evaluate()

        def on_train_end(self, logs):
            self.result = self.agent.evaluate(1, verbose=0)

    callback = Scoring()
    agent = small_agent(functools.partial(toy_envs.Exclusive, tmp_path / "lock"))
    agent.fit(22, actors=0, callbacks=[callback], **QUIET)
    assert callback.result.lengths == [5]
