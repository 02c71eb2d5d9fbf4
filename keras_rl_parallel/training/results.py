"""What `fit` and `evaluate` return."""

from __future__ import annotations

import dataclasses
import math
import os
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_rl_parallel.callbacks.plots import CURVE_SIZE, draw_curve, shown_figure
from keras_rl_parallel.common.settings import as_path
from keras_rl_parallel.common.text import facts, short_path
from keras_rl_parallel.io.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
            `episode_length`, `step` (the run's count when it ended) and `actor`. Each number
            in the last `info` has one too, such as `info/success`, with NaN where it was missing.
        evaluations: For each evaluation, the logs that `on_evaluation_end` gets.
        steps: Env steps taken for training.
        updates: Gradient updates.
        restarts: Actors that were replaced.
        broken_episodes: Episodes that a fault cut off. They are not in `history`.
        seconds: Time spent in `fit`.
        stop_reason: "steps", "episodes", "seconds", "stop_training", a `StopOn`'s reason,
            "interrupted" (Ctrl-C), "terminated" (SIGTERM), "stopped" (`krp stop`), "returned" (a
            loop of your own) or "error"; None while the run goes on.
        run_dir: The run's folder, if it has one.
        busy: The share of the last call's time for which each part was at work: `env`,
            `transport`, `sampling`, `update`, `evaluation` and `callbacks`.
        bottleneck: The busiest of those.
        baseline: A random policy's mean return, from the warm-up's episodes and, if those are too
            few, from one more evaluation. None until there is one.
        verdict: One sentence on whether the best model beats that, and if not, the likely cause.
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
    baseline: float | None = None
    verdict: str | None = None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the training returns with their band, and the evaluations, as a Matplotlib figure.

        Args:
            path: A picture to write it to, such as "curve.png".
        """
        figure = shown_figure(CURVE_SIZE)
        draw_curve(figure.subplots(), self)
        if path is not None:
            file = as_path(path)
            with replacing(file) as temporary:
                figure.savefig(temporary, format=file.suffix[1:] or "png")
        return figure

    def _repr_html_(self) -> str:
        best = max(self.evaluations, key=lambda logs: (logs["mean"], logs["step"]), default=None)
        values = {
            "Steps": f"{self.steps:,}",
            "Episodes": f"{len(self.history['step']):,}",
            "Updates": f"{self.updates:,}",
            "Seconds": f"{self.seconds:,.1f}",
            "Best evaluation": best and f"{best['mean']:.6g} at step {best['step']:,}",
            "Verdict": self.verdict,
            "Actors restarted": self.restarts or None,
            "Ended by": self.stop_reason,
            "Busiest part": self.bottleneck,
            "Run folder": self.run_dir and short_path(self.run_dir),
        }
        return facts(values)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Episodes' returns and lengths, in the order of their seeds.

    Attributes:
        returns: Each episode's return.
        lengths: Each episode's steps.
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
        """Of the returns."""
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        """The returns' standard deviation."""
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

    def _repr_html_(self) -> str:
        values = {
            "Mean return": f"{self.mean:.6g} \N{PLUS-MINUS SIGN} {self.ci95:.3g} (95%)",
            "Lowest and highest": f"{min(self.returns):.6g} and {max(self.returns):.6g}",
            "Episodes": len(self.returns),
            "Stopped at the cap": self.capped or None,
            "Lost to faults": self.missing or None,
        }
        return facts(values)
