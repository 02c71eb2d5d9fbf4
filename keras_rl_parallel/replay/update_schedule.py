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
    granted: int = 0  # Updates that no step has earned.

    @property
    def updates_due(self) -> int:
        earned = max(0, self.steps - self.warmup_steps) * self.updates_per_step
        return math.floor(earned + 1e-9) + self.granted - self.updates

    def grant(self, updates: int) -> None:
        """Make further updates due, such as those on demonstrations."""
        self.granted += updates

    @property
    def most_steps_ahead(self) -> float:
        """The most that all open requests together should ask for."""
        return math.inf

    def note_divergence(self) -> None:
        """Batches have been sampled for updates that will never be counted."""

    def end_warmup_if_allowed(self) -> None:
        if self.warmup_may_end_early:
            self.warmup_steps = min(self.warmup_steps, self.steps)

    def allows_steps(self, in_flight: int, slack: int) -> bool:
        """Whether actors may be given more work, beside `in_flight` steps not yet received."""
        # Counted from the step that earns the next update, so the two sides cannot both wait.
        next_update_at = (
            self.warmup_steps + (self.updates - self.granted + 1) / self.updates_per_step
        )
        return self.steps + in_flight < next_update_at + slack

    def refill_from(self, steps: int) -> None:
        """For a replay that has lost steps: if it holds fewer than the warm-up, warm up again."""
        if steps <= self.warmup_steps:
            self.steps, self.updates, self.granted = steps, 0, 0

    def set_state(self, stored: dict[str, Any]) -> None:
        """Go on from a stored schedule. A changed ratio holds from here on, not for the past."""
        earlier = (RequestedUpdates if "requested" in stored else UpdateSchedule)(**stored)
        self.steps, self.warmup_steps = earlier.steps, earlier.warmup_steps
        self.warmup_may_end_early = earlier.warmup_may_end_early
        self.updates = self.granted = 0
        self.updates = max(0, self.updates_due - earlier.updates_due)


@dataclasses.dataclass
class RequestedUpdates(UpdateSchedule):
    """Updates are due when they are requested. `updates_per_step` is only a guess, for sizing."""

    requested: int = 0

    @property
    def updates_due(self) -> int:
        return self.requested - self.updates

    def grant(self, updates: int) -> None:
        self.requested += updates

    def allows_steps(self, in_flight: int, slack: int) -> bool:
        return self.updates_due / self.updates_per_step + in_flight < slack

    def refill_from(self, steps: int) -> None:
        self.requested = self.updates

    def set_state(self, stored: dict[str, Any]) -> None:
        self.steps, self.updates = stored["steps"], stored["updates"]
        self.requested = stored.get("requested", self.updates)


@dataclasses.dataclass
class RoundSchedule(RequestedUpdates):
    """A round's updates are due once `round_steps` have arrived, from whichever actors.

    Meanwhile the actors gather the next round, but no more. At the end of a call of `fit`, half
    as many steps make a last round, and any number make a first one.
    """

    round_steps: int = 1
    used_steps: int = 0  # By all rounds that have begun.
    last_round_steps: int = 0

    @property
    def waiting_steps(self) -> int:
        return self.steps - self.used_steps

    @property
    def most_steps_ahead(self) -> float:
        return self.round_steps

    def is_round_due(self, *, is_ending: bool) -> bool:
        least = self.round_steps
        if is_ending:
            least = least // 2 if self.updates else 2
        return not self.updates_due and self.waiting_steps >= least

    def note_divergence(self) -> None:
        self.requested = self.updates  # The round lacks those batches, so it is given up.

    def begin_round(self, updates: int) -> None:
        self.last_round_steps, self.used_steps = self.waiting_steps, self.steps
        self.requested += updates

    def allows_steps(self, in_flight: int, slack: int) -> bool:
        # An idle learner does not count on the steps in flight, whose env may be slow or hung.
        rounds = 1 if self.updates_due else 2
        return self.waiting_steps + in_flight < rounds * self.round_steps

    def set_state(self, stored: dict[str, Any]) -> None:
        """A round that was under way begins again."""
        super().set_state(stored)
        undone = stored["last_round_steps"] if self.updates_due else 0
        self.used_steps = min(self.steps, stored["used_steps"] - undone)
        self.requested = self.updates
