"""What a run measures of itself between two progress reports, for TensorBoard and the screen."""

import collections
import math
import time
from collections.abc import Callable, Mapping

import numpy as np

from keras_rl_parallel.actors.messages import Episode, Result
from keras_rl_parallel.callbacks.base import Progress
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions
from keras_rl_parallel.learner.base import BlockDone, BlockResult
from keras_rl_parallel.training.autotuner import Autotuner
from keras_rl_parallel.training.callback_list import CallbackList
from keras_rl_parallel.training.options import Budget
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.time_split import TimeSplit, account, bottleneck
from keras_rl_parallel.training.verdict import Verdict

_RATE_SECONDS = 0.5
_MOST_ACTIONS_WITH_CURVES = 18
_MOST_ELEMENTS = 8
_RECENT = 16  # Blocks or chunks that a histogram is made of.
_REPORT_SECONDS, _REPORT_FRACTION = 0.5, 0.01


class Metrics:
    """Gathers what the trainer tells it, and reports progress to the callbacks."""

    def __init__(
        self,
        run: Run,
        budget: Budget,
        autotuner: Autotuner,
        callbacks: CallbackList,
        clock: Callable[[], float],
    ) -> None:
        self._run, self._history, self._budget = run, run.history, budget
        self._autotuner, self._callbacks, self._clock = autotuner, callbacks, clock
        self._meter = Meter()
        self._histograms = Histograms(run.algorithm.spaces.action)
        self._split = TimeSplit(self._meter.count)
        self.timing = self._split.timing
        self._seconds_at_zero = run.history.seconds - clock()
        self._reported_at, self._reported_fraction = -math.inf, -1.0
        self._first_fraction = budget.fraction  # Above 0 in a resumed run.
        self._first_step = self._reported_step = run.history.steps
        info = callbacks.run_info
        info.histograms, info.time_account = self._histograms.histograms, self._time_account
        info.verdict = self._verdict

    def add_actor_time(self, result: Result, actors: int) -> None:
        self._split.add("env", result.collecting_seconds / (actors or 1))
        self._split.add("evaluation", result.evaluating_seconds / (actors or 1))

    def add_chunk(self, result: Result, lag: int) -> None:
        """`lag` is how many updates behind the learner the acting policy was."""
        if chunk := result.chunk:
            self._meter.count("speed/steps_per_second", len(chunk))
            self._meter.count(f"actors/{result.actor}/steps_per_second", len(chunk))
            self._meter.average("policy/lag", lag * len(chunk), len(chunk))
            self._histograms.add_actions(chunk.actions)

    def add_episode(self, episode: Episode, numbers: Mapping[str, float]) -> None:
        """`numbers` are those of its `info`."""
        self._meter.average("episode/return", episode.episode_return)
        self._meter.average("episode/length", episode.length)
        for name, value in numbers.items():
            self._meter.average(name, value)

    def count_updates(self, updates: int) -> None:
        self._meter.count("speed/updates_per_second", updates)

    def add_block(self, block: BlockDone, result: BlockResult) -> None:
        updates, units, outputs = len(block.sample.rows), block.sample.units, result.outputs
        self._split.add("update", block.seconds)
        self.count_updates(updates)
        for name, total in result.metric_sums.items():
            self._meter.average(f"learner/{name}", total, updates)
        if "q" in outputs and "td_error" in outputs:
            errors = units.scale * outputs["td_error"][-1].astype(np.float64)
            self._histograms.add_batch(errors, units.values(outputs["q"]))

    def report_if_due(self, activity: str) -> None:
        self._history.seconds = self._seconds_at_zero + self._clock()
        if (
            self._clock() - self._reported_at >= _REPORT_SECONDS
            or self._budget.fraction - self._reported_fraction >= _REPORT_FRACTION
        ):
            self._report(activity, last=False)

    def finish(self) -> None:
        """Write the run's conclusions into its history, and make the last report."""
        self._history.busy = self._split.shares
        self._history.bottleneck = bottleneck(self._history.busy)
        self._history.verdict = self._verdict().sentence or None
        self._report("", last=True)

    def _verdict(self) -> Verdict:
        has_steps = self._history.steps > 0
        return self._run.actor_program.verdict(self._run.state) if has_steps else Verdict("")

    def _time_account(self) -> list[str]:
        has_run = self._history.steps > self._first_step
        return account(self._split.shares, self._autotuner.situation()) if has_run else []

    def _report(self, activity: str, *, last: bool) -> None:
        fraction, step, scalars = self._budget.fraction, self._history.steps, {}
        # A curve gets one point for a step, so the last step's point waits for the due updates.
        is_ending = self._budget.exhausted or self._callbacks.should_stop
        if step > self._reported_step and (last or not is_ending):
            self._reported_step, scalars = step, self._take_scalars(last=last)
        self._reported_at, self._reported_fraction = self._clock(), fraction
        self._history.seconds = self._seconds_at_zero + self._reported_at
        actors = self._autotuner.describe()
        left = 1 - self._first_fraction
        share = min((fraction - self._first_fraction) / left, 1.0) if left > 0 else 1.0
        self._callbacks.on_progress(Progress(step, share, actors, activity, scalars))

    def _take_scalars(self, *, last: bool) -> dict[str, float]:
        run, history = self._run, self._history
        policy = run.training_policy(history.steps).scalars()
        scalars = {
            **self._meter.take(last=last),
            **self._histograms.take_shares(),
            **{f"policy/{name}": value for name, value in policy.items()},
            "policy/gamma": run.algorithm.discount(run.progress(history.steps)),
            **(run.buffer.scalars() if run.buffer else {}),
            **run.actor_program.scalars(),
            "faults/restarts": history.restarts,
            "random_policy/return": history.baseline,
        }
        return {name: value for name, value in scalars.items() if value is not None}


