"""What an episode is worth: its return, or the user's own `score`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from keras_rl_parallel.common.errors import users_traceback

_EPISODE_KEYS = ("episode_return", "episode_length")


@dataclasses.dataclass(frozen=True)
class Measure:
    score: Callable[[dict[str, Any]], float] | str | None

    def __post_init__(self) -> None:
        if not (self.score is None or isinstance(self.score, str) or callable(self.score)):
            raise TypeError(
                "Expected `score` to be a function of an episode's logs, or a key of the env's "
                f"`info`. Received: {self.score!r:.200}"
            )

    @property
    def name(self) -> str | None:
        """None for the return, which does not compare between envs."""
        if callable(self.score):
            return getattr(self.score, "__name__", "<lambda>").replace("<lambda>", "score")
        return None if self.score == "episode_return" else self.score

    def __call__(self, episode_return: float, length: int, info: dict[str, Any]) -> float:
        logs = {"episode_return": episode_return, "episode_length": length, "info": info}
        try:
            value = self._read(logs)
        except Exception as error:
            raise ValueError(
                f"`score` failed on an episode. It gets a dict of `episode_return`, "
                f"`episode_length` and the last `info`, which had the keys {list(info)}.\n\n"
                f"{users_traceback(error)}"
            ) from None
        try:
            if not isinstance(value, str) and math.isfinite(value):
                return float(value)
        except TypeError:
            pass
        raise ValueError(f"Expected `score` to give a finite number. Received: {value!r:.200}")

    def _read(self, logs: dict[str, Any]) -> Any:
        if callable(self.score):
            return self.score(logs)
        key = self.score or "episode_return"
        return logs[key] if key in _EPISODE_KEYS else logs["info"][key]
