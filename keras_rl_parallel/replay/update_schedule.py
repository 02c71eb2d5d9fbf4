"""When the learner may update, and when the actors may step."""

import dataclasses
import math
from typing import Any


@dataclasses.dataclass
class UpdateSchedule:
    """A rate limiter with two sides. Each step after the warm-up earns `updates_per_step` updates.

    The learner may run only updates that are earned, and actors may be only so many steps ahead
    of those that are done. So neither the number of actors nor their speed changes the ratio.
    """

    updates_per_step: float
    warmup_steps: int
    warmup_may_end_early: bool = False
    steps: int = 0
    updates: int = 0

    @property
    def updates_due(self) -> int:
        earned = max(0, self.steps - self.warmup_steps) * self.updates_per_step
        return math.floor(earned + 1e-9) - self.updates

    def end_warmup_if_allowed(self) -> None:
        if self.warmup_may_end_early:
            self.warmup_steps = min(self.warmup_steps, self.steps)

    def allows_steps(self, in_flight: int, slack: int) -> bool:
        """Whether actors may be given more work, beside `in_flight` steps not yet received."""
        # Counted from the step that earns the next update, so the two sides cannot both wait.
        next_update_at = self.warmup_steps + (self.updates + 1) / self.updates_per_step
        return self.steps + in_flight < next_update_at + slack

    def refill_from(self, steps: int) -> None:
        """For a replay that has lost steps: if it holds fewer than the warm-up, warm up again."""
        if steps <= self.warmup_steps:
            self.steps, self.updates = steps, 0

    def set_state(self, stored: dict[str, Any]) -> None:
        """Go on from a stored schedule. A changed ratio holds from here on, not for the past."""
        earlier = (RequestedUpdates if "requested" in stored else UpdateSchedule)(**stored)
        self.steps, self.warmup_steps = earlier.steps, earlier.warmup_steps
        self.warmup_may_end_early, self.updates = earlier.warmup_may_end_early, 0
        self.updates = max(0, self.updates_due - earlier.updates_due)


@dataclasses.dataclass
class RequestedUpdates(UpdateSchedule):
    """Updates are due when they are requested. `updates_per_step` is only a guess, for sizing."""

    requested: int = 0

    @property
    def updates_due(self) -> int:
        return self.requested - self.updates

    def allows_steps(self, in_flight: int, slack: int) -> bool:
        return self.updates_due / self.updates_per_step + in_flight < slack

    def refill_from(self, steps: int) -> None:
        self.requested = self.updates

    def set_state(self, stored: dict[str, Any]) -> None:
        self.steps, self.updates = stored["steps"], stored["updates"]
        self.requested = stored.get("requested", self.updates)
