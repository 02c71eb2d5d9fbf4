from keras_rl_parallel.callbacks.base import BuiltIn, Logs, Progress

_COLUMNS = ("step", "actor", "episode_return", "episode_length")


class EpisodeLog(BuiltIn):
    """Internal: appends each finished episode to the run's episodes.csv."""

    def on_train_begin(self, logs: Logs) -> None:
        assert self._run.folder is not None
        self._file = self._run.folder.episodes.open("a", encoding="utf-8", newline="")
        if not self._file.tell():
            self._file.write(",".join(["episode", *_COLUMNS]) + "\n")

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        self._file.write(",".join([str(episode), *(str(logs[name]) for name in _COLUMNS)]) + "\n")

    def on_train_end(self, logs: Logs) -> None:
        self._file.close()

    def _on_progress(self, progress: Progress) -> None:
        self._file.flush()
