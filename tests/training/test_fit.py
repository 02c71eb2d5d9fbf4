import functools
import math

import keras
import numpy as np
import pytest
import toy_envs
from helpers import QUIET, policy_at, small_agent, weights_of

import keras_rl_parallel as krp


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


def test_evaluation_that_falls_due_while_the_env_is_timed_is_not_skipped():
    history = small_agent().fit(200, actors=0, eval_every=50, run_dir=None, verbose=0)
    assert [logs["step"] // 50 for logs in history.evaluations] == [1, 2, 3, 4]


def test_constant_returns_warn_once():
    with pytest.warns(UserWarning, match="same return, 5.*ignores the action") as warned:
        small_agent(toy_envs.Toy).fit(1000, actors=0, **QUIET)
    assert len(warned) == 1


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
