"""What a run says on the screen."""

import collections
import math
import statistics
import warnings

from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress, RunInfo
from keras_rl_parallel.common.console import ProgressLine
from keras_rl_parallel.common.text import number, short_path

_RECENT_EPISODES = 20
_FIRST_EARLY_VERDICT, _LAST_EARLY_VERDICT = 0.3, 0.9  # Shares of the budget.
_SECONDS_TO_ACCOUNT = 120.0  # Advice is of little use only at the end of a run of days.
_PATIENCE_EPISODES = 50


class Display(BuiltInCallback):
    """Internal: says how the run is set up, how far it is, and how it ended."""

    def __init__(self, verbose: int) -> None:
        self._verbose = verbose
        self._returns: collections.deque[float] = collections.deque(maxlen=_RECENT_EPISODES)
        self._evaluation: float | None = None
        self._actors = ""

    def on_train_begin(self, logs: Logs) -> None:
        self._first_step = logs["step"]
        self._account_at = self.agent.history.seconds + _SECONDS_TO_ACCOUNT
        self._verdict_at = _FIRST_EARLY_VERDICT
        self._budget = f"/{logs['step'] + logs['steps']:,}" if logs["steps"] else ""
        self._line = ProgressLine(bar=self._verbose == 1)
        self.run_info.say = self._line.say
        self._line.say(f"Training {self.run_info.title}")
        self._line.say(f"  learner: {logs['devices']}")
        for notice in self.run_info.notices:
            self._line.say(f"  note: {notice}")
        if logs["step"]:
            self._line.say(f"  going on from step {logs['step']:,}")
        if self.run_info.folder:
            self._line.say(f"  run folder: {short_path(self.run_info.folder.path)}")

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        self._returns.append(logs["episode_return"])

    def on_evaluation_end(self, logs: Logs) -> None:
        self._evaluation = logs["mean"]

    def on_train_end(self, logs: Logs) -> None:
        self._line.close()
        for line in [*closing_lines(self.run_info, logs), *self._speed_advice()]:
            self._line.say(line)

    def on_progress(self, progress: Progress) -> None:
        if progress.actors != self._actors:
            self._actors = progress.actors
            self._line.say(f"  actors: {progress.actors}")
        if (
            self._verdict_at <= progress.fraction < _LAST_EARLY_VERDICT
            and self.agent.history.updates
        ):
            verdict, is_bad = self.run_info.verdict()
            self._verdict_at = math.inf if is_bad else 2 * self._verdict_at
            if is_bad:
                self._line.say(f"  So far: {verdict}")
        if self.agent.history.seconds > self._account_at:
            self._account_at = math.inf
            for line in self._speed_advice():
                self._line.say(f"  {line}")
        parts = [f"step {progress.step:,}{self._budget}"]
        if self._returns:
            parts.append(f"return {number(statistics.fmean(self._returns))}")
        if self._evaluation is not None:
            parts.append(f"eval {number(self._evaluation)}")
        if restarts := self.agent.history.restarts:
            parts.append(f"restarts {restarts:,}")
        steps = progress.step - self._first_step
        self._line.update(progress.fraction, steps, ", ".join(parts), progress.activity)

    def _speed_advice(self) -> list[str]:
        """None for a run that is not learning, where it would point the wrong way."""
        lines = self.run_info.time_account()
        return lines[:1] if self.run_info.verdict()[1] else lines


def closing_lines(run: RunInfo, logs: Logs) -> list[str]:
    reason = logs["stop_reason"]
    ending = {
        "steps": "Finished",
        "episodes": "Finished",
        "seconds": "Finished",
        "returned": "Finished",
        "stopped": "Stopped on request",
    }
    lines = [
        f"{ending.get(reason, f'Stopped ({reason})')} after {logs['step']:,} steps, "
        f"{logs['updates']:,} updates and {logs['seconds']:.1f} s."
    ]
    for best in run.ranking.candidates[:1]:
        score = "last weights" if best.score is None else f"{best.monitor} {number(best.score)}"
        file = run.best_file
        place = f", saved as {short_path(file)}" if file and run.folder else ""
        lines.append(f"Best model: {score.replace('_', ' ')} at step {best.step:,}{place}")
    verdict, _ = run.verdict()
    return [*lines, verdict] if verdict else lines


class FlatReturnsWarning(BuiltInCallback):
    """Internal: warns once if a run's first episodes all score the same.

    Equal returns later on are no cause for alarm: a solved task often gives them. Nor is a
    reward for a goal that episodes reach at different times, as the discount favours the quicker.
    """

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        if episode + 1 != _PATIENCE_EPISODES:
            return
        columns = self.agent.history.history
        pays_for_a_goal = logs["episode_return"] and len(set(columns["episode_length"])) > 1
        if len(set(columns["episode_return"])) == 1 and not pays_for_a_goal:
            warnings.warn(
                f"All {_PATIENCE_EPISODES} episodes so far had the same return, "
                f"{logs['episode_return']:g}, so there may be nothing to learn from. Likely "
                "causes: the env ignores the action; the reward is constant; or the goal is too "
                "rare to reach by chance before the time limit (reward progress towards it, or "
                "raise `max_episode_steps` or `epsilon_decay_steps`).",
                stacklevel=1,
            )
