import base64

from keras_rl_parallel.callbacks.base import BuiltIn, Logs, Progress
from keras_rl_parallel.callbacks.curve import curve_as_png
from keras_rl_parallel.common.notebook import Panel, is_in_notebook
from keras_rl_parallel.common.settings import POSITIVE


class LivePlot(BuiltIn):
    """Draws the learning curve in a notebook's cell while the run goes on.

    Outside a notebook it does nothing.

    Args:
        seconds: The least time between drawings. They never take over a twentieth of the run's.
    """

    def __init__(self, seconds: float = 2) -> None:
        self.seconds = POSITIVE.check("seconds", seconds)

    def on_train_begin(self, logs: Logs) -> None:
        self._panel = Panel(self.seconds) if is_in_notebook() else None

    def on_train_end(self, logs: Logs) -> None:
        self._draw(force=True)

    def _on_progress(self, progress: Progress) -> None:
        if progress.step:
            self._draw(force=False)

    def _draw(self, *, force: bool) -> None:
        if self._panel:
            self._panel.show(self._picture, force=force)

    def _picture(self) -> dict[str, str]:
        return {"image/png": base64.b64encode(curve_as_png(self.agent.history)).decode()}
