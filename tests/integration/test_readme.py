"""The README's example, and the examples of moving an agent over."""

import re
import sys
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.mark.smoke
def test_readme_example_runs_on_a_smaller_budget(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "20_000" in example
    exec(example.replace("20_000", "5_000"), {})
    *_, verdict, action = capsys.readouterr().out.splitlines()
    assert verdict.startswith("The best model beats a random policy") and action == "1"


@pytest.mark.parametrize(
    ("family", "argument", "last_words", "file"),
    [
        ("pylessons", 4, "Last 10 episodes", "lamps.h5"),
        ("keon", 4, "episode 3:", "cartpole-dqn.h5"),
        ("keras_rl", 200, "Episode 3: reward:", "cartpole.h5f"),
    ],
)
@pytest.mark.docs
def test_migration_example_runs(family, argument, last_words, file, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(argument)])
    monkeypatch.delenv("DISPLAY", raising=False)
    source = (ROOT / f"examples/migrate_{family}.py").read_text()
    exec(source.replace("EPISODES = 96", "EPISODES = 8"), {"__name__": "__main__"})
    assert capsys.readouterr().out.splitlines()[-1].startswith(last_words) and Path(file).is_file()