class Meter:
    """Averages values, and turns counts into rates."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: dict[str, int] = collections.defaultdict(int)
        self._events: dict[str, float] = collections.defaultdict(float)
        self._counting_since = time.monotonic()

    def average(self, name: str, total: float, count: int = 1) -> None:
        self._sums[name] += total
        self._counts[name] += count

    def count(self, name: str, events: float) -> None:
        self._events[name] += events

    def take(self, *, last: bool) -> dict[str, float]:
        """The averages since the last call, and the rates if they span enough time."""
        scalars = {name: total / self._counts[name] for name, total in self._sums.items()}
        self._sums.clear()
        self._counts.clear()
        seconds = time.monotonic() - self._counting_since
        if seconds >= _RATE_SECONDS or (last and seconds > 0):
            scalars |= {name: events / seconds for name, events in self._events.items()}
            self._events = collections.defaultdict(float, dict.fromkeys(self._events, 0))
            self._counting_since += seconds
        return scalars


def has_action_shares(actions: ActionSpec) -> bool:
    """Whether there are few enough actions for each to have a curve."""
    return 0 < actions.mask_size <= _MOST_ACTIONS_WITH_CURVES


class Histograms:
    """The recent actions, values and TD errors."""

    def __init__(self, actions: ActionSpec) -> None:
        self._spec = actions
        self._counts = np.zeros(actions.mask_size, np.int64)
        self._actions = collections.deque[Array](maxlen=_RECENT)
        self._blocks = collections.deque[tuple[Array, Array]](maxlen=_RECENT)

    def add_actions(self, actions: Array) -> None:
        if has_action_shares(self._spec) and actions.ndim == 1:
            self._counts += np.bincount(actions, minlength=len(self._counts))[: len(self._counts)]
        else:
            self._actions.append(actions)

    def add_batch(self, td_errors: Array, q: Array) -> None:
        self._blocks.append((td_errors, q))

    def take_shares(self) -> dict[str, float]:
        total, digits = int(self._counts.sum()), len(str(len(self._counts) - 1))
        counts = enumerate(self._counts.tolist() if total else ())
        shares = {f"actions/share_{action:0{digits}}": count / total for action, count in counts}
        self._counts[:] = 0
        return shares

    def histograms(self) -> dict[str, Array]:
        found = {}
        if self._blocks:
            errors, q = zip(*self._blocks, strict=True)
            found["learner/td_errors"] = np.concatenate(errors)
            found["learner/q_values"] = np.concatenate(q)
        if self._actions and isinstance(spec := self._spec, BoxActions):
            taken = spec.centre + spec.radius * np.clip(np.concatenate(self._actions), -1, 1)
            found |= {f"actions/element_{i}": x for i, x in enumerate(taken.T[:_MOST_ELEMENTS])}
        elif self._actions:
            found["actions/index"] = np.concatenate(self._actions)
        return found
