import os
import time
from pathlib import Path

from keras_rl_parallel.callbacks.base import BuiltIn, Logs, Progress
from keras_rl_parallel.common.settings import PATH
from keras_rl_parallel.storage.events import EventFile

_FLUSH_SECONDS = 2


class TensorBoard(BuiltIn):
    """Writes the run's curves, against env steps.

    Args:
        log_dir: Where to write. By default, `tensorboard/` in the run folder.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        self.log_dir = PATH.or_(None).check("log_dir", log_dir)

    def _check_run(self, *, has_folder: bool, evaluates: bool) -> None:
        if self.log_dir is None and not has_folder:
            raise ValueError("With `run_dir=None`, TensorBoard needs a `log_dir` to write to.")

    def on_train_begin(self, logs: Logs) -> None:
        own = self._run.folder.tensorboard if self._run.folder else ""
        self._file = EventFile(Path(self.log_dir or own).expanduser().absolute())
        self._file.restart_at(logs["step"] + 1)  # A killed run wrote on after its checkpoint.
        self._flush()

    def on_evaluation_end(self, logs: Logs) -> None:
        scalars = {
            "evaluation/return": logs["mean"],
            "evaluation/return_std": logs["std"],
            "evaluation/length": sum(logs["lengths"]) / len(logs["lengths"]),
        }
        self._file.scalars(scalars, logs["step"])

    def on_train_end(self, logs: Logs) -> None:
        if lines := self._run.time_account():
            self._file.text("bottleneck", "\n\n".join(lines), logs["step"])
        self._flush()

    def _on_progress(self, progress: Progress) -> None:
        if progress.scalars:
            self._file.scalars(progress.scalars, progress.step)
        if time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        self._file.flush()
        self._flushed_at = time.monotonic()
