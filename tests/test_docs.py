import dataclasses
import re
import sys
from pathlib import Path

import pytest

import keras_rl_parallel as krp
from keras_rl_parallel.sweeps.options import SweepOptions
from keras_rl_parallel.training.options import EvaluateOptions, FitOptions

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "settings",
    [krp.D3QNConfig, krp.TD3Config, krp.SACConfig, FitOptions, EvaluateOptions, SweepOptions],
)
def test_reference_has_every_setting_as_the_code_has_it(settings):
    reference = (ROOT / "docs/reference.md").read_text()
    for field in dataclasses.fields(settings):
        default = repr(field.default).replace("'", '"')
        assert f"| `{field.name}` | `{default}` | {field.metadata['help']} |" in reference


def test_readme_example_runs_on_a_smaller_budget(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "100_000" in example
    exec(example.replace("100_000", "5_000"), {})
    assert float(capsys.readouterr().out.splitlines()[-1]) > 30  # Random play gets about 22.


@pytest.mark.parametrize(
    ("family", "argument", "last_words", "file"),
    [
        ("pylessons", 4, "Last 10 episodes", "lamps.h5"),
        ("keon", 4, "episode 3:", "cartpole-dqn.h5"),
        ("keras_rl", 200, "Episode 3: reward:", "cartpole.h5f"),
    ],
)
@pytest.mark.slow
def test_migration_example_runs(family, argument, last_words, file, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(argument)])
    monkeypatch.delenv("DISPLAY", raising=False)
    source = (ROOT / f"examples/migrate_{family}.py").read_text()
    exec(source.replace("EPISODES = 96", "EPISODES = 8"), {"__name__": "__main__"})
    assert capsys.readouterr().out.splitlines()[-1].startswith(last_words) and Path(file).is_file()
