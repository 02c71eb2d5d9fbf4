"""A stored score is used only for the env that earned it."""

import functools
import json
from pathlib import Path

import gymnasium
import pytest
import toy_envs
from helpers import small_agent, write

import keras_rl_parallel as krp
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.training import evaluations

RUN = {"run_dir": "run", "actors": 0, "eval_episodes": 2, "verbose": 0}


def from_a_file(pay):
    write("pay", str(pay))
    return lambda: toy_envs.Pay(float(Path("pay").read_text()))


FORMS = {
    "instance": toy_envs.Pay,
    "partial": lambda pay: functools.partial(toy_envs.Pay, pay),
    "closure": lambda pay: lambda: toy_envs.Pay(pay),
    "class": lambda bonus: type("Pay", (toy_envs.Pay,), {"bonus": bonus}),
    "wrapper": lambda pay: gymnasium.wrappers.TransformReward(toy_envs.Toy(), lambda r: pay * r),
    "file": from_a_file,
}


def digest_of(env):
    return EnvSource.of(env).inspect().identity().digest


def best_scores():
    return [entry["score"] for entry in json.loads(Path("run/best/index.json").read_text())]


@pytest.mark.parametrize("form", FORMS)
def test_the_identity_follows_what_the_env_is_made_from(form):
    first, again, other = (digest_of(FORMS[form](pay)) for pay in (1.0, 1.0, 2.0))
    assert first == again != other


@pytest.mark.parametrize("eval_every", ["auto", None])
def test_the_best_model_is_the_best_on_the_present_env_and_the_earlier_one_is_kept(eval_every):
    agent = small_agent(env := toy_envs.Pay(pay=10, good=0), buffer_size=64)
    agent.fit(200, eval_every=eval_every, mode="sync", **RUN)
    env.pay, env.good = 1, 1
    agent.fit(600, eval_every=eval_every, mode="sync", **RUN)
    assert best_scores()[0] == 1
    (earlier,) = Path("run/best").glob("earlier-env-*")
    assert [krp.load(each).predict([0, 1]) for each in (earlier, "run/best.keras")] == [0, 1]


def test_a_finished_run_is_scored_again_on_other_arguments_and_refused_on_another_class():
    def rerun(env):
        return small_agent(env).fit(200, resume=True, **RUN)

    first = rerun(functools.partial(toy_envs.Pay, 1.0))
    assert rerun(functools.partial(toy_envs.Pay, 1.0)).evaluations == first.evaluations
    with pytest.raises(krp.RunError, match="budget on Pay, and this env is Rebuilt"):
        rerun(toy_envs.Rebuilt)
    with pytest.warns(UserWarning, match="other arguments"):
        history = rerun(functools.partial(toy_envs.Pay, 3.0))
    assert (history.steps, history.stop_reason, best_scores()[0]) == (200, "steps", 3)


def test_the_cap_follows_episodes_that_end_by_themselves(monkeypatch):
    monkeypatch.setattr(evaluations, "LONGEST_EPISODE", 100)
    agent = small_agent(functools.partial(toy_envs.Toy, 120))
    with pytest.warns(UserWarning, match="stopped at that cap"):
        history = agent.fit(400, eval_every=50, mode="sync", **RUN)
    assert history.evaluations[0]["mean"] == 100 and set(best_scores()) == {120}
    assert agent.evaluate(1, actors=0, verbose=0).mean == 120
