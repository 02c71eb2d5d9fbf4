"""What `fit` and `evaluate` return."""

import dataclasses
import math
import statistics
from pathlib import Path
from typing import Any

# Student's t at 97.5% for 1 to 5 degrees of freedom, where the series below is too rough.
_SMALL_T = (12.706, 4.303, 3.182, 2.776, 2.571)


def student_t(freedom: int) -> float:
    """How many standard errors a 95% interval reaches to each side."""
    series = 1.96 + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3
    return _SMALL_T[freedom - 1] if freedom <= len(_SMALL_T) else series


@dataclasses.dataclass
class History:
    """A run so far, over all its calls to `fit`.

    Attributes:
        history: Lists with an entry for each finished episode: `episode_return`,
            `episode_length`, `step` (the run's count when it ended) and `actor`.
        evaluations: For each evaluation, the logs that `on_evaluation_end` gets.
        steps: Env steps taken for training.
        updates: Gradient updates.
        restarts: Actors that were replaced.
        broken_episodes: Episodes that a fault cut off. They are not in `history`.
        seconds: Time spent in `fit`.
        stop_reason: "steps", "episodes", "stop_training", a `StopOn`'s reason, "interrupted"
            (Ctrl-C), "terminated" (SIGTERM), "stopped" (`krp stop`), "returned" (a
            drop-in class's `run`) or "error"; None while the run goes on.
        run_dir: The run's folder, if it has one.
        busy: The share of the last call's time for which each part was at work: `env`,
            `transport`, `sampling`, `update`, `evaluation` and `callbacks`.
        bottleneck: The busiest of those.
    """

    history: dict[str, list[Any]] = dataclasses.field(
        default_factory=lambda: {
            name: [] for name in ("episode_return", "episode_length", "step", "actor")
        },
        repr=False,
    )
    evaluations: list[dict[str, Any]] = dataclasses.field(default_factory=list, repr=False)
    steps: int = 0
    updates: int = 0
    restarts: int = 0
    broken_episodes: int = 0
    seconds: float = 0.0
    stop_reason: str | None = None
    run_dir: Path | None = None
    busy: dict[str, float] = dataclasses.field(default_factory=dict, repr=False)
    bottleneck: str | None = None


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Episodes' returns and lengths, in the order of their seeds.

    Attributes:
        capped: How many episodes were stopped because they seemed never to end.
        missing: How many episodes are left out, because faults kept breaking them.
        infos: Each episode's last `info`; empty for one that was read back from a `run_dir`.
    """

    returns: list[float]
    lengths: list[int]
    capped: int = 0
    missing: int = 0
    infos: list[dict[str, Any]] = dataclasses.field(default_factory=list, compare=False)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.returns)

    @property
    def ci95(self) -> float:
        """Half the width of the mean's 95% confidence interval; infinite for one episode."""
        freedom = len(self.returns) - 1
        if not freedom:
            return math.inf
        return student_t(freedom) * self.std / math.sqrt(freedom)

    def __repr__(self) -> str:
        return (
            f"Evaluation(mean={self.mean:.6g}, std={self.std:.4g}, ci95={self.ci95:.4g}, "
            f"episodes={len(self.returns)})"
        )
