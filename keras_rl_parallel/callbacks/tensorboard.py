import os
import time
from pathlib import Path
from typing import Any

from keras_rl_parallel.callbacks.base import BuiltIn, Logs, Progress
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.settings import PATH

_FLUSH_SECONDS = 5


class TensorBoard(BuiltIn):
    """Writes the run's curves, against env steps.

    Args:
        log_dir: Where to write. By default, `tensorboard/` in the run folder.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        self.log_dir = PATH.or_(None).check("log_dir", log_dir)
        self._writer: Any = None

    def _check_run(self, *, has_folder: bool, evaluates: bool) -> None:
        if self.log_dir is None and not has_folder:
            raise ValueError("With `run_dir=None`, TensorBoard needs a `log_dir` to write to.")

    def on_train_begin(self, logs: Logs) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        own = self._run.folder.tensorboard if self._run.folder else ""
        folder = Path(self.log_dir or own).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(
                f"Cannot write TensorBoard logs to {folder}: {error.strerror}."
            ) from None
        self._writer = EventFileWriter(str(folder), max_queue_size=256, flush_secs=_FLUSH_SECONDS)
        # This makes TensorBoard drop what a killed run wrote after its last checkpoint.
        start = SessionLog(status=SessionLog.START)
        self._writer.add_event(
            Event(wall_time=time.time(), step=logs["step"] + 1, session_log=start)
        )

    def on_evaluation_end(self, logs: Logs) -> None:
        scalars = {
            "evaluation/return": logs["mean"],
            "evaluation/return_std": logs["std"],
            "evaluation/length": sum(logs["lengths"]) / len(logs["lengths"]),
        }
        self._write(scalars, logs["step"])

    def on_train_end(self, logs: Logs) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _on_progress(self, progress: Progress) -> None:
        if progress.scalars:
            self._write(progress.scalars, progress.step)

    def _flush(self) -> None:
        self._writer.flush()

    def _write(self, scalars: dict[str, float], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)
