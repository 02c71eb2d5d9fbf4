"""The callback that keeps a run's best models."""

import statistics
import time
import warnings

from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress
from keras_rl_parallel.common import limits
from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.settings import NUMBER, one_of, whole
from keras_rl_parallel.io.best_models import BestFiles, RankedModel
from keras_rl_parallel.io.run_folder import MODEL_FORMATS

# Average returns may improve hundreds of times a second, and a save takes tens of milliseconds.
_SECONDS_BETWEEN_WRITES = 10.0


class BestModels(BuiltInCallback):
    """Keeps the run's top `k` models in `best/`, and the very best as `best.keras`.

    Args:
        k: How many to keep.
        format: "keras" or "h5".
        monitor: "evaluation" or "average_return". With no evaluation it falls back to the average
            return, and with no finished episode to the last weights.
        window: Episodes in the average return.
        threshold: The least score that earns a place in `best/`. `best.keras` is always written.
    """

    def __init__(
        self,
        k: int = 3,
        format: str = "keras",
        monitor: str = "evaluation",
        window: int = 5,
        threshold: float | None = None,
    ) -> None:
        self.k = whole(1, limits.MOST_BEST_MODELS).check("k", k)
        self.format = one_of(*MODEL_FORMATS).check("format", format)
        self.monitor = one_of("evaluation", "average_return").check("monitor", monitor)
        self.window = whole(1).check("window", window)
        self.threshold = NUMBER.or_(None).check("threshold", threshold)

    def on_train_begin(self, logs: Logs) -> None:
        self._files = self.run_info.folder and BestFiles(self.run_info.folder)
        self._written_at = time.monotonic()
        self._unwritten = self._has_warned = False
        self._first_step = logs["step"]
        earlier = self.run_info.ranking.candidates
        evaluates = self.run_info.evaluates and self.monitor == "evaluation"
        if earlier and earlier[0].monitor == "evaluation" and not evaluates:
            warnings.warn(
                "This run's best models were ranked by evaluation, which average returns cannot "
                "displace. Keep evaluating to update them, or `save` the latest model yourself.",
                stacklevel=1,
            )

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        if len(returns := self._recent_returns) == self.window:
            self.offer(logs["step"], "average_return", statistics.fmean(returns))

    def on_evaluation_end(self, logs: Logs) -> None:
        if self.monitor == "evaluation":
            self.offer(logs["step"], "evaluation", logs["mean"])
            if self._unwritten:
                self._write()

    def on_train_end(self, logs: Logs) -> None:
        if logs["step"] > self._first_step or self.run_info.ranking.candidates:
            if 0 < len(returns := self._recent_returns) < self.window:
                self.offer(logs["step"], "average_return", statistics.fmean(returns))
            self.offer(logs["step"], "last", None)
            self._write()

    @property
    def _recent_returns(self) -> list[float]:
        returns = self.agent.history.history["episode_return"]
        return returns[max(self.run_info.ranking.first_episode, len(returns) - self.window) :]

    def on_finished_run(self) -> None:
        assert self.run_info.folder is not None
        files, ranking = BestFiles(self.run_info.folder), self.run_info.ranking
        if ranking.candidates and not files.are_intact(ranking, self.format, self.threshold):
            files.write(ranking, self.format, self.threshold, self.run_info.save)

    def on_progress(self, progress: Progress) -> None:
        if self._unwritten and time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write()

    def offer(self, step: int, monitor: str, score: float | None) -> None:
        """Rank the weights that the present hook is about, by a score of your own."""
        candidate = RankedModel(self.run_info.weights, step, monitor, score)
        self._unwritten |= self.run_info.ranking.offer(candidate, self.k)

    def _write(self) -> None:
        self._written_at, run = time.monotonic(), self.run_info
        try:
            if run.folder and self._files and run.ranking.candidates:
                self._files.write(run.ranking, self.format, self.threshold, run.save)
                run.best_file = run.folder.best(self.format)
            self._unwritten = self._has_warned = False
        except RunError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{error} The best models are kept in memory, and written once that works. "
                    "After the run, `agent.restore_best().save(path)` writes the best elsewhere.",
                    stacklevel=1,
                )
