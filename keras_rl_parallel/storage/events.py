"""TensorBoard's event files, written without TensorFlow."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.storage.appender import Appender


class EventFile:
    """Not TensorBoard's own file writer, whose thread dies of a full disk."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(
                f"Cannot write TensorBoard logs to {folder}: {error.strerror}."
            ) from None
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # Names must sort by time.
        self._file = Appender(folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}")
        self._records = RecordWriter(self._file)
        self.add(file_version="brain.Event:2")

    def restart_at(self, step: int) -> None:
        """Make TensorBoard drop what earlier files have from this step on."""
        from tensorboard.compat.proto.event_pb2 import SessionLog

        self.add(step=step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, scalars: Mapping[str, float], step: int) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self.add(step=step, summary={"value": values})

    def text(self, tag: str, markdown: str, step: int) -> None:
        tensor = {"dtype": "DT_STRING", "string_val": [markdown.encode()], "tensor_shape": {}}
        value = {"tag": tag, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}
        self.add(step=step, summary={"value": [value]})

    def add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def flush(self) -> None:
        self._file.flush()
