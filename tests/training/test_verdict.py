"""A run knows what a random policy earns, and says whether its best model does better."""

import functools

import numpy as np
import pytest
import toy_envs
from helpers import QUIET, small_agent

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main
from keras_rl_parallel.common.text import number
from keras_rl_parallel.training.verdict import Baseline, judge

HERE = {"actors": 0, "mode": "sync", "run_dir": None, "verbose": 2}


def test_a_run_that_learns_says_so_before_any_advice_and_keeps_it(capsys):
    env = functools.partial(toy_envs.Recall, pay=1e-5)
    history = small_agent(env, warmup_steps=300).fit(2000, **HERE | {"run_dir": "run"})
    warm_up = history.history["episode_return"][:50]
    assert (
        history.baseline
        == pytest.approx(np.mean(warm_up), rel=0.03)
        == pytest.approx(1e-5, rel=0.3)
    )
    assert history.verdict.startswith("The best model beats a random policy: 6e-05 against ")
    out = capsys.readouterr().out
    assert "Best model: evaluation 6e-05 at" in out and "So far" not in out
    assert out.index(history.verdict) < out.index("Bottleneck")
    for stored in (krp.load("run").history, small_agent(env).fit(2000, run_dir="run", resume=True)):
        assert (stored.baseline, stored.verdict) == (history.baseline, history.verdict)
    main(["status", "run"])
    assert f"verdict: {history.verdict}" in capsys.readouterr().out


def test_random_episodes_are_played_when_the_warm_up_has_none_or_is_of_another_env():
    long = functools.partial(toy_envs.Match, length=200)
    for env, eval_env in [(long, None), (toy_envs.Match, long)]:
        history = small_agent(env).fit(100, eval_env=eval_env, **HERE)
        assert history.baseline == pytest.approx(100, abs=8) and len(history.evaluations) == 1


def test_a_loaded_model_and_a_changed_limit_get_a_baseline_of_their_own():
    (agent := small_agent(functools.partial(toy_envs.Match, length=200))).fit(100, **HERE)
    agent.save("model.keras")
    assert agent.fit(50, max_episode_steps=20, **HERE).baseline == pytest.approx(10, abs=2.5)
    assert krp.load("model.keras", toy_envs.Match).fit(50, **HERE).baseline == pytest.approx(
        2.5, abs=1.2
    )


def test_without_evaluation_it_goes_by_training_and_plays_nothing_more():
    assert "in training beats" in small_agent().fit(500, actors=0, **QUIET).verdict
    history = small_agent(functools.partial(toy_envs.Match, length=200)).fit(100, actors=0, **QUIET)
    assert history.baseline is None and "no random episode has ended" in history.verdict


@pytest.mark.filterwarnings("ignore:All 50 episodes")
def test_a_run_that_goes_nowhere_says_why_early_and_gives_no_advice_on_speed(capsys):
    env = functools.partial(toy_envs.Corridor, 99)
    history = small_agent(env).fit(1000, max_episode_steps=10, **HERE)
    assert "does not beat a random policy (0 against 0): no episode has earned" in history.verdict
    out = capsys.readouterr().out
    assert out.count("So far: ") == 1 and "Bottleneck" not in out
    assert out.index("So far: ") < out.index("Finished") < out.index(history.verdict)


def test_a_constant_action_is_named_in_the_envs_terms():
    class Blind(toy_envs.Match):
        action_space = type(toy_envs.Match.action_space)(2, start=7)

        def observe(self):
            return 0 * super().observe()

        def reward(self, action):
            return super().reward(action - 7)

    verdict = small_agent(Blind).fit(1000, **HERE).verdict
    assert "same action, 7," in verdict or "same action, 8," in verdict


@pytest.mark.filterwarnings("error")
def test_shortening_episodes_are_progress():
    history = small_agent(toy_envs.Corridor, gamma=0.9, warmup_steps=300).fit(1500, **HERE)
    assert "beats a random policy on time: it earns the same 1 in 3 steps" in history.verdict


def test_a_run_that_is_set_to_take_no_random_action_plays_no_random_policy():
    class Capacity(toy_envs.Slope):
        def reward(self, action):
            assert abs(action[0]) < 0.2
            return 0.0

    still = {"noise_std": 0.01, "warmup_steps": 0, "learning_rate": 1e-9, "hidden": (4,)}
    history = krp.TD3(Capacity(is_continuous=True), **still).fit(50, **HERE)
    assert history.evaluations and (history.baseline, history.restarts) == (None, 0)


def history_of(training, evaluations):
    history = krp.History(updates=1)
    steps = list(range(1, len(training) + 1))
    history.history |= {"episode_return": list(training), "episode_length": steps, "step": steps}
    for step, returns in enumerate(evaluations):
        logs = {"step": step, "mean": np.mean(returns), "returns": list(returns)}
        history.evaluations.append(logs | {"lengths": [1] * len(returns)})
    return history


def test_the_luckiest_of_many_evaluations_is_seldom_taken_for_learning():
    rng = np.random.default_rng(0)

    def share_of_wins(gain):
        verdicts = [
            judge(
                history_of(rng.normal(size=200), rng.normal(gain, size=(20, 20))),
                Baseline(rng.normal(size=30).tolist(), [1] * 30),
                None,
            )
            for _ in range(200)
        ]
        return np.mean([not verdict.is_bad for verdict in verdicts])

    assert share_of_wins(0) < 0.08 and share_of_wins(1) > 0.85


@pytest.mark.parametrize(
    ("training", "evaluation", "cause"),
    [
        ([-200] * 40, [-200] * 5, "had the same return"),
        ([-200, -190, -210], [-205, -204], "too few episodes (3)"),
        (np.linspace(-900, -300, 80), [-300, -290], "still rising"),
        ([-200, -220] * 40, [-300, -290], "have not risen"),
    ],
)
def test_the_likely_cause(training, evaluation, cause):
    verdict = judge(history_of(training, [evaluation]), Baseline([-200] * 5, [1] * 5), None)
    assert verdict.is_bad and cause in verdict.sentence


def test_an_unlucky_evaluation_does_not_outweigh_training():
    history = history_of([100, 0, 0, 0] * 200, [[100] + [0] * 19])
    verdict = judge(history, Baseline(([100] + [0] * 4 + [5] * 5) * 100, [1] * 1000), None)
    assert not verdict.is_bad and "too short to show it (5 against 12.5)" in verdict.sentence


def test_scores_of_any_size_keep_their_digits():
    values = (0.0, 1.23456e-7, 0.001, -21.456, 500.0, -148_260.4)
    assert [*map(number, values)] == ["0", "1.235e-07", "0.001", "-21.46", "500", "-148,260"]
    assert number(100.0004, unlike=100.0001) == "100.0004"
