import io
import json
import urllib.request

import numpy as np
import pytest
import toy_envs
from helpers import SMALL, chromium, eventually, small_agent, tensorboard_on
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_rl_parallel as krp
from keras_rl_parallel.callbacks import TensorBoard


class Telling(toy_envs.Drawn):
    def info(self):
        numbers = {"won": np.True_, "arm": {"angle": np.array([0.25])}, "speed": 3}
        return numbers | {"word": "x", "row": np.ones(3), "broken": np.nan, "huge": 10**400}


Telling.__name__ = "<b>*Telling*</b> | x"


def events_in(folder):
    return EventAccumulator(str(folder), {"histograms": 0, "images": 0}).Reload()


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    agent = small_agent(Telling, gamma=0.0, epsilon_end=0.0, prioritized=False)
    folder = tmp_path_factory.mktemp("board") / "run"
    callbacks = [TensorBoard(clips=True)]
    return agent.fit(
        2000, actors=0, run_dir=folder, eval_every=1000, callbacks=callbacks, verbose=0
    )


def test_histograms_shares_and_infos_have_the_runs_values(history):
    events = events_in(history.run_dir / "tensorboard")
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith("info/")]
    infos = {tag: {point.value for point in events.Scalars(tag)} for tag in tags}
    assert infos == {"info/won": {1}, "info/arm/angle": {0.25}, "info/speed": {3}}
    shares = np.array([[p.value for p in events.Scalars(f"actions/share_{a}")] for a in (0, 1)])
    assert shares.sum(axis=0) == pytest.approx(1) and shares[0].mean() == pytest.approx(
        0.5, abs=0.1
    )
    q = events.Histograms("learner/q_values")
    assert 10 < len(q) <= 51 and q[-1].step == 2000
    last = q[-1].histogram_value  # A right move is worth 1, and a wrong one 0.
    assert (last.min, last.max) == pytest.approx((0, 1), abs=0.1) and sum(last.bucket) == last.num
    errors = [each.histogram_value for each in events.Histograms("learner/td_errors")]
    assert errors[-1].sum_squares / errors[-1].num < errors[0].sum_squares / errors[0].num / 10


def test_each_evaluation_has_a_clip(history):
    clips = events_in(history.run_dir / "tensorboard").Images("evaluation/clip")
    assert [clip.step for clip in clips] == [logs["step"] for logs in history.evaluations]
    gif = Image.open(io.BytesIO(clips[0].encoded_image_string))
    assert (gif.size, gif.n_frames) == ((45, 31), 5)


def test_a_long_episode_is_thinned_out_in_an_actor():
    agent = small_agent(lambda: toy_envs.Drawn(length=600))
    options = {"eval_episodes": 2, "max_episode_steps": 600, "run_dir": None, "verbose": 0}
    agent.fit(30, actors=1, callbacks=[TensorBoard("log", clips=True)], **options)
    (clip,) = events_in("log").Images("evaluation/clip")
    assert Image.open(io.BytesIO(clip.encoded_image_string)).n_frames == 75


def test_continuous_actions_are_in_the_envs_units_and_a_blind_env_trains_on():
    agent, board = (
        krp.DDPG(toy_envs.Aim, seed=0, **SMALL | {"warmup_steps": 90}),
        TensorBoard("log", clips=True),
    )
    with pytest.warns(UserWarning, match="without clips.*RGB array"):
        assert agent.fit(100, actors=0, run_dir=None, callbacks=[board], verbose=0).evaluations
    spreads = [each.histogram_value for each in events_in("log").Histograms("actions/element_1")]
    assert -101 < min(x.min for x in spreads) < -50 and 250 < max(x.max for x in spreads) < 301


@pytest.mark.docs
def test_a_real_tensorboard_shows_every_view(history):
    def shown(selector):
        script = """
            const within = root => [...root.querySelectorAll("*")].flatMap(
                each => [each, ...(each.shadowRoot ? within(each.shadowRoot) : [])]);
            return within(document).filter(each => each.matches(arguments[0]))
                .filter(each => each.getClientRects().length).map(each => each.textContent.trim());
        """
        return browser.execute_script(script, selector)

    with tensorboard_on(history.run_dir.parent) as address, chromium() as browser:
        with urllib.request.urlopen(f"{address}data/plugin/custom_scalars/layout") as answer:
            assert json.load(answer)["category"][0]["title"] == "Is it learning?"
        for tab, selector, is_ready in [
            ("custom_scalars", "g.line-plot path, .line-plot path", lambda found: len(found) >= 10),
            ("text", "td", lambda found: Telling.__name__ in found and "gamma" in found),
            ("histograms", "vz-histogram-timeseries", lambda found: len(found) == 2),
            ("images", "tf-image-loader", lambda found: len(found) == 1),
            ("hparams", "td, vaadin-grid-cell-content", lambda found: "D3QN" in found),
        ]:
            browser.get("about:blank")
            browser.get(f"{address}#{tab}")
            eventually(lambda: is_ready(shown(selector)), 30)  # noqa: B023
