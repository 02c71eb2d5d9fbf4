import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_envs
from helpers import (
    QUIET,
    Interrupt,
    curves,
    policy_at,
    small_agent,
    user_environment,
    weights_of,
    write,
)

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.io.checkpoints import CheckpointFiles
from keras_rl_parallel.training import checkpoint

RESUME = {"run_dir": "run", "resume": True, "verbose": 0, "actors": 0, "eval_every": None}


def everything(agent):
    """All that training depends on. The replay shows through its next sample."""
    replay, schedule = run_of(agent).buffer, run_of(agent).schedule
    history = agent.history
    sample = replay.sample(8, 64)
    return {
        "learner": run_of(agent).learner.get_state(),
        "target schedule": int(run_of(agent).learner._updates),
        "model": weights_of(agent),
        "counters": (history.steps, history.updates, history.restarts, vars(schedule)),
        "episodes": history.history,
        "evaluations": history.evaluations,
        "epsilon": policy_at(agent, history.steps).epsilon,
        "best": [
            (c.score, c.step, c.snapshot.weights) for c in run_of(agent).state.ranking.candidates
        ],
        "sample": (*sample.transitions[:4], sample.weights),
        "next": sample.transitions.next_observation[sample.transitions.discount > 0],
    }


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(("buffer_size", "small_segment"), [(100_000, 1 << 20), (300, 0)])
def test_stopped_sync_run_resumes_with_its_whole_state_and_no_gap(
    buffer_size, small_segment, monkeypatch
):
    monkeypatch.setattr(checkpoint, "_SMALL_SEGMENT_BYTES", small_segment)
    monkeypatch.setattr(checkpoint, "_LARGEST_SEGMENT_BYTES", 2000)
    options = RESUME | {"actors": 2, "mode": "sync", "eval_every": 200, "checkpoint_every": 0.02}
    stopped = small_agent(buffer_size=buffer_size, epsilon_decay_steps=5000)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(2000, callbacks=[Interrupt(900)], **options)
    assert stopped.history.stop_reason == "interrupted"
    assert CheckpointFiles(Path("run/checkpoints")).numbers()[0] > 2
    np.testing.assert_equal(everything(krp.load("run", env=toy_envs.Match)), everything(stopped))

    resumed = small_agent(seed=9, buffer_size=buffer_size, epsilon_decay_steps=5000)
    history = resumed.fit(2000, **options)
    assert (history.steps, history.updates, resumed.seed) == (2000, 990, 0)
    assert_records_are_whole(history)


def assert_records_are_whole(history):
    rows = np.loadtxt("run/episodes.csv", delimiter=",", skiprows=1)
    assert rows[:, 0].tolist() == list(range(len(rows)))
    assert rows[:, 1].tolist() == history.history["step"]
    found = curves("run/tensorboard")
    for points in found.values():
        steps = [point.step for point in points]
        assert steps == sorted(set(steps))
    steps = [0, *(point.step for point in found["policy/epsilon"])]
    assert steps[-1] == history.steps and max(np.diff(steps)) < 0.05 * history.steps


def test_checkpoints_do_not_change_a_sync_run():
    def run(folder, every):
        agent = small_agent(toy_envs.Jittery)
        agent.fit(400, mode="sync", checkpoint_every=every, **RESUME | {"run_dir": folder})
        return weights_of(agent).tolist()

    assert run("often", 0.01) == run("never", None)


def test_checkpoint_writes_only_the_new_rows(monkeypatch):
    monkeypatch.setattr(checkpoint, "_SMALL_SEGMENT_BYTES", 0)
    agent = small_agent(warmup_steps=10**6)
    agent.fit(5000, **RESUME)
    (first,) = Path("run/checkpoints").glob("replay-*")
    before = first.stat().st_mtime_ns
    agent.fit(5100, **RESUME)
    (second,) = set(Path("run/checkpoints").glob("replay-*")) - {first}
    assert first.stat().st_mtime_ns == before and len(np.load(second)["serial"]) == 100


@pytest.fixture(scope="module")
def two_checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "run"
    agent = small_agent()
    for total in (500, 1000):
        agent.fit(total, **RESUME | {"run_dir": folder, "eval_every": "auto"})
    return folder


@pytest.fixture
def stored(two_checkpoints):
    return shutil.copytree(two_checkpoints, Path("run"))


def test_finished_run_returns_at_once(stored, monkeypatch):
    monkeypatch.setattr(toy_envs.Match, "step", None)
    agent = small_agent()
    history = agent.fit(1000, **RESUME)
    assert (history.steps, history.stop_reason, len(history.history["step"])) == (
        1000,
        "steps",
        200,
    )
    assert agent.predict(np.eye(2)).tolist() == [0, 1]


@pytest.mark.parametrize("name", ["000002.json", "000002.npz"])
def test_cut_off_checkpoint_falls_back_and_later_records_are_dropped(stored, name):
    file = stored / "checkpoints" / name
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.warns(UserWarning, match="damaged.*from step 500"):
        loaded = krp.load("run", env=toy_envs.Match)
    assert loaded.history.steps == 500
    assert (
        run_of(loaded).state.ranking.candidates[0].step == 1000
    )  # A later best model is not lost.
    assert_records_are_whole(loaded.fit(600, actors=0, verbose=0))
    assert krp.load("run").history.steps == 1100


def test_all_checkpoints_damaged_is_an_error_that_deletes_nothing(stored):
    for file in stored.glob("checkpoints/*.npz"):
        file.write_bytes(b"")
    before = files_of("run/checkpoints") | files_of("run/best")
    with pytest.raises(krp.RunError, match=r"Every checkpoint.*krp\.load"):
        small_agent().fit(2000, **RESUME)
    assert files_of("run/checkpoints") | files_of("run/best") == before


