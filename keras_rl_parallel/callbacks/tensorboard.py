import os
import time
from pathlib import Path
from typing import Any

from keras_rl_parallel.callbacks.base import BuiltIn, Logs, Progress
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.settings import PATH
from keras_rl_parallel.storage.appender import Appender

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
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        own = self._run.folder.tensorboard if self._run.folder else ""
        folder = Path(self.log_dir or own).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(
                f"Cannot write TensorBoard logs to {folder}: {error.strerror}."
            ) from None
        # Not TensorBoard's own file writer, whose thread dies of a full disk. Names sort by time.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._file = Appender(folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}")
        self._records = RecordWriter(self._file)
        self._add(file_version="brain.Event:2")
        # This makes TensorBoard drop what a killed run wrote after its last checkpoint.
        self._add(step=logs["step"] + 1, session_log=SessionLog(status=SessionLog.START))
        self._flush()

    def on_evaluation_end(self, logs: Logs) -> None:
        scalars = {
            "evaluation/return": logs["mean"],
            "evaluation/return_std": logs["std"],
            "evaluation/length": sum(logs["lengths"]) / len(logs["lengths"]),
        }
        self._write(scalars, logs["step"])

    def on_train_end(self, logs: Logs) -> None:
        self._flush()

    def _on_progress(self, progress: Progress) -> None:
        if progress.scalars:
            self._write(progress.scalars, progress.step)
        if time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        self._file.flush()
        self._flushed_at = time.monotonic()

    def _write(self, scalars: dict[str, float], step: int) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._add(step=step, summary={"value": values})

    def _add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
