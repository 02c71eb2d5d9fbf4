"""The callback that writes episodes.csv."""

import itertools
from collections.abc import Iterable

from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress
from keras_rl_parallel.io.files import Appender, replacing, set_aside

_COLUMNS = ("step", "actor", "episode_return", "episode_length")


class EpisodeLog(BuiltInCallback):
    """Internal: appends each finished episode to the run's episodes.csv."""

    def on_train_begin(self, logs: Logs) -> None:
        assert self.run_info.folder is not None
        self.on_finished_run()
        self._file = Appender(self.run_info.folder.episodes)

    def on_finished_run(self) -> None:
        """After a kill the file may be ahead of the checkpoint, or end in half a line."""
        assert self.run_info.folder is not None
        path, columns = self.run_info.folder.episodes, self.agent.history.history
        rows = zip(itertools.count(), *(columns[name] for name in _COLUMNS), strict=False)
        wanted = b"".join(map(_line, [("episode", *_COLUMNS), *rows]))
        found = path.read_bytes() if path.is_file() else b""
        if found == wanted:
            return
        if not (found.startswith(wanted) or wanted.startswith(found)):
            set_aside(path, "is not as this run wrote it")
        with replacing(path) as temporary:
            temporary.write_bytes(wanted)

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        self._file.write(_line([episode, *(logs[name] for name in _COLUMNS)]))

    def on_train_end(self, logs: Logs) -> None:
        self._file.flush()

    def on_progress(self, progress: Progress) -> None:
        self._file.flush(if_cheap=True)

    def on_checkpoint(self) -> None:
        self._file.flush()


def _line(cells: Iterable[object]) -> bytes:
    return ",".join(map(str, cells)).encode() + b"\n"
