"""TensorBoard's event files, written without TensorFlow."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.io.files import Appender

_BUCKETS = 30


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
        self._add_bytes(tag, "text", markdown.encode(errors="replace"), step)

    def histograms(self, samples: Mapping[str, Array], step: int) -> None:
        values = [{"tag": tag, "histo": _histogram(each)} for tag, each in samples.items()]
        self.add(step=step, summary={"value": values})

    def image(self, tag: str, encoded: bytes, width: int, height: int, step: int) -> None:
        image = {"encoded_image_string": encoded, "width": width, "height": height}
        self.add(step=step, summary={"value": [{"tag": tag, "image": image}]})

    def layout(self, sections: Mapping[str, Mapping[str, str]]) -> None:
        """For the Custom Scalars tab: by section and chart, a pattern of tags."""
        from tensorboard.plugins.custom_scalar import layout_pb2, metadata

        layout = layout_pb2.Layout()
        for section, charts in sections.items():
            category = layout.category.add(title=section)
            for title, pattern in charts.items():
                category.chart.add(title=title, multiline={"tag": [pattern]})
        content = layout.SerializeToString()
        self._add_bytes(metadata.CONFIG_SUMMARY_TAG, metadata.PLUGIN_NAME, content, 0)

    def hparams(self, values: Mapping[str, Any], group: str = "") -> None:
        """TensorBoard takes these from a folder's first file."""
        from tensorboard.plugins.hparams import metadata, plugin_data_pb2

        start = plugin_data_pb2.SessionStartInfo(group_name=group, start_time_secs=time.time())
        for key, value in values.items():
            if isinstance(value, bool):
                start.hparams[key].bool_value = value
            elif isinstance(value, int | float):
                start.hparams[key].number_value = value
            else:
                start.hparams[key].string_value = str(value).encode(errors="replace").decode()
        data = plugin_data_pb2.HParamsPluginData(session_start_info=start)
        summary = {
            "tag": metadata.SESSION_START_INFO_TAG,
            "metadata": metadata.create_summary_metadata(data),
            "tensor": metadata.NULL_TENSOR,
        }
        self.add(summary={"value": [summary]})

    def add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def flush(self, *, if_cheap: bool = False) -> None:
        self._file.flush(if_cheap=if_cheap)

    def _add_bytes(self, tag: str, plugin: str, content: bytes, step: int) -> None:
        tensor = {"dtype": "DT_STRING", "string_val": [content], "tensor_shape": {}}
        value = {"tag": tag, "metadata": {"plugin_data": {"plugin_name": plugin}}, "tensor": tensor}
        self.add(step=step, summary={"value": [value]})


def _histogram(samples: Array) -> dict[str, Any]:
    values = samples.astype(float)
    margin = 1e-6 * max(1.0, np.abs(values).max())  # For values that are all alike.
    counts, edges = np.histogram(values, _BUCKETS, (values.min() - margin, values.max() + margin))
    return {
        "min": edges[0],
        "max": edges[-1],
        "num": len(values),
        "sum": values.sum(),
        "sum_squares": np.square(values).sum(),
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.tolist(),
    }
