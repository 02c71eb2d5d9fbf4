"""The base of all callbacks, and what the built-in ones see of a run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_rl_parallel.actors.film import Clip
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.storage.best_files import Save
from keras_rl_parallel.storage.ranking import Ranking
from keras_rl_parallel.storage.run_folder import RunFolder

Logs = dict[str, Any]


class Callback:
    """Override any of the four hooks. They run in the calling process and thread.

    `self.agent` is the agent in training; set `self.agent.stop_training = True` to end the run.
    """

    agent: Any

    def on_train_begin(self, logs: Logs) -> None:
        """`logs` has `step`, `updates`, `steps`, `episodes`, `run_dir` and `devices`."""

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


@dataclasses.dataclass
class RunView:
    """Internal: the parts of a run that built-in callbacks use."""

    title: str
    folder: RunFolder | None
    evaluates: bool
    ranking: Ranking
    save: Save
    # The latest weights, or during a hook those that played its episode or evaluation.
    weights: Snapshot
    notices: list[str]
    settings: dict[str, Any]
    hparams: dict[str, Any]  # Those settings by which runs are compared.
    best_file: Path | None = None
    has_action_shares: bool = False
    is_paused: bool = False  # It was stopped, but the same call is to go on with it later.
    histograms: Callable[[], dict[str, Array]] = dict
    clip: Clip | None = None  # Of the latest evaluation.
    stop_reason: str = "stop_training"
    time_account: Callable[[], list[str]] = list  # Where the time goes, and what to change.
    # A sentence on whether the best model beats a random policy, and whether that is bad news.
    verdict: Callable[[], tuple[str, bool]] = lambda: ("", False)


@dataclasses.dataclass
class SweepView:
    """Internal: the same for a sweep."""

    title: str
    summary: Callable[[], list[str]]
    picture: Callable[[], bytes | None]
    stop_reason: str = "stop_training"


@dataclasses.dataclass(frozen=True)
class Progress:
    """Internal: where the run stands, and what happened since the last such report."""

    step: int
    fraction: float  # Of this call's budget.
    staffing: str
    note: str  # What the run is busy with, once it takes no more steps.
    scalars: dict[str, float]


class BuiltIn(Callback):
    """Internal: a callback that also sees the run itself."""

    _run: RunView
    _is_of_a_sweep = False  # It marks the run as a trial.

    @property
    def _suits_sweeps(self) -> bool:
        """Whether `_run` may be a `SweepView`."""
        return False

    def _check_run(self, *, has_folder: bool, evaluates: bool) -> None:
        """Called before anything is started or written, so it may refuse the run."""

    def _on_progress(self, progress: Progress) -> None:
        """Called at least about once a second, and at every hundredth of the budget."""

    def _repair(self) -> None:
        """Called in place of the hooks if the run is finished, to rewrite any lost files."""

    def _flush(self) -> None:
        """Called before a checkpoint, so that no file is behind it."""
