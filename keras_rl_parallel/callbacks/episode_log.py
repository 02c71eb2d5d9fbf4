"""The callback that writes episodes.csv."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterable

from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.io.files import Appender, replacing, set_aside

_COLUMNS = ("step", "actor", "episode_return", "episode_length")
_INFO_CELLS = re.compile(rb"^((?:[^,\n]*,){4}[^,\n]*),.*$", re.MULTILINE)


class EpisodeLog(BuiltInCallback):
    """Internal: appends each finished episode to the run's episodes.csv."""

    def on_train_begin(self, logs: Logs) -> None:
        self.on_finished_run()

    def on_finished_run(self) -> None:
        """After a kill the file may be ahead of the checkpoint, or end in half a line."""
        assert self.run_info.folder is not None
        path, columns = self.run_info.folder.episodes, self.agent.history.history
        names = [*_COLUMNS, *(name for name in columns if name not in _COLUMNS)]
        rows = zip(itertools.count(), *(columns[name] for name in names), strict=False)
        wanted = _lines([("episode", *names), *rows])
        found = path.read_bytes() if path.is_file() else b""
        if found != wanted:
            if not _is_ours(found, wanted):
                set_aside(path, "is not as this run wrote it")
            with replacing(path) as temporary:
                temporary.write_bytes(wanted)
        self._file, self._names, self._known = Appender(path), names, len(columns)

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        columns = self.agent.history.history
        self._file.write(_lines([[episode, *(columns[name][episode] for name in self._names)]]))
        if len(columns) > self._known:
            self._known = len(columns)
            self._file.flush()
            try:
                self.on_finished_run()
            except RunError as error:
                warnings.warn(f"episodes.csv goes on without a new column. {error}", stacklevel=1)

    def on_train_end(self, logs: Logs) -> None:
        self._file.flush()

    def on_progress(self, progress: Progress) -> None:
        self._file.flush(if_cheap=True)

    def on_checkpoint(self) -> None:
        self._file.flush()


def _is_ours(found: bytes, wanted: bytes) -> bool:
    """Whether one is the start of the other, apart from the columns of `info`."""
    header, has_rows, _ = found.partition(b"\n")
    names = next(csv.reader([header.decode(errors="replace").replace("\r", "")]), [])
    if has_rows and not all(name.startswith("info/") for name in names[1 + len(_COLUMNS) :]):
        return False
    found, wanted = (_INFO_CELLS.sub(rb"\1", each) for each in (found, wanted))
    return found.startswith(wanted) or wanted.startswith(found)


def _lines(rows: Iterable[Iterable[object]]) -> bytes:
    """A missing number is an empty cell."""
    cells = (["" if cell != cell else str(cell) for cell in row] for row in rows)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(cells)
    return text.getvalue().encode()
