"""The callback that writes TensorBoard's logs."""

import os
import time
import warnings
from pathlib import Path
from typing import Any

from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress
from keras_rl_parallel.common.settings import FLAG, PATH
from keras_rl_parallel.common.text import tag
from keras_rl_parallel.io.events import EventFile

_FLUSH_SECONDS = 2
_HISTOGRAM_SECONDS, _HISTOGRAM_FRACTION = 300, 0.02
# The Custom Scalars tab: sections of charts, each of the curves whose tags match a pattern.
_LAYOUT = {
    "Is it learning?": {
        "Return: training and evaluation": "^(episode|evaluation|random_policy)/return$",
        "Episode length: training and evaluation": "^(episode|evaluation)/length$",
        "Exploration": "^(policy/(epsilon|noise_std)|learner/(temperature|entropy))$",
    },
    "Is it stable?": {
        "Loss": "^learner/loss$",
        "Value of the steps taken": "^learner/(q|value)$",
        "Actors restarted": "^faults/restarts$",
    },
    "Where does the time go?": {
        "Steps and updates a second": "^speed/",
        "Share of the time at work": "^busy/",
    },
}
_ROUNDS = {
    "How far does a round move PPO?": {
        "KL divergence and clip share": "^learner/(kl|clip_share)$",
        "Share of the returns' variance that the critic explains": "^learner/explained_variance$",
    }
}
_SHARES = {"What does it do?": {"Share of each action": "^actions/share_"}}


class TensorBoard(BuiltInCallback):
    """Writes the run's curves, histograms and settings, against env steps.

    Args:
        log_dir: Where to write. By default, `tensorboard/` in the run folder.
        clips: Whether to record one episode of each evaluation, for the Images tab. The env must
            render to "rgb_array".
    """

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, *, clips: bool = False
    ) -> None:
        self.log_dir = PATH.or_(None).check("log_dir", log_dir)
        self.clips = FLAG.check("clips", clips)

    def check_run(self, *, has_folder: bool, evaluates: bool) -> None:
        if self.log_dir is None and not has_folder:
            raise ValueError("With `run_dir=None`, TensorBoard needs a `log_dir` to write to.")
        if self.clips and not evaluates:
            raise ValueError("`clips` are of evaluations, so `eval_every` cannot be None.")

    def on_train_begin(self, logs: Logs) -> None:
        own = self.run_info.folder.tensorboard if self.run_info.folder else ""
        self._file = EventFile(Path(self.log_dir or own).expanduser().absolute())
        self._file.restart_at(logs["step"] + 1)  # A killed run wrote on after its checkpoint.
        layout = _LAYOUT | (_ROUNDS if "clip_range" in self.run_info.settings else {})
        layout |= _SHARES if self.run_info.has_action_shares else {}
        self._file.layout(layout)
        self._file.text("settings", _as_table(self.run_info.settings), logs["step"])
        if self.run_info.hparams:
            self._file.hparams(self.run_info.hparams)
        self._histograms_at = time.monotonic(), 0.0, logs["step"]
        self._has_warned = False
        self._flushed_at = 0.0
        self.on_checkpoint()

    def on_evaluation_end(self, logs: Logs) -> None:
        scalars = {
            "evaluation/return": logs["mean"],
            "evaluation/return_std": logs["std"],
            "evaluation/length": sum(logs["lengths"]) / len(logs["lengths"]),
        }
        self._file.scalars(scalars, logs["step"])
        if self.clips and (clip := self.run_info.clip):
            if clip.gif:
                self._file.image("evaluation/clip", clip.gif, clip.width, clip.height, logs["step"])
            elif not self._has_warned:
                self._has_warned = True
                warnings.warn(f"Training goes on without clips. {clip.failure}", stacklevel=1)

    def on_train_end(self, logs: Logs) -> None:
        self._write_histograms(logs["step"], 1.0)
        if verdict := self.agent.history.verdict:
            self._file.text("verdict", tag("p", verdict), logs["step"])
        if lines := self.run_info.time_account():
            self._file.text("bottleneck", "\n\n".join(lines), logs["step"])
        self.on_checkpoint()

    def on_progress(self, progress: Progress) -> None:
        if progress.scalars:
            self._file.scalars(progress.scalars, progress.step)
            then, fraction, _ = self._histograms_at
            is_far = progress.fraction - fraction >= _HISTOGRAM_FRACTION
            if is_far or time.monotonic() - then >= _HISTOGRAM_SECONDS:
                self._write_histograms(progress.step, progress.fraction)
        if time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self._file.flush(if_cheap=True)
            self._flushed_at = time.monotonic()

    def _write_histograms(self, step: int, fraction: float) -> None:
        if step > self._histograms_at[2]:
            self._file.histograms(self.run_info.histograms(), step)
            self._histograms_at = time.monotonic(), fraction, step

    def on_checkpoint(self) -> None:
        self._file.flush()
        self._flushed_at = time.monotonic()


def _as_table(settings: dict[str, Any]) -> str:
    """In HTML, within which TensorBoard reads no Markdown."""
    rows = (tag("tr", tag("td", name), tag("td", value)) for name, value in settings.items())
    return tag("table", tag("tr", tag("th", "Setting"), tag("th", "Value")), *rows)
