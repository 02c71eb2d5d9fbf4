import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import toy_envs
from helpers import names_in, small_agent
from PIL import Image, ImageSequence

import keras_rl_parallel as krp
from keras_rl_parallel.cli.main import main

REDS = [0, 40, 80, 120, 160, 200]

ODD_STEM = "a" + ":" * (os.name != "nt") + " [größe] 100%d"


def frames_of(path):
    if str(path).endswith(".gif"):
        with Image.open(path) as gif:
            return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    with pytest.importorskip("av").open(io.BytesIO(Path(path).read_bytes())) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


class OldDrawn(toy_envs.OldStyle):
    def render(self, mode="human"):
        return np.full((8, 8), self.t / 5) if mode == "rgb_array" else None


@pytest.mark.parametrize("name", [f"{ODD_STEM}.gif", f"{ODD_STEM}.MP4"])
def test_every_step_is_filmed_and_scored_as_evaluate_does(name):
    agent = small_agent(toy_envs.Drawn)
    video = agent.play(name, 2, seed=4)
    assert [frame[9, 9, 0] for frame in frames_of(name)] == pytest.approx(REDS * 2, abs=8)
    assert video.returns == agent.evaluate(2, seed=4, actors=0, verbose=0).returns
    assert video.lengths == [5, 5] and "base64" in video._repr_html_() and names_in() == [name]


def test_instances_functions_and_old_envs_are_filmed_too():
    instance = toy_envs.Drawn()
    for env in (instance, lambda: toy_envs.Drawn()):
        frames = frames_of(small_agent(env).play().path)
        assert [frame[0, 0, 0] for frame in frames] == pytest.approx(REDS, abs=8)
    assert instance.render_mode is None
    frames = frames_of(small_agent(OldDrawn).play().path)
    assert [frame[0, 0, 1] for frame in frames] == pytest.approx([0, 51, 102, 153], abs=8)


def test_a_fast_env_keeps_its_pace_in_a_gif():
    small_agent(toy_envs.Drawn).play(fps=100)
    with Image.open("play.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (3, 20)


def test_an_endless_episode_is_stopped_with_a_warning():
    with pytest.warns(UserWarning, match="no time limit"):
        assert small_agent(lambda: toy_envs.Drawn(length=None)).play().lengths == [1000]


def test_errors_name_the_fix_and_leave_no_file(monkeypatch):
    with pytest.raises(krp.EnvError, match="should return an RGB array"):
        small_agent().play()
    agent = small_agent(toy_envs.Drawn)
    with pytest.raises(ValueError, match=r"\.gif or \.mp4"):
        agent.play("clip.avi")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match="pip install av"):
        agent.play("clip.mp4")
    assert names_in() == []


def test_krp_play_needs_no_display(monkeypatch, capsys):
    for name in ("DISPLAY", "SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    krp.D3QN("CartPole-v1", seed=0).save("model.keras")
    flags = ["--env", "CartPole-v1", "--max-episode-steps", "6", "--output", "clips/a.mp4"]
    assert main(["play", "model.keras", *flags]) == 0
    assert "return 6 in 6 steps" in capsys.readouterr().out
    frames = frames_of("clips/a.mp4")
    assert len(frames) == 7 and frames[0].shape == (400, 600, 3) and frames[0].std() > 10


def test_history_plot_has_the_mean_the_band_and_the_evaluations():
    history = krp.History(steps=3000)
    history.history["step"] = list(range(1, 3001))
    history.history["episode_return"] = [step + 100 * (-1) ** step for step in range(1, 3001)]
    history.evaluations = [
        {"step": 1000, "mean": 7, "ci95": 2},
        {"step": 3000, "mean": 9, "ci95": np.inf},
    ]
    (axes,) = history.plot("plots/curve.png").axes
    steps, means = axes.lines[0].get_data()
    assert len(steps) > 50 and means == pytest.approx(steps, abs=3)
    band = axes.collections[0].get_paths()[0].vertices
    assert np.abs(band[:, 1] - band[:, 0]) == pytest.approx(115, abs=10)
    assert axes.containers[0].lines[0].get_xydata().tolist() == [[1000, 7], [3000, 9]]
    assert Image.open("plots/curve.png").size == (800, 360)
    assert "No episode" in krp.History().plot().axes[0].texts[0].get_text()
