"""The callback that ends a run at a goal."""

import collections
import statistics
import time
from collections.abc import Callable

from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress
from keras_rl_parallel.common.settings import NUMBER, one_of, whole

_AVERAGES = {"average_return": "episode_return", "average_length": "episode_length"}
_NAMES = one_of(*_AVERAGES, "episode_return", "evaluation", "seconds")


class StopOn(BuiltInCallback):
    """Ends the run cleanly once `criterion` is at or above `value`.

    Args:
        criterion: "average_return", "average_length", "episode_return", "evaluation" (its mean),
            "seconds" (of training in this call), or a function from an episode's logs to a number.
        value: Where to stop.
        window: Episodes in an average. None is taken until there are that many.
    """

    def __init__(
        self, criterion: str | Callable[[Logs], float | None], value: float, window: int = 5
    ) -> None:
        self.criterion = criterion if callable(criterion) else _NAMES.check("criterion", criterion)
        self.value = NUMBER.check("value", int(value) if isinstance(value, bool) else value)
        self.window = whole(1).check("window", window)

    @property
    def suits_sweeps(self) -> bool:
        return self.criterion in ("evaluation", "seconds")

    def check_run(self, *, has_folder: bool, evaluates: bool) -> None:
        if self.criterion == "evaluation" and not evaluates:
            raise ValueError(
                'StopOn("evaluation") needs evaluation, but `eval_every` is None. '
                'Leave `eval_every` out, or stop on "average_return".'
            )

    def on_train_begin(self, logs: Logs) -> None:
        self._began_at = time.monotonic()
        self._recent: collections.deque[float] = collections.deque(maxlen=self.window)

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        if callable(self.criterion):
            self._check(self.criterion(logs))
        elif self.criterion == "episode_return":
            self._check(logs["episode_return"])
        elif self.criterion in _AVERAGES:
            self._recent.append(logs[_AVERAGES[self.criterion]])
            if len(self._recent) == self.window:
                self._check(statistics.fmean(self._recent))

    def on_evaluation_end(self, logs: Logs) -> None:
        if self.criterion == "evaluation":
            self._check(logs["mean"])

    def on_progress(self, progress: Progress) -> None:
        if self.criterion == "seconds":
            self._check(time.monotonic() - self._began_at)

    def _check(self, reached: float | None) -> None:
        if reached is not None and reached >= self.value and not self.agent.stop_training:
            name = getattr(self.criterion, "__name__", self.criterion)
            self.run_info.stop_reason = f"{name} reached {self.value:g}"
            self.agent.stop_training = True
