"""The best weights of a run, in the order of their scores."""

import dataclasses

from keras_rl_parallel.learner.weights import Snapshot

# Scores of different kinds cannot be compared; a more trustworthy kind replaces a lesser one.
MONITORS = ("last", "average_return", "evaluation")


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    snapshot: Snapshot
    step: int
    monitor: str
    score: float | None = None


class Ranking:
    def __init__(self) -> None:
        self.candidates: list[Candidate] = []  # Best first.
        self.env: str | None = None  # A digest of the env that the scores were earned on.
        self.first_episode = 0  # Earlier ones were played on another env.

    def restart(self, env: str | None, first_episode: int = 0) -> None:
        """Drop the candidates, whose scores do not compare with those to come."""
        self.candidates, self.env, self.first_episode = [], env, first_episode

    def offer(self, new: Candidate, k: int) -> bool:
        """Rank a candidate, and say whether it is kept. Of equal scores, the later one wins."""
        trust = MONITORS.index(new.monitor)
        if any(MONITORS.index(old.monitor) > trust for old in self.candidates):
            return False
        rivals = (
            [] if new.score is None else [c for c in self.candidates if c.monitor == new.monitor]
        )
        self.candidates = []
        for candidate in sorted([new, *rivals], key=lambda candidate: -(candidate.score or 0)):
            if not any(_is_same_model(candidate, better) for better in self.candidates):
                self.candidates.append(candidate)
        del self.candidates[k:]
        return new in self.candidates


def _is_same_model(one: Candidate, other: Candidate) -> bool:
    """Two from the same step and update count as one too, as they would share a file."""
    is_same_moment = (one.step, one.snapshot.updates) == (other.step, other.snapshot.updates)
    return one.snapshot is other.snapshot or is_same_moment
