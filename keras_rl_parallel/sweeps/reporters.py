"""Tells the screen, the folder's files and the user's callbacks how a sweep is doing."""

import contextlib
import time
from typing import Any

from keras_rl_parallel.callbacks import Callback
from keras_rl_parallel.callbacks.base import BuiltInCallback, Progress, SweepInfo
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord, Trial
from keras_rl_parallel.sweeps.views import plots
from keras_rl_parallel.sweeps.views.leaderboard import leaderboard, summary, title_of
from keras_rl_parallel.sweeps.views.publisher import Publisher
from keras_rl_parallel.sweeps.views.screen import Screen
from keras_rl_parallel.training.callback_list import checked_callbacks

_SECONDS_BETWEEN_REPORTS = 30.0


def sweep_callbacks(given: Any) -> list[Callback]:
    callbacks = checked_callbacks(given)
    for callback in callbacks:
        is_for_runs = isinstance(callback, BuiltInCallback) and not callback.suits_sweeps
        if is_for_runs or not isinstance(callback, Callback):
            raise ValueError(
                f"This {type(callback).__name__} watches one run, and a sweep's `callbacks` see "
                'the sweep as a whole. Give it to each trial: `fit_options={"callbacks": [...]}`.'
            )
    return callbacks


class Reporters:
    """The screen, the files and the callbacks of a sweep. Callbacks have it as `self.agent`."""

    def __init__(
        self, definition: Definition, folder: SweepFolder, callbacks: list[Callback]
    ) -> None:
        self.stop_training = False
        self._folder = folder
        self._callbacks = callbacks
        self._begun: list[Callback] = []
        self._screen = Screen(definition.options.verbose)
        self._publisher = Publisher(folder, definition.space)
        self._record: SweepRecord | None = None
        self._published_at = time.monotonic()
        self._has_changed = False

    @property
    def leaderboard(self) -> list[dict[str, Any]]:
        return leaderboard(self._record, self._folder) if self._record else []

    def begin(self, record: SweepRecord) -> None:
        self._record = record
        self._info = SweepInfo(
            title_of(record), lambda: summary(record), lambda: plots.as_png(record, self._folder)
        )
        self._screen.begin(record, self._folder)
        budget = {name: record.terms[name] for name in ("steps", "seconds")}
        for callback in self._callbacks:
            callback.agent = self
            vars(callback)["run_info"] = self._info
            callback.on_train_begin({"run_dir": self._folder.path, **budget})
            self._begun.append(callback)

    def announce(self, workers: int, gpus: int, nodes: int) -> None:
        self._screen.announce(workers, gpus, nodes)

    def tick(self, running: list[list[int]]) -> str | None:
        """Return the reason to stop, if a callback has one."""
        assert self._record is not None
        self._screen.update(running)
        if self._has_changed and time.monotonic() - self._published_at >= _SECONDS_BETWEEN_REPORTS:
            self._publisher.everything(self._record)
            self._published_at, self._has_changed = time.monotonic(), False
        for callback in self._begun:
            if isinstance(callback, BuiltInCallback):
                callback.on_progress(Progress(0, 0.0, "", "", {}))
        return self._info.stop_reason if self.stop_training else None

    def trial_ended(self, candidate: Candidate, trial: Trial) -> None:
        assert self._record is not None
        self._has_changed = True
        self._publisher.leaderboard(self._record)
        self._screen.trial_ended(candidate, trial)
        if trial.score and not trial.error:
            logs = {"mean": trial.score.mean, "step": trial.steps, "seed": trial.seed}
            names = {"agent": candidate.agent, "env": candidate.env}
            for callback in self._begun:
                callback.on_evaluation_end(logs | names | {"settings": candidate.latest_settings})

    def end(self, stop_reason: str | None, error: BaseException | None) -> None:
        if (record := self._record) is None:
            return
        logs = {
            "seconds": record.seconds,
            "stop_reason": stop_reason,
            "error": error,
            "leaderboard": self.leaderboard,
            "run_dir": self._folder.path,
        }
        with contextlib.ExitStack() as steps:
            for callback in reversed(self._begun):
                steps.callback(callback.on_train_end, dict(logs))
            steps.callback(self._screen.end, stop_reason)
            if record.rounds:
                self._publisher.everything(record)
