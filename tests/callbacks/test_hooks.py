from pathlib import Path

import pytest
import toy_envs
from helpers import QUIET, small_agent

import keras_rl_parallel as krp
from keras_rl_parallel.callbacks import StopOn


def test_folder_that_cannot_be_made_is_a_run_error():
    Path("file").touch()
    for run_dir in ("file", "file/run"):
        with pytest.raises(krp.RunError, match="Cannot use"):
            small_agent().fit(10, run_dir=run_dir)


class Growing(toy_envs.Toy):
    """Episode n lasts n steps, and returns 2n."""

    def __init__(self):
        super().__init__(length=0)

    def reward(self, action):
        return 2.0

    def info(self):
        return {"size": self.length}

    def reset(self, **options):
        self.length += 1
        return super().reset(**options)


@pytest.mark.parametrize(
    ("stop", "episodes"),
    [
        (StopOn("episode_return", 8), 4),
        (StopOn("average_return", 8, window=3), 5),
        (StopOn("average_length", 8, window=3), 9),
        (StopOn("average_length", 1, window=4), 4),
        (StopOn(lambda logs: logs["info"]["size"], 6), 6),
    ],
)
def test_stop_on_ends_at_the_right_episode(stop, episodes):
    history = small_agent(Growing).fit(10_000, actors=0, callbacks=[stop], **QUIET)
    assert history.history["episode_length"] == list(range(1, episodes + 1))
    assert "reached" in history.stop_reason
