"""A run touches only the files that it wrote, and loses no more than what is damaged."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import names_in, run_python, small_agent, user_environment, weights_of, write

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.common import limits
from keras_rl_parallel.io.checkpoints import CheckpointFiles
from keras_rl_parallel.training import checkpoint

RESUME = {"run_dir": "run", "resume": True, "verbose": 0, "actors": 0, "eval_episodes": 2}


def files_of(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.parent.name != "logs"}


@pytest.fixture(scope="module")
def three_segments(tmp_path_factory):
    """Checkpoints at steps 200 and 300, and 100 steps in each of the replay's files."""
    folder = tmp_path_factory.mktemp("stored") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "_SMALL_SEGMENT_BYTES", 0)
        agent = small_agent()
        for total in (100, 200, 300):
            agent.fit(total, **RESUME | {"run_dir": folder})
    return folder


@pytest.fixture
def stored(three_segments):
    return shutil.copytree(three_segments, Path("run"))


def test_the_users_files_are_neither_deleted_nor_overwritten(stored):
    agent = krp.load("run", toy_envs.Match)
    models = ["checkpoints/episode-3.keras", "best.h5", "best/step-1-update-2-mine.keras"]
    in_the_way = ["best.keras", "checkpoints/model.keras"]
    for name in [*models, *in_the_way]:
        agent.save(stored / name)
    texts = [
        "checkpoints/notes.json",
        "checkpoints/7.json",
        "checkpoints/a.npz",
        "best/.DS_Store.1",
    ]
    for name in [*texts, "episodes.csv"]:
        write(stored / name, f"my {name}")
    before = files_of("run")
    with pytest.warns(UserWarning, match="is kept as"):
        assert agent.fit(50, actors=0, verbose=0).steps == 350
    after = files_of("run")
    assert all(after[stored / name] == before[stored / name] for name in [*models, *texts])
    assert all(before[stored / name] in after.values() for name in [*in_the_way, "episodes.csv"])
    assert krp.load("run").history.steps == 350