def test_full_disk_leaves_the_checkpoint_before(stored, monkeypatch):
    def fill_disk(path, **arrays):
        Path(path).write_text("half")
        raise OSError(28, "No space left on device")

    before = files_of("run/checkpoints")
    monkeypatch.setattr(np, "savez", fill_disk)
    with pytest.warns(UserWarning, match="checkpoint could not be written.*No space"):
        assert small_agent().fit(1100, **RESUME).steps == 1100
    assert files_of("run/checkpoints") == before


def test_run_outlasts_a_disk_that_really_fills_with_no_dev_shm():
    if subprocess.run("unshare -rm mount -t tmpfs none /dev/shm", shell=True).returncode:
        pytest.skip("cannot mount in a namespace here")
    script = """
        import contextlib, pathlib, helpers, keras_rl_parallel as krp

        class Fill(krp.callbacks.Callback):
            def on_episode_end(self, episode, logs):
                with contextlib.suppress(OSError), open("disk/filler", "ab", buffering=0) as file:
                    while True:
                        file.write(bytes(4096))

        options = {"run_dir": "disk/run", "resume": True, "actors": 1, "verbose": 0}
        helpers.small_agent().fit(200, **options)
        full = helpers.small_agent().fit(2000, callbacks=[Fill()], checkpoint_every=0.1, **options)
        pathlib.Path("disk/filler").unlink()
        print(full.steps, krp.load("disk/run").history.steps)
        print(helpers.small_agent().fit(400, **options).steps)
        print(len(pathlib.Path("disk/run/episodes.csv").read_text().splitlines()))
    """
    Path("disk").mkdir()
    mounts = "mount -t tmpfs -o size=4m none disk && mount -t tmpfs -o ro none /dev/shm"
    done = subprocess.run(
        [
            "unshare",
            "-rm",
            "sh",
            "-c",
            f'{mounts} && "$@"',
            "sh",
            sys.executable,
            write("s.py", script),
        ],
        capture_output=True,
        text=True,
        env=user_environment(),
    )
    assert done.stdout.split() == ["2000", "200", "400", "81"], done.stderr
    assert "No space left" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small_agent("CartPole-v1"), r"other spaces.*\(2,\).*\(4,\)"),
        (lambda: small_agent(hidden=[32]), r"other network.*\[2, 16\].*\[2, 32\]"),
        (lambda: small_agent(optimizer="sgd"), "other optimizer.*Adam.*SGD"),
    ],
)
def test_resume_with_a_difference_names_it_and_touches_nothing(stored, make, message):
    before = files_of("run")
    with pytest.raises(krp.RunError, match=message):
        make().fit(2000, **RESUME)
    assert files_of("run") == before


def test_newer_format_and_other_programs_folders_are_refused_untouched(stored):
    marker = stored / "checkpoints/000002.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format_version": 3}))
    Path("other").mkdir()
    Path("other/config.json").write_text("{}")
    before = files_of(".")
    for folder, message in [("run", "newer"), ("other", "already holds")]:
        with pytest.raises(krp.RunError, match=message):
            small_agent().fit(2000, **RESUME | {"run_dir": folder})
    assert files_of(".") == before


@pytest.mark.parametrize("buffer_size", [64, 200_000])
def test_resume_with_other_actors_replicas_and_settings(stored, buffer_size):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    agent = small_agent(
        strategy=strategy, buffer_size=buffer_size, updates_per_step=2, learning_rate=1e-4, gamma=0
    )
    history = agent.fit(1050, **RESUME | {"actors": 2})
    assert history.updates == 490 + 100
    assert run_of(agent).learner.update.gradient_steps[
        0
    ].optimizer.learning_rate.numpy() == np.float32(1e-4)
    assert not run_of(agent).buffer.sample(4, 64).transitions.discount.any()
    assert agent.predict(np.eye(2)).tolist() == [0, 1]


def test_second_run_on_a_live_folder_is_refused(stored):
    class Rival(krp.callbacks.Callback):
        def on_train_begin(self, logs):
            with pytest.raises(krp.RunError, match=r"in use by another run.*krp stop"):
                small_agent().fit(5000, **RESUME)
            self.was_refused = True

    stale, rival = krp.load("run", env=toy_envs.Match), Rival()
    assert small_agent().fit(1010, callbacks=[rival], **RESUME).steps == 1010 and rival.was_refused
    with pytest.raises(krp.RunError, match="Another run has trained on"):
        stale.fit(10, verbose=0)


def test_users_model_and_an_episode_budget_resume():
    def make():
        layers = [keras.Input((2,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)]
        return small_agent(model=keras.Sequential(layers))

    first = make()
    with pytest.raises(KeyboardInterrupt):
        first.fit(episodes=100, callbacks=[Interrupt(50)], **RESUME)
    assert weights_of(krp.load("run")).tolist() == weights_of(first).tolist()
    assert len(make().fit(episodes=100, **RESUME).history["step"]) == 100


def test_divergence_keeps_the_last_good_checkpoint(stored):
    before = files_of("run/checkpoints")
    agent = small_agent(learning_rate=3e38, max_grad_norm=None)
    with pytest.raises(krp.DivergenceError):
        agent.fit(5000, **RESUME)
    assert files_of("run/checkpoints") == before and Path("run/best.keras").exists()


def test_resume_needs_a_named_folder():
    with pytest.raises(ValueError, match="name the run's folder"):
        small_agent().fit(10, resume=True, **QUIET)
