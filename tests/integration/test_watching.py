"""What a run with actor processes shows, logs and tells its callbacks."""

import contextlib
import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import QUIET, Spy, curves, small_agent, user_environment, write

import keras_rl_parallel as krp
from keras_rl_parallel.callbacks import StopOn, TensorBoard


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    spy = Spy()
    agent = small_agent(epsilon_end=0.0, epsilon_decay_steps=1500, gamma=0.0, prioritized=False)
    folder = tmp_path_factory.mktemp("runs") / "a b, [größe] 100%"
    history = agent.fit(3000, actors=2, run_dir=folder, eval_every=1000, callbacks=[spy], verbose=0)
    return history, spy


def test_tensorboards_own_reader_finds_every_curve(finished):
    history, _ = finished
    found = curves(history.run_dir / "tensorboard")
    assert set(found) == {
        *("episode/return", "episode/length", "learner/loss", "learner/q"),
        *("evaluation/return", "evaluation/return_std", "evaluation/length"),
        *("random_policy/return", "policy/gamma"),
        *("policy/epsilon", "policy/lag", "replay/size", "faults/restarts"),
        *(f"busy/{part}" for part in history.busy),
        *("actions/share_0", "actions/share_1"),
        *("speed/steps_per_second", "speed/updates_per_second"),
        *("actors/0/steps_per_second", "actors/1/steps_per_second"),
    }
    for points in found.values():
        steps = [point.step for point in points]
        assert steps == sorted(set(steps))
    assert [(point.step, point.value) for point in found["evaluation/return"]] == [
        (logs["step"], pytest.approx(logs["mean"])) for logs in history.evaluations
    ]
    for point in found["policy/epsilon"]:
        assert point.value == pytest.approx(max(0, 1 - point.step / 1500), abs=1e-6)
    assert all(point.value == point.step for point in found["replay/size"])
    assert {point.value for point in found["episode/length"]} == {5}
    assert found["episode/return"][-1].value == 5
    assert found["learner/q"][-1].value == pytest.approx(0.85, abs=0.1)  # The share of right moves.
    assert found["learner/loss"][-1].value < found["learner/loss"][0].value / 10
    assert all(0 < point.value < 100 for point in found["policy/lag"][2:])
    rates = [found[f"actors/{actor}/steps_per_second"][-1].value for actor in (0, 1)]
    assert sum(rates) == pytest.approx(found["speed/steps_per_second"][-1].value)


def test_history_csv_and_callbacks_agree(finished):
    history, spy = finished
    with (history.run_dir / "episodes.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name, column in history.history.items():
        assert [float(row[name]) for row in rows] == column == [e[name] for e in spy.episodes]
    assert [episode["episode"] for episode in spy.episodes] == list(range(len(rows)))
    for told, kept in zip(spy.evaluations, history.evaluations, strict=True):
        assert told == kept | {"infos": [{}] * len(kept["returns"])}
    assert [name for name, _ in spy.events] == ["begin", "end"]


def test_run_folder_layout(finished):
    folder = finished[0].run_dir
    expected = {"config.json", "episodes.csv", "tensorboard", "logs", "best", "best.keras"}
    expected.add("checkpoints")
    assert {path.name for path in folder.iterdir()} == expected
    config = json.loads((folder / "config.json").read_text())
    assert (config["format_version"], config["settings"]["hidden"]) == (2, [16])


def test_another_runs_folder_is_refused_untouched(finished):
    folder = finished[0].run_dir
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    with pytest.raises(krp.RunError, match=r"already holds a run.*resume=True"):
        small_agent().fit(10, run_dir=folder)
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_what_is_switched_off_is_not_written(capfd):
    agent = small_agent()
    agent.fit(30, actors=1, run_dir=None, verbose=0)
    assert list(Path().iterdir()) == [] and capfd.readouterr() == ("", "")
    agent.fit(
        30,
        actors=0,
        run_dir="bare",
        tensorboard=False,
        keep_best=0,
        checkpoint_every=None,
        verbose=0,
    )
    assert {path.name for path in Path("bare").iterdir()} == {"config.json", "episodes.csv", "logs"}
    agent.fit(30, actors=0, run_dir="run", callbacks=[TensorBoard("elsewhere")], verbose=0)
    assert curves("elsewhere") and not Path("run/tensorboard").exists()


def test_stop_on_evaluation_and_on_seconds():
    agent = small_agent()
    stop = StopOn("evaluation", 5)
    history = agent.fit(10**7, eval_every=200, run_dir=None, verbose=0, callbacks=[stop])
    assert history.stop_reason == "evaluation reached 5" and history.steps < 10**5
    history = agent.fit(10**9, callbacks=[StopOn("seconds", 1)], run_dir=None, verbose=0)
    assert history.stop_reason == "seconds reached 1"


def test_callback_can_use_the_agent_and_stop_it():
    class Curious(krp.callbacks.Callback):
        def on_episode_end(self, episode, logs):
            self.agent.stop_training = (
                self.agent.predict(np.eye(2)).tolist() == [0, 1] and episode > 50
            )

    history = small_agent().fit(10**6, callbacks=[Curious()], **QUIET)
    assert history.stop_reason == "stop_training" and history.updates == (history.steps - 20) // 2


def test_off_a_terminal_progress_is_plain_lines(capsys):
    small_agent().fit(200, actors=1, run_dir="run")
    printed = capsys.readouterr().out
    assert "\r" not in printed and "\x1b" not in printed
    for expected in ("learner: ", "1 process", "200/200", " left", "best.keras"):
        assert expected in printed


def test_progress_starts_no_process_where_fork_is_not_the_default():
    code = (
        "import multiprocessing, psutil; multiprocessing.set_start_method('spawn');"
        "from keras_rl_parallel.common.console import ProgressLine;"
        "ProgressLine(bar=False).say('said'); print(psutil.Process().children())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=user_environment())
    assert printed.split() == [b"said", b"[]"]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_on_a_terminal_progress_is_a_bar():
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    script = """
        import helpers, keras_rl_parallel as krp

        class Prints(krp.callbacks.Callback):
            def on_episode_end(self, episode, logs):
                print("[/mine]", end="", flush=True)

        helpers.small_agent().fit(500, actors=1, envs_per_actor=1, callbacks=[Prints()])
    """
    command = [sys.executable, write("s.py", script)]
    shown = b""
    with subprocess.Popen(command, stdout=terminal, env=user_environment()) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # That is how a terminal ends.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert (
        process.returncode == 0
        and b"100%" in shown
        and "━".encode() in shown
        and shown.count(b"[/mine]") == 100
        and b"00:00 left" in shown
    )