def test_a_run_that_fails_before_its_first_step_leaves_the_users_files():
    class Failing(krp.callbacks.Callback):
        def on_train_begin(self, logs):
            write("run/checkpoints/notes.txt", "mine")
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        small_agent().fit(50, callbacks=[Failing()], **RESUME)
    assert Path("run/checkpoints/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("folders", [["checkpoints"], ["checkpoints", "logs"]])
def test_resuming_without_checkpoints_is_refused_and_changes_nothing(stored, folders):
    for name in folders:
        shutil.rmtree(stored / name)
    before = files_of("run")
    with pytest.raises(krp.RunError, match=r"no checkpoint to resume from.*best model"):
        small_agent().fit(600, **RESUME)
    assert files_of("run") == before


def test_a_run_that_died_before_its_first_checkpoint_starts_again_and_keeps_its_episodes():
    class Backup(krp.callbacks.Callback):
        def on_train_end(self, logs):
            shutil.copytree("live", "run", ignore=shutil.ignore_patterns(".*"))

    options = RESUME | {"run_dir": "live", "checkpoint_every": None}
    small_agent().fit(50, callbacks=[Backup()], **options)
    episodes = Path("run/episodes.csv").read_text()
    with pytest.warns(UserWarning, match="before its first checkpoint"):
        assert small_agent().fit(30, **RESUME).steps == 30
    assert Path("run/episodes-1.csv").read_text() == episodes


def test_a_copy_of_a_live_runs_folder_opens_and_leaves_that_run_alone(stored):
    class Backup(krp.callbacks.Callback):
        def on_train_begin(self, logs):
            shutil.copytree("run", "copy", ignore=shutil.ignore_patterns(".*"))
            self.steps = small_agent().fit(320, **RESUME | {"run_dir": "copy"}).steps

    history = small_agent().fit(350, callbacks=[backup := Backup()], **RESUME | {"actors": 1})
    assert (backup.steps, history.steps, history.restarts) == (320, 350, 0)


def test_an_agent_whose_checkpoints_were_deleted_writes_them_whole_again(stored):
    agent = krp.load("run", toy_envs.Match)
    shutil.rmtree("run/checkpoints")
    agent.fit(50, actors=0, verbose=0)
    assert run_of(krp.load("run")).buffer.storage.steps == 350


def damage(file, how, rng):
    content = bytearray(file.read_bytes())
    place = int(rng.integers(len(content)))
    content[place] ^= 1 << int(rng.integers(8))
    file.write_bytes(content[: place if how == "cut" else None])
    os.utime(file, (0, 0))  # An owner's file that was just changed may be one that is starting.
    if how == "delete":
        file.unlink()


@pytest.mark.parametrize("how", ["delete", "cut", "flip"])
def test_any_one_damaged_file_costs_no_more_than_it_held(three_segments, how):
    def ranked(agent):
        return [(c.step, c.score) for c in run_of(agent).state.ranking.candidates]

    whole, rng = krp.load(three_segments, toy_envs.Match), np.random.default_rng(0)
    episodes = (three_segments / "episodes.csv").read_bytes()
    agent = small_agent()  # One for all, as each would compile its own update.
    for name in sorted(path.relative_to(three_segments) for path in three_segments.rglob("*.*")):
        shutil.rmtree("run", ignore_errors=True)
        damage(shutil.copytree(three_segments, Path("run")) / name, how, rng)
        before = files_of("run")
        try:
            with warnings.catch_warnings(action="ignore"):
                agent.fit(300, **RESUME)
        except krp.RunError as error:  # A version that has become a later one.
            assert "newer" in str(error) and files_of("run") == before, name
            continue
        assert agent.history.steps == 300, name
        lost = 300 - run_of(agent).buffer.storage.steps
        assert lost == (100 if name.name.startswith("replay") else 0), name
        if name.stem != "000003":  # Otherwise it has trained again from step 200.
            assert weights_of(agent).tolist() == weights_of(whole).tolist(), name
            assert ranked(agent) == ranked(whole), name
            assert Path("run/episodes.csv").read_bytes() == episodes, name
        best = json.loads(Path("run/best/index.json").read_text())[0]
        assert krp.load("run/best.keras").history.steps == best["step"], name
        assert checkpoint.holds_architecture(CheckpointFiles(Path("run/checkpoints"))), name


def test_a_changed_digit_in_a_checkpoint_is_noticed(stored):
    marker = stored / "checkpoints/000003.json"
    marker.write_text(marker.read_text().replace('"steps": 300', '"steps": 900', 1))
    with pytest.warns(UserWarning, match="checksum is wrong.*from step 200"):
        assert krp.load("run").history.steps == 200


def test_a_run_whose_whole_replay_is_lost_warms_up_again_and_loads_without_its_model(stored):
    for file in [*stored.glob("checkpoints/replay-*"), stored / "checkpoints/model.keras"]:
        file.unlink()
    with pytest.warns(UserWarning, match="with the 0 steps of the rest"):
        history = krp.load("run", toy_envs.Match).fit(60, actors=0, verbose=0)
    assert (history.steps, history.updates) == (360, 140 + 20)


def test_a_flipped_weight_in_an_h5_model_is_noticed():
    (agent := small_agent()).save("model.h5")
    content = bytearray(Path("model.h5").read_bytes())
    content[content.index(max(agent.model.get_weights(), key=np.size).tobytes())] ^= 1
    Path("model.h5").write_bytes(content)
    with pytest.raises(krp.RunError, match="checksum is wrong"):
        krp.load("model.h5")


def test_models_are_saved_while_the_temporary_folder_is_full(monkeypatch):
    full, real = write("tmp", "A file, so that any use of it fails."), shutil.disk_usage
    monkeypatch.setattr(tempfile, "tempdir", str(full))
    monkeypatch.setattr(
        shutil, "disk_usage", lambda p: real(p)._replace(free=0) if p == "tmp" else real(p)
    )
    small_agent().fit(30, **RESUME)
    assert krp.load("run").history.steps == 30 and tempfile.tempdir == "tmp"
    assert not list(Path("run").rglob(".*"))


def test_the_log_of_an_env_that_prints_without_end_keeps_its_latest_part(monkeypatch):
    def reward(self, action):
        self.count += 1
        return print("x" * 10_000, self.count) or 1.0

    monkeypatch.setattr(limits, "LARGEST_LOG", 200_000)
    chatty = type("Chatty", (toy_envs.Toy,), {"reward": reward, "count": 0})
    small_agent(chatty).fit(300, **RESUME | {"actors": 1, "envs_per_actor": 1, "eval_every": None})
    logs = sorted(Path("run/logs").glob("actor-0.log*"), reverse=True)
    text = "".join(log.read_text() for log in logs)
    assert text.endswith("x 300\n") and len(text) < 600_000


@pytest.mark.parametrize("closing", ["| head -1", ">&-"])
@pytest.mark.skipif(os.name != "posix", reason="uses a shell")
def test_training_goes_on_when_stdout_closes(closing):
    script = """
        import helpers, keras_rl_parallel as krp

        class Prints(krp.callbacks.Callback):
            def on_episode_end(self, episode, logs):
                print(episode, flush=True)

        helpers.small_agent().fit(500, run_dir="run", callbacks=[Prints()])
        open("done", "w")
    """
    command = f'"{sys.executable}" {write("s.py", script)} {closing}'
    done = subprocess.run(command, shell=True, capture_output=True, env=user_environment())
    assert "done" in names_in() and b"Traceback" not in done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fit_in_a_fork_of_a_process_that_has_trained_fails_at_once_with_the_fix():
    script = """
        import multiprocessing, helpers

        def train(seed):
            return helpers.small_agent(seed=seed).fit(30, actors=0, **helpers.QUIET).steps

        train(0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(train, [1]).get(100)
    """
    assert 'get_context("spawn")' in run_python(write("s.py", script)).stderr


def test_a_sweep_outlasts_a_disk_that_is_full_for_a_while():
    if subprocess.run("unshare -rm mount -t tmpfs none /dev/shm", shell=True).returncode:
        pytest.skip("cannot mount in a namespace here")
    script = """
        import contextlib, os, threading, toy_envs, keras_rl_parallel as krp

        free = threading.Timer(4, os.remove, ["disk/filler"])

        class Fill(krp.callbacks.Callback):
            def on_evaluation_end(self, logs):
                if not free.ident:
                    with contextlib.suppress(OSError), open("disk/filler", "wb", 0) as file:
                        while True:
                            file.write(bytes(4096))
                    free.start()

        space = {"gamma": [0.1, 0.2], "hidden": [(4,)]}
        options = {"seeds": 1, "parallel": 1, "run_dir": "disk/s", "verbose": 0}
        result = krp.sweep(
            [krp.D3QN], [toy_envs.Match], space=space, steps=100, callbacks=[Fill()], **options
        )
        print(*(f"{row['status']} {row['steps']}" for row in result.leaderboard))
    """
    Path("disk").mkdir()
    line = f'mount -t tmpfs -o size=8m none disk && "{sys.executable}" {write("s.py", script)}'
    command = ["unshare", "-rm", "sh", "-c", line]
    done = subprocess.run(command, capture_output=True, text=True, env=user_environment())
    assert done.stdout.split() == ["finished", "100"] * 2, done.stderr
