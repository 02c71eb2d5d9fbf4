"""Runs each page's samples in order, on small budgets.

The tests of clusters and of TF-Agents run a sample of each.
"""

import os
import re
import shlex
import types

import gymnasium
import pytest
import toy_envs
from helpers import ROOT, with_one_seed, write

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main

SAMPLE = re.compile(r"(?<!tf_agents -->\n)```(python|sh|toml)\n(.*?)```", re.DOTALL)

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if page.name not in ("clusters.md", "performance.md") and SAMPLE.search(page.read_text())
]


class Arm(toy_envs.Aim):
    def info(self):
        return {"success": 1.0}


def readers_own():
    """What the pages take the reader to have."""
    from keras_rl_parallel.compat.pylessons import DQNAgent

    write("my_env.py", "from toy_envs import Match as MyEnv")
    agent = krp.D3QN("CartPole-v1")
    return {
        "krp": krp,
        "os": os,
        "observation": gymnasium.make("CartPole-v1").reset(seed=0)[0],
        "make_env": lambda: gymnasium.make("CartPole-v1"),
        "old_agent": types.SimpleNamespace(model=agent.model),
        "MyAgent": DQNAgent,
        "Arm": Arm,
    }


def smaller(text):
    text = re.sub(r"\b\d+_?000\b(?! \+)", "200", text).replace("episodes=200", "episodes=5")
    text = text.replace("seconds=8 * 3600", "steps=50").replace("actors=8", "actors=1, steps=200")
    text = text.replace("[1e-4, 1e-3]", "[1e-3]").replace("--trials 4", "--trials 1")
    text = re.sub(r"\[0\.9, (0\.95, )?0\.99\]", "[0.99]", text)
    text = text.replace("krp.DDPG, krp.TD3, krp.SAC", "krp.DDPG").replace(", Legs, Gripper", "")
    return with_one_seed(text)


@pytest.mark.docs
@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page, monkeypatch):
    monkeypatch.setenv("NOTIFY_URL", "json://127.0.0.1:9")
    names = readers_own()
    if page.name == "files.md":
        krp.D3QN("CartPole-v1").fit(10, actors=0, run_dir="runs/cartpole")
    for language, text in SAMPLE.findall(smaller(page.read_text())):
        if language == "python":
            exec(text, names)
        elif language == "toml":  # It begins an example of its own.
            write("shell/sweep.toml", f"seeds = 1\n{text}")
            monkeypatch.chdir("shell")
        else:
            for line in re.findall(r"^krp (.*)", text, re.MULTILINE):
                assert main(shlex.split(line)) == 0, line
