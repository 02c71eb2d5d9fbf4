"""Writes what happens in a run into its History, and tells the callbacks."""

import time
from collections.abc import Callable

import numpy as np

from keras_rl_parallel.actors.info import unpack_info
from keras_rl_parallel.actors.messages import Fault, Report
from keras_rl_parallel.callbacks.base import Progress, RunView
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.training.budget import Budget
from keras_rl_parallel.training.evaluations import Finished
from keras_rl_parallel.training.faults import FaultLog
from keras_rl_parallel.training.meter import Meter
from keras_rl_parallel.training.observers import Observers
from keras_rl_parallel.training.spreads import Spreads
from keras_rl_parallel.training.state import Trainee
from keras_rl_parallel.training.time_split import Situation, TimeSplit, account, bottleneck
from keras_rl_parallel.training.updates import BlockReport
from keras_rl_parallel.training.verdict import judge

_REPORT_SECONDS = 0.5
_REPORT_FRACTION = 0.01


class Recorder:
    def __init__(
        self, trainee: Trainee, budget: Budget, observers: Observers, view: RunView, started: float
    ) -> None:
        self._staffing = ""
        self._faults = FaultLog(view.folder)
        self._trainee = trainee
        self._history = trainee.state.history
        self._baseline = trainee.state.baseline
        self._budget = budget
        self._observers = observers
        self._view = view
        self._meter = Meter()
        self._spreads = Spreads(trainee.env.spaces.action)
        view.histograms, view.has_action_shares = self._spreads.histograms, self._spreads.has_shares
        self._split = TimeSplit(self._meter)
        self.situation: Callable[[], Situation] | None = None
        view.time_account, view.verdict = self._time_account, self._verdict
        self._started = self._reported_at = started
        self._earlier_seconds = self._history.seconds
        self._reported_fraction = -1.0
        self._first_step = self._reported_step = self._history.steps

    def start_split(self) -> TimeSplit:
        """Leave the start-up out of it."""
        self._split = TimeSplit(self._meter)
        return self._split

    def chunk(self, report: Report, weights: Snapshot, *, is_random: bool) -> None:
        """Record a chunk and its episodes, up to the one that ends the budget or the run."""
        steps = len(report.chunk or ())
        first_step = self._history.steps
        self._history.steps += steps
        self._budget.steps_spent += steps
        if is_random:
            self._baseline.add_training(first_step, steps, report.episodes)
            self._history.baseline = self._baseline.mean
        self._meter.count("speed/steps_per_second", steps)
        self._meter.count(f"actors/{report.actor}/steps_per_second", steps)
        lag = self._history.updates + self._trainee.limiter.owed - weights.updates
        self._meter.average("policy/lag", lag * (steps or 1), steps or 1)
        if report.chunk:
            self._spreads.add_actions(report.chunk.actions)
        self._view.weights = weights
        columns = self._history.history
        for episode in report.episodes:
            if self._budget.episodes_left <= 0 or self._trainee.agent.stop_training:
                return
            logs = {
                "episode_return": episode.episode_return,
                "episode_length": episode.length,
                "step": first_step + episode.end,
                "actor": report.actor,
            }
            for name, value in logs.items():
                columns[name].append(value)
            self._trainee.state.variety.add(
                episode.episode_return, episode.length, first_step + episode.end
            )
            self._budget.episodes_spent += 1
            self._meter.average("episode/return", episode.episode_return)
            self._meter.average("episode/length", episode.length)
            info = unpack_info(episode.pickled_info)
            for name, value in self._spreads.numbers_in(info):
                self._meter.average(f"info/{name}", value)
            with self._split.timing("callbacks"):
                self._observers.episode(len(columns["step"]) - 1, {**logs, "info": info})

    def block(self, block: BlockReport) -> None:
        self._spreads.add_batch(block.td_errors, block.q)
        self._meter.count("speed/updates_per_second", block.updates)
        for name, total in block.metric_sums.items():
            self._meter.average(f"learner/{name}", total, block.updates)

    def evaluation(self, finished: Finished) -> None:
        result = finished.result
        if finished.is_random:
            self._baseline.add_played(result.returns, result.lengths, finished.cap)
            self._history.baseline = self._baseline.mean
            return
        names = ("mean", "std", "ci95", "returns", "lengths", "capped", "missing")
        logs = {"step": finished.step, **{name: getattr(result, name) for name in names}}
        if finished.only_action is not None:
            action = self._trainee.env.spaces.action.to_env(np.asarray(finished.only_action))
            logs["only_action"] = np.asarray(action).tolist()
        self._history.evaluations.append(logs)
        self._view.weights, self._view.clip = finished.weights, finished.clip
        with self._split.timing("callbacks"):
            self._observers.evaluation(logs | {"infos": result.infos})

    def fault(self, fault: Fault, *, counts_episodes: bool) -> None:
        self._history.restarts += 1
        if counts_episodes:
            broken = int(min(fault.broken_episodes, self._budget.episodes_left))
            self._history.broken_episodes += broken
            self._budget.episodes_spent += broken
        self._faults.add(fault, self._history.steps)

    def progress(self, staffing: Callable[[], str], note: str) -> None:
        if (
            time.monotonic() - self._reported_at >= _REPORT_SECONDS
            or self._budget.fraction - self._reported_fraction >= _REPORT_FRACTION
        ):
            self._staffing = staffing()
            self._report(note, last=False)

    def finish(self) -> None:
        self._history.busy = self._split.shares
        self._history.bottleneck = bottleneck(self._history.busy)
        self._history.verdict = self._verdict()[0] or None
        self._report("", last=True)

    def update_seconds(self) -> None:
        self._history.seconds = self._earlier_seconds + time.monotonic() - self._started

    def _verdict(self) -> tuple[str, bool]:
        if self._trainee.host or not self._history.steps:  # Only a user's loop can play its env.
            return "", False
        best = next(iter(self._trainee.state.ranking.candidates), None)
        return judge(self._history, self._baseline, best)

    def _time_account(self) -> list[str]:
        has_run = self._history.steps > self._first_step
        return account(self._split.shares, self.situation()) if self.situation and has_run else []

    def _report(self, note: str, *, last: bool) -> None:
        fraction, step, scalars = self._budget.fraction, self._history.steps, {}
        # A curve gets one point for a step, so the last step's point waits for the owed updates.
        is_ending = self._budget.exhausted or self._trainee.agent.stop_training
        if step > self._reported_step and (last or not is_ending):
            exploration = self._trainee.exploration(step).scalars()
            scalars = {
                **self._meter.take(last=last),
                **self._spreads.take_shares(),
                **{f"policy/{name}": value for name, value in exploration.items()},
                "policy/gamma": self._trainee.gamma(step),
                "replay/size": self._trainee.replay.storage.steps,
                "faults/restarts": self._history.restarts,
            }
            if self._history.baseline is not None:
                scalars["random_policy/return"] = self._history.baseline
            self._reported_step = step
        self._reported_at, self._reported_fraction = time.monotonic(), fraction
        self.update_seconds()
        self._observers.progress(Progress(step, min(fraction, 1.0), self._staffing, note, scalars))
