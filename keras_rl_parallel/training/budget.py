"""One call's budget of steps and episodes, and how much of it is spent."""

import dataclasses
import math

AUTO_WARMUP_SHARE = 0.1
# Only for sizing things before any episode has ended, so it errs on the short side.
_GUESSED_EPISODE_LENGTH = 50


@dataclasses.dataclass
class Budget:
    steps: int | None
    episodes: int | None
    steps_spent: int = 0
    episodes_spent: int = 0

    @property
    def steps_left(self) -> float:
        return math.inf if self.steps is None else self.steps - self.steps_spent

    @property
    def episodes_left(self) -> float:
        return math.inf if self.episodes is None else self.episodes - self.episodes_spent

    def make_room_for(self, episodes: int) -> None:
        """For a script, which may play more episodes than it is asked to."""
        if self.episodes is not None:
            self.episodes = max(self.episodes, self.episodes_spent + episodes)

    @property
    def exhausted(self) -> str | None:
        """Which part has run out, if any."""
        if self.episodes_left <= 0:
            return "episodes"
        return "steps" if self.steps_left <= 0 else None

    @property
    def fraction(self) -> float:
        return max(
            self.steps_spent / (self.steps or math.inf),
            self.episodes_spent / (self.episodes or math.inf),
        )

    @property
    def guessed_steps(self) -> int:
        by_episodes = (self.episodes or math.inf) * _GUESSED_EPISODE_LENGTH
        return int(min(self.steps or math.inf, by_episodes))

    @property
    def projected_steps(self) -> float:
        """The total at the pace so far. A schedule spread over it follows `fraction`."""
        if self.episodes is None or not self.episodes_spent:
            return self.steps or math.inf
        return self.steps_spent / self.fraction
