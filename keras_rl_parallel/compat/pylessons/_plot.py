"""The picture of the scores, which is redrawn only now and then."""

import contextlib
import time
import warnings
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.handwritten.parts import Opaque
from keras_rl_parallel.io.files import replacing

_LEAST_SECONDS_APART = 10.0


class ScorePlot(Opaque):
    def __init__(self) -> None:
        self._next_at = 0.0
        self._undrawn: tuple[Path, list[Any], list[Any], list[Any]] | None = None

    def update(
        self, path: Path, episodes: list[Any], scores: list[Any], average: list[Any]
    ) -> None:
        self._undrawn = path.absolute(), episodes, scores, average
        if time.monotonic() >= self._next_at:
            self.draw()

    def draw(self) -> None:
        """Bring the file up to date. A picture is not worth a run, so a failure only warns."""
        if self._undrawn is None:
            return
        # Not pyplot, which would open windows and draw into the user's own figure.
        from matplotlib.figure import Figure

        (path, episodes, scores, average), self._undrawn = self._undrawn, None
        figure = Figure(figsize=(12, 6), layout="constrained")
        axes = figure.subplots()
        for values, colour, label in ((scores, "b", "score"), (average, "r", "average")):
            points = zip(episodes, values, strict=False)
            axes.plot(*zip(*points, strict=True), colour, label=label)
        axes.set(xlabel="episode", ylabel="score")
        axes.legend(loc="upper left")
        try:
            with replacing(path) as temporary:
                figure.savefig(temporary, format="png")
        except RunError as error:
            warnings.warn(str(error), stacklevel=1)
        self._next_at = time.monotonic() + _LEAST_SECONDS_APART

    def draw_at_exit(self) -> None:
        with contextlib.suppress(Exception):
            if self._undrawn and self._undrawn[0].parent.is_dir():
                self.draw()

    def __reduce__(self) -> tuple[Any, ...]:
        return ScorePlot, ()
