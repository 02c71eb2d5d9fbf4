"""Algorithms from outside the package, made with `krp.extend` alone."""

import ast
import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import ROOT, SMALL, weights_of, write

import keras_rl_parallel as krp
from keras_rl_parallel import extend
from keras_rl_parallel.algorithms.base import ALGORITHMS
from keras_rl_parallel.extend import keras, tf

EXAMPLE = ROOT / "examples/qrdqn.py"

CUES = np.eye(2, dtype=np.float32)

HERE = {"actors": 0, "verbose": 0, "mode": "sync", "eval_every": None}


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(ALGORITHMS)
    yield
    ALGORITHMS.clear()
    ALGORITHMS.update(before)


@pytest.fixture
def example():
    return runpy.run_path(str(EXAMPLE))


def test_the_example_is_short_and_uses_only_public_names():
    tree = ast.parse(source := EXAMPLE.read_text())
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    used = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    assert modules == {"keras_rl_parallel", "keras_rl_parallel.extend"}
    assert {n.attr for n in used if getattr(n.value, "id", "") == "extend"} <= {*extend.__all__}
    assert not [node.attr for node in used if node.attr.startswith("_")]
    assert len(source.splitlines()) < 150


def test_the_examples_loss_worked_by_hand(example):
    # The levels are 1/4 and 3/4. The errors are 3 and 0.5 for the first, -1 and -3.5 for the other.
    loss = example["quantile_huber_loss"](tf.constant([[0.0, 4.0]]), tf.constant([[3.0, 0.5]]))
    np.testing.assert_allclose(loss, [(0.25 * (2.5 + 0.125) + 0.25 * (0.5 + 3)) / 4])


def test_it_learns_in_raw_units_and_its_files_load_here_and_in_stock_keras(example):
    class Paid(toy_envs.Match):
        def reward(self, action):
            return 1000 * super().reward(action)

    agent = example["QRDQN"](Paid, seed=0, quantiles=4, **SMALL | {"gamma": 0, "n_step": 1})
    agent.fit(1500, run_dir=None, **HERE)
    np.testing.assert_allclose(agent.q_values(CUES), 1000 * CUES, atol=100)
    for name in ("model.keras", "model.h5"):
        agent.save(name)
        loaded = krp.load(name, Paid)
        assert type(loaded).__name__ == "QRDQN" and loaded.config.quantiles == 4
        np.testing.assert_allclose(loaded.q_values(CUES), agent.q_values(CUES), rtol=1e-5)
        plain = keras.models.load_model(name, compile=False)
        np.testing.assert_allclose(plain(CUES), agent.q_values(CUES), atol=0.01)


def test_it_resumes_and_its_folder_says_so_when_it_is_not_registered(example):
    def new():
        return example["QRDQN"](toy_envs.Match, seed=0, quantiles=4, **SMALL)

    (first := new()).fit(100, run_dir="run", **HERE)
    (again := new()).fit(100, run_dir="run", resume=True, **HERE)
    assert weights_of(again).tolist() == weights_of(first).tolist()
    history = krp.load("run", toy_envs.Match).fit(60, **HERE)
    assert (history.steps, history.updates) == (160, 70)

    del ALGORITHMS["qrdqn"]
    for path in ("run", "run/best.keras"):
        with pytest.raises(krp.RunError, match=r"QRDQN.* not registered.*import"):
            krp.load(path, toy_envs.Match)


def test_its_settings_are_checked_like_the_built_in_ones(example):
    with pytest.raises(ValueError, match="quantiles=0"):
        example["QRDQN"](toy_envs.Match, quantiles=0)
    with pytest.raises(TypeError, match="Did you mean `quantiles`"):
        example["QRDQN"](toy_envs.Match, quantile=4)
    with pytest.raises(ValueError, match="QRDQN cannot take the actions"):
        example["QRDQN"](toy_envs.Aim)


def test_registering_refuses_a_taken_name_and_an_unfinished_class(example):
    with pytest.raises(ValueError, match="'SAC' is taken"):
        extend.register("SAC")(type("Mine", (example["QuantileRegression"],), {}))
    with pytest.raises(TypeError, match="must define default_network, new_update"):
        extend.register("Mine")(type("Mine", (extend.Algorithm,), {}))


@dataclasses.dataclass(frozen=True)
class Counting(extend.EpsilonGreedy):
    """Remembers how many steps its episode has had, and has that stored with each."""

    recorded = ("age",)

    def state_fields(self, actions):
        return [("age", np.float32)]

    def choose(self, outputs, rng, masked, state):
        state["age"] += 1
        return super().choose(outputs, rng, masked, state)


