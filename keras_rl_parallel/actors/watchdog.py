"""Decides when a silent env is hung rather than slow."""

import dataclasses

from keras_rl_parallel.actors.messages import PULSE_SECONDS

_TIMES_THE_LONGEST = 10
_LEAST_SECONDS = 30.0
_LEAST_SECONDS_AFTER_HANGS = 240.0
_LEAST_START_SECONDS = 120.0
_UNKNOWN_PACE_SECONDS = 1800.0
# More time than this between two looks passed while the machine slept or the run was held up.
_LONGEST_TICK = 1.0


@dataclasses.dataclass
class Silence:
    """How long one actor has shown no sign of life."""

    signs: int = 0
    seconds: float = 0.0
    is_starting: bool = True


class Watchdog:
    """Learns the longest that a healthy start and a healthy call take, from all actors."""

    def __init__(self, step_timeout: float | None, pulse_seconds: float = PULSE_SECONDS) -> None:
        self.knows_pace = False  # Whether any env has completed a step.
        self._given = step_timeout
        self._pulse_seconds = pulse_seconds
        self._least = _LEAST_SECONDS
        self._longest_call = 0.0
        self._longest_start = 0.0

    def limit(self, is_starting: bool) -> float:
        if self._given and not is_starting:
            return self._given + 2 * self._pulse_seconds
        if not self.knows_pace:
            return max(_UNKNOWN_PACE_SECONDS, self._given or 0)
        if is_starting:
            return max(_LEAST_START_SECONDS, _TIMES_THE_LONGEST * self._longest_start)
        return max(self._least, _TIMES_THE_LONGEST * self._longest_call)

    def is_hung(self, silence: Silence, signs: int, is_starting: bool, elapsed: float) -> bool:
        if signs != silence.signs:
            if silence.is_starting:
                self._longest_start = max(self._longest_start, silence.seconds)
            else:
                self._longest_call = max(self._longest_call, silence.seconds)
            silence.signs, silence.seconds, silence.is_starting = signs, 0.0, is_starting
            return False
        silence.seconds += min(elapsed, _LONGEST_TICK)
        if silence.seconds <= self.limit(silence.is_starting):
            return False
        # It may have been a rare, slow call, which the next try should get through.
        self._least = min(2 * self._least, _LEAST_SECONDS_AFTER_HANGS)
        return True
