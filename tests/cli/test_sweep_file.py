import textwrap
from pathlib import Path

import pytest
from helpers import names_in, write
from optuna.distributions import FloatDistribution, IntDistribution

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main
from keras_rl_parallel.cli.sweep_file import sweep_arguments
from keras_rl_parallel.cli.toml_file import TomlFile

CLEAN = """\
# A comment that says True.
envs = ["CartPole-v1"]
steps = 20_000
method = "full"

[agents."café"]
algorithm = "d3qn"
double = false

[space]
gamma = [0.9, 0.99]
hidden = [
    [64, 64],
    [128],
]
learning_rate = { low = 1e-4, high = 1e-2, log = true }
n_step = { low = 1, high = 5 }

[fit_options]
eval_every = "none"
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").strip().encode(),
        textwrap.indent(CLEAN, "\t").encode(),
        CLEAN.replace("20_000", "2e4").replace("0.99", '"0.99"').replace("1e-4", '"1e-4"').encode(),
        CLEAN.replace("learning_rate", "Learning-Rate")
        .replace("fit_options", "fit-options")
        .encode(),
        CLEAN.replace('["CartPole-v1"]', '" CartPole-v1 "').replace("d3qn", "D3QN").encode(),
    ],
    ids=range(7),
)
def test_file_as_people_save_it_reads_like_the_clean_one(saved):
    (path := Path("s.toml")).write_bytes(saved)
    arguments = sweep_arguments(TomlFile(path))
    agent = arguments.pop("agents")["café"]
    assert (agent.func, agent.keywords) == (krp.D3QN, {"double": False})
    assert arguments == {
        "envs": {"CartPole-v1": "CartPole-v1"},
        "steps": 20_000,
        "method": "full",
        "space": {
            "gamma": [0.9, 0.99],
            "hidden": [[64, 64], [128]],
            "learning_rate": FloatDistribution(1e-4, 1e-2, log=True),
            "n_step": IntDistribution(1, 5),
        },
        "fit_options": {"eval_every": None},
    }


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("steps =", "stesp =", 3, "Did you mean `steps`"),
        ("20_000", "-5", 3, "steps=-5"),
        ("20_000", "20,000", 3, "100_000"),
        ("20_000", '"20,000"', 3, "whole number"),
        ('"full"', "full", 4, 'needs "quotes"'),
        ('method = "full"', "```toml", 4, "came with the copy"),
        ("CartPole", "CartPol", 2, "Unknown env"),
        ('["CartPole-v1"]', '["C:\\envs\\my.py:Env"]', 2, "single quotes"),
        ('method = "full"', 'run_dir = "runs\\test"', 4, "single quotes"),
        ('"d3qn"', '"a2c"', 7, "d3qn, ddpg, ppo, sac, td3"),
        ("double = false", "double = 3", 8, "True or False"),
        ("double = false", "dubble = false", 8, "Did you mean `double`"),
        ("0.99]", "1.99]", 11, "gamma=1.99"),
        ("gamma", "gama", 11, "Did you mean `gamma`"),
        ("[128]", "[0]", 12, "layer sizes"),
        ("high = 1e-2", "high = 1e-6", 16, "impossible"),
        ("high = 5", "max = 5", 17, "no setting `max`"),
        ("low = 1,", "low = 0,", 17, "n_step=0"),
        ("n_step = { low = 1, high = 5 }", "gamma = [1]", 17, "given twice"),
        ('eval_every = "none"', "seeds = 2", 20, "Move it above"),
        ('"none"', "0", 20, "eval_every=0"),
    ],
)
def test_mistake_is_named_with_its_line(old, new, line, words, capsys):
    write("s.toml", CLEAN.replace(old, new))
    assert main(["sweep", "s.toml"]) == 2
    error = capsys.readouterr().err
    assert f"s.toml, line {line}: " in error and words in error and names_in() == ["s.toml"]


@pytest.mark.parametrize(
    ("saved", "line", "words"),
    [
        (CLEAN.encode("utf-16"), 1, 'encoding "UTF-8"'),
        (CLEAN.encode("cp1252"), 6, 'encoding "UTF-8"'),
        (CLEAN.replace("\n", "\r").encode(), 1, "line endings"),
        (CLEAN.replace(" = ", "\u00a0= ").encode(), 2, "only looks plain"),
        (CLEAN.replace('"full"', "\u201cfull\u201d").encode(), 4, "curly quotes"),
        (CLEAN.replace("false", "False").encode(), 8, "Write true, false"),
    ],
    ids=range(6),
)
def test_file_that_is_not_toml_in_utf8_is_refused_with_the_line_and_the_fix(saved, line, words):
    (path := Path("s.toml")).write_bytes(saved)
    with pytest.raises(ValueError, match=f"s.toml, line {line}: .*{words}"):
        TomlFile(path)


def test_text_inside_quotes_is_kept_as_written():
    text = 'agents = "sac"\nenvs = "Pendulum-v1"\nrun_dir = "Bob\u2019s\u00a0\u201cTrue\u201d runs"'
    name = sweep_arguments(TomlFile(write("s.toml", text)))["run_dir"].name
    assert name == "Bob\u2019s\u00a0\u201cTrue\u201d runs"


def test_drop_in_keys_keep_their_capitals_and_a_range_follows_its_setting():
    text = """
        envs = "CartPole-v1"
        space = { TAU = [0.5], gamma = { low = 0, high = 1 } }
        agents.mine = { algorithm = "keras_rl_parallel.compat.pylessons:DQNAgent", EPISODES = 5 }
    """
    arguments = sweep_arguments(TomlFile(write("s.toml", text)))
    assert arguments["space"] == {"TAU": [0.5], "gamma": FloatDistribution(0, 1)}
    assert arguments["agents"]["mine"].keywords == {"EPISODES": 5}


def test_paths_are_taken_from_the_files_folder():
    write("lab/mine.py", "from toy_envs import Match\ndef worth(logs): return 7")
    write(
        "lab/s.toml",
        'agents = "sac"\nenvs = ["mine.py:Match"]\nscore = "mine.py:worth"\nrun_dir = "out"',
    )
    arguments = sweep_arguments(TomlFile(Path("lab/s.toml")))
    assert arguments["envs"] == {"mine.py:Match": f"{Path('lab/mine.py').absolute()}:Match"}
    assert arguments["score"]({}) == 7 and arguments["run_dir"] == Path("lab/out").absolute()