class LearnsTheAge(extend.Update):
    metrics, outputs = ("loss",), ()
    extras = {"age": ()}  # noqa: RUF012

    def __init__(self, model, config, seed):
        self.trained = [extend.NetworkParameters(model)]
        self.gradient_steps = [extend.new_gradient_step(self.trained, config, seed)]

    def __call__(self, batch, number):
        def loss(batch, train):
            outputs = train(self.trained[0], *batch.transitions.observation)
            return tf.square(outputs[:, 0] - batch.transitions.extras["age"]), {}

        return self.gradient_steps[0].step(loss, batch, number)


def test_a_policys_state_starts_anew_in_each_episode_and_reaches_the_update_after_a_resume():
    @extend.register("Aging")
    class Aging(extend.Algorithm):
        def default_network(self, role):
            return extend.build_network(self.spaces, self.config, keras.layers.Dense(2))

        def output_shapes(self, role):
            return {(2,): "the age, and nothing"}

        def new_update(self, networks):
            return LearnsTheAge(networks["model"], self.config, self.seed)

        def policy(self, progress):
            return Counting(0.5)

    for steps in (40, 1500):
        settings = SMALL | {"reward_scale": 1, "prioritized": False, "weight_decay": 0}
        agent = extend.agent_class(Aging)(toy_envs.Toy, seed=0, **settings)
        agent.fit(steps, run_dir="run", resume=True, envs_per_actor=2, **HERE)
    seen = np.float32([[step / 10, 1] for step in range(5)])
    np.testing.assert_allclose(agent.model(seen)[:, 0], [1, 2, 3, 4, 5], atol=0.2)
    assert Path("run/best.keras").is_file()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("@dataclasses.dataclass(frozen=True, kw_only=True)", "", "be decorated with"),
        ('extend.setting(32, extend.whole(1, 1000), "Quantiles of', '32, ("', r"with `setting\("),
        ("network_settings =", "action_type = extend.BoxActions; _ =", "together with `roles"),
        ("self.trained =", "_ =", "must set `self.trained`"),
        ("self.targets =", "_ =", "`target` is in neither `trained` nor `targets`"),
        ("def head(", "def unused(", "Define `head`"),
        ("extend.epsilon_greedy(self.config, progress)", "extend.ActionNoise()", "Use `epsilon_g"),
        ("huber, axis=[1, 2])", "huber)", r"The loss must have one value for each step"),
        ('"td_error": error', '"td_error": error[:, None]', "'td_error' must have one value"),
        (', {"q": q, "td_error": error}', "", "and a dict of others"),
        ("        return values\n", "", "returned no 'loss'"),
        ("tf.cond(is_due,", "is_due and (0,", "write `tf.cond`"),
    ],
)
def test_a_slip_in_an_algorithm_is_named_before_training(old, new, words):
    with pytest.raises((TypeError, ValueError), match=words):
        names = runpy.run_path(str(write("slip.py", EXAMPLE.read_text().replace(old, new))))
        names["QRDQN"](toy_envs.Match, **SMALL).fit(30, run_dir=None, **HERE)


def test_outputs_that_are_not_values_are_never_rescaled():
    source = EXAMPLE.read_text().replace("outputs_are_values = True", "")
    agent_class = runpy.run_path(str(write("logits.py", source)))["QRDQN"]
    assert agent_class(toy_envs.Match).config.reward_scale == 1
    with pytest.raises(ValueError, match="give `reward_scale` a number"):
        agent_class(toy_envs.Match, reward_scale="auto")


def continuous_sample():
    return (ROOT / "docs/extending.md").read_text().split("```python")[2].partition("```")[0]


def test_an_actor_network_with_no_bound_is_refused_whoever_made_it():
    exec(
        continuous_sample().replace(', "tanh")', ")"), {"extend": extend, "keras": keras, "tf": tf}
    )
    agent_class, unbounded = extend.agent_class("plain"), keras.Sequential([keras.layers.Dense(2)])
    for actor in (None, unbounded):
        with pytest.raises(ValueError, match=r"stay in \[-1, 1\].*tanh"):
            agent_class(toy_envs.Aim, actor=actor, **SMALL).predict(CUES)


def test_one_for_continuous_actions_learns_and_its_model_gives_the_envs_units():
    exec(continuous_sample(), {"extend": extend, "keras": keras, "tf": tf})
    agent = extend.agent_class("plain")(toy_envs.Aim, seed=0, **SMALL | {"tau": 0.05})
    history = agent.fit(1000, run_dir=None, **HERE)
    np.testing.assert_allclose(agent.model(CUES), agent.predict(CUES), rtol=1e-5)
    assert np.abs((agent.predict(CUES) - toy_envs.Aim.marks) / [0.5, 200]).max() < 0.3
    assert "beats a random policy" in history.verdict and agent.config.reward_scale == "auto"
