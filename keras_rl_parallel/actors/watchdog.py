"""Decides when a silent env is hung rather than slow."""

from keras_rl_parallel.actors.messages import HEARTBEAT_SECONDS, Heartbeat

_TIMES_THE_LONGEST = 10
_LEAST_SECONDS = 30.0
_LEAST_SECONDS_AFTER_HANGS = 240.0
_LEAST_START_SECONDS = 120.0
_UNKNOWN_PACE_SECONDS = 1800.0
# More time than this between two looks passed while the machine slept or the run was held up.
_LONGEST_TICK = 1.0


class Liveness:
    """What one actor process has shown of being alive. Its reader thread calls `intercept`."""

    def __init__(self) -> None:
        self.signs = self.signs_seen = 0
        self.is_starting = self.was_starting = True
        self.silent_seconds = 0.0
        self.hung_for: float | None = None
        self._last_heartbeat: Heartbeat | None = None

    def intercept(self, message: object) -> object:
        if not isinstance(message, Heartbeat):
            self.signs += 1
            return message
        if message != self._last_heartbeat or message.phase == "idle":
            self.is_starting, self._last_heartbeat = message.phase == "starting", message
            self.signs += 1
        return None


class Watchdog:
    """Learns the longest that a healthy start and a healthy call take, from all actors."""

    def __init__(
        self, step_timeout: float | None, heartbeat_seconds: float = HEARTBEAT_SECONDS
    ) -> None:
        self.knows_pace = False  # Whether any env has completed a step.
        self._given = step_timeout
        self._heartbeat_seconds = heartbeat_seconds
        self._least = _LEAST_SECONDS
        self._longest_call = 0.0
        self._longest_start = 0.0

    def limit(self, is_starting: bool) -> float:
        if self._given and not is_starting:
            return self._given + 2 * self._heartbeat_seconds
        if not self.knows_pace:
            return max(_UNKNOWN_PACE_SECONDS, self._given or 0)
        if is_starting:
            return max(_LEAST_START_SECONDS, _TIMES_THE_LONGEST * self._longest_start)
        return max(self._least, _TIMES_THE_LONGEST * self._longest_call)

    def is_hung(self, actor: Liveness, elapsed: float) -> bool:
        """Call it regularly for each actor, with the seconds since the last call."""
        if actor.signs != actor.signs_seen:
            if actor.was_starting:
                self._longest_start = max(self._longest_start, actor.silent_seconds)
            else:
                self._longest_call = max(self._longest_call, actor.silent_seconds)
            actor.signs_seen, actor.was_starting = actor.signs, actor.is_starting
            actor.silent_seconds = 0.0
            return False
        actor.silent_seconds += min(elapsed, _LONGEST_TICK)
        if actor.silent_seconds <= self.limit(actor.was_starting):
            return False
        actor.hung_for, actor.silent_seconds = actor.silent_seconds, 0.0
        # It may have been a rare, slow call, which the next try should get through.
        self._least = min(2 * self._least, _LEAST_SECONDS_AFTER_HANGS)
        return True
