"""The base of all callbacks, and what they see of a run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.console import say
from keras_rl_parallel.envs.rendering import Clip
from keras_rl_parallel.io.best_models import Ranking, Save
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.networks.weights import Snapshot

Logs = dict[str, Any]


class Callback:
    """Override any of the hooks. They run in the calling process and thread.

    `self.agent` is the agent in training; set `self.agent.stop_training = True` to end the run.
    `self.run_info` has the run's `title`, `settings`, `folder`, and the `ranking` of its models.
    """

    agent: Any
    run_info: RunInfo

    def check_run(self, *, has_folder: bool, evaluates: bool) -> None:
        """Called before anything is started or written, so it may refuse the run."""

    def set_run(self, run_info: RunInfo) -> None:
        """Called for every callback before the first `on_train_begin`."""
        self.run_info = run_info

    def on_train_begin(self, logs: Logs) -> None:
        """`logs` has `step`, `updates`, `steps`, `episodes`, `seconds`, `run_dir` and `devices`."""

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        """`logs` has `episode_return`, `episode_length`, `step`, `actor` and the last `info`.

        `episode` counts from 0 over the whole run.
        """

    def on_evaluation_end(self, logs: Logs) -> None:
        """`logs` has `mean`, `std`, `ci95`, `returns`, `lengths`, `infos`, `capped` and `step`.

        If the model took one action throughout, that is `only_action`.
        """

    def on_train_end(self, logs: Logs) -> None:
        """`logs` has `step`, `updates`, `seconds`, `stop_reason` and `error`, if one ended it."""

    def on_progress(self, progress: Progress) -> None:
        """Called about twice a second, and at every hundredth of the budget.

        `progress` has the `step`, the budget's `fraction`, and the `scalars` that TensorBoard gets.
        """

    def on_checkpoint(self) -> None:
        """Called before a checkpoint is written, so that no file need be behind it."""

    def on_finished_run(self) -> None:
        """Called in place of the other hooks if a resumed run has nothing left to do."""


@dataclasses.dataclass
class RunInfo:
    """What callbacks see of a run."""

    title: str
    folder: RunFolder | None
    evaluates: bool
    ranking: Ranking
    save: Save
    optimizer: Callable[[], Any]  # Gives one on which a Keras callback may set the learning rate.
    # The latest weights, or during a hook those that played its episode or evaluation.
    weights: Snapshot
    notices: list[str]
    settings: dict[str, Any]
    hparams: dict[str, Any]  # Those settings by which runs are compared.
    best_file: Path | None = None
    plays_baseline: bool = True  # Whether to evaluate a random policy too.
    has_action_shares: bool = False
    is_paused: bool = False  # It was stopped, but the same call is to go on with it later.
    histograms: Callable[[], dict[str, Array]] = dict
    clip: Clip | None = None  # Of the latest evaluation.
    stop_reason: str = "stop_training"
    say: Callable[[str], None] = say  # Prints a line, above any progress bar.
    time_account: Callable[[], list[str]] = list  # Where the time goes, and what to change.
    # A sentence on whether the best model beats a random policy, and whether that is bad news.
    verdict: Callable[[], tuple[str, bool]] = lambda: ("", False)


@dataclasses.dataclass
class SweepInfo:
    """What callbacks see of a sweep."""

    title: str
    summary: Callable[[], list[str]]
    picture: Callable[[], bytes | None]
    stop_reason: str = "stop_training"


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where the run stands, and what happened since the last such report."""

    step: int
    fraction: float  # Of what this call has to do.
    actors: str
    activity: str  # What the run is busy with, once it takes no more steps.
    scalars: dict[str, float]


class BuiltInCallback(Callback):
    """A callback of this package. It runs none of the user's code, so Ctrl-C can wait for it."""

    @property
    def suits_sweeps(self) -> bool:
        """Whether it can watch a whole sweep, in which case `run_info` is a `SweepInfo`."""
        return False
