"""Input past a stated limit is refused at once, with the setting's name."""

import json
import tomllib
import zipfile
from pathlib import Path

import pytest
import toy_envs
from gymnasium import spaces
from helpers import ROOT, names_in, small_agent, write

import keras_rl_parallel as krp
from keras_rl_parallel.cli import toml_file
from keras_rl_parallel.cli.main import main
from keras_rl_parallel.common import limits


def nested(depth):
    return spaces.Tuple([nested(depth - 1)]) if depth else spaces.Discrete(2)


def sweep(**options):
    krp.sweep([krp.D3QN], [toy_envs.Match], steps=100, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small_agent(hidden=(10**6, 10**6)), "`hidden`.*200,000,000 weights"),
        (lambda: small_agent(hidden=range(1, 10**12)), "`hidden`.*100 layers"),
        (lambda: small_agent(batch_size=10**7), "`batch_size`.*65,536"),
        (lambda: small_agent(n_step=10**400), "`n_step`.*1,000"),
        (lambda: small_agent(updates_per_step=1e9), "`updates_per_step`.*10,000"),
        (lambda: small_agent().fit(10, actors=10_000), "`actors`.*4,096"),
        (lambda: small_agent().fit(10, envs_per_actor=10**6), "`envs_per_actor`.*4,096"),
        (lambda: small_agent().evaluate(10**10), "`episodes`.*1,000,000"),
        (lambda: small_agent(toy_envs.Sampled(spaces.Discrete(10**9))), "observation_space"),
        (lambda: small_agent(toy_envs.Sampled(nested(50))), "nested more than 20"),
        (lambda: small_agent(toy_envs.Sampled(nested(0), spaces.Discrete(10**9))), "action_space"),
        (lambda: sweep(seeds=10**10), "`seeds`.*10,000"),
        (lambda: sweep(seeds=range(10**10)), "`seeds`.*10,000"),
    ],
)
def test_an_absurd_size_is_refused_before_anything_starts(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert names_in() == []


def test_more_actors_than_the_memory_holds_are_refused(monkeypatch):
    monkeypatch.setattr("keras_rl_parallel.training.fit.total_memory", lambda: 3 * 10**9)
    with pytest.raises(ValueError, match=r"`actors=500` needs more.*at most 100"):
        small_agent().fit(10, actors=500)


def test_an_absurd_size_in_a_models_metadata_is_refused():
    small_agent().save("a.keras")
    with zipfile.ZipFile("a.keras") as source, zipfile.ZipFile("b.keras", "w") as target:
        metadata = json.loads(source.read("keras_rl_parallel.json"))
        metadata["spaces"]["observation"]["shape"] = [10**10]
        target.writestr("keras_rl_parallel.json", json.dumps(metadata))
    with pytest.raises(krp.RunError, match="the limit is 50,000,000"):
        krp.load("b.keras")


@pytest.mark.parametrize(
    ("make_text", "message"),
    [
        (lambda: "a = " + "[" * 2000 + "]" * 2000, "nested too"),
        (lambda: "#" * 10**7 + "#", "10 MB"),
    ],
)
def test_an_absurd_sweep_file_is_refused(make_text, message, capsys):
    assert main(["sweep", str(write("sweep.toml", make_text()))]) == 2
    assert message in capsys.readouterr().err


def test_finding_a_keys_line_parses_the_file_only_a_few_times_over(monkeypatch):
    tricky = ['a = """', "typo = [", '"""', "b = '''x", "]'''", "c = [ # ]", '  "]\\"",', "]"]
    lines = ["[space]", *tricky, *(f"key{number} = 1" for number in range(2000)), "typo = 1"]
    file, parsed = toml_file.TomlFile(write("sweep.toml", "\n".join(lines))), []
    loads = tomllib.loads
    monkeypatch.setattr(tomllib, "loads", lambda text: parsed.append(text) or loads(text))
    assert file.where(["space", "typo"]) == f"sweep.toml, line {len(lines)}"
    assert len("".join(parsed)) < 3 * Path("sweep.toml").stat().st_size


def test_the_docs_state_every_limit():
    page = (ROOT / "docs/limits.md").read_text()
    for name in filter(str.isupper, vars(limits)):
        value = getattr(limits, name)
        assert f"{value:,}" in page or f"{value // 10**6} MB" in page, name
