"""Keeps the learner supplied with the updates that the limiter says are owed."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import DivergenceError
from keras_rl_parallel.learner.loop import Learner
from keras_rl_parallel.learner.thread import BlockDone, LearnerThread
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.replay.limiter import RequestLimiter
from keras_rl_parallel.replay.scaling import Units
from keras_rl_parallel.training.inbox import Inbox
from keras_rl_parallel.training.state import Trainee
from keras_rl_parallel.training.time_split import TimeSplit


class BlockReport(NamedTuple):
    """A block's results in the env's units. The arrays are of its last batch."""

    updates: int
    td_errors: Array
    q: Array
    metric_sums: dict[str, float]


class Updates:
    def __init__(
        self,
        trainee: Trainee,
        learner: Learner,
        thread: LearnerThread,
        inbox: Inbox,
        split: TimeSplit,
    ) -> None:
        self._state = trainee.state
        self._replay = trainee.replay
        self._limiter = trainee.limiter
        self._gamma = None if trainee.host else trainee.gamma  # A drop-in class applies its own.
        self._learner = learner
        self._thread = thread
        self._inbox = inbox
        self._split = split
        self._in_flight: dict[int, int] = {}
        # Each with the limiter's count of updates that it follows.
        self._jobs: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()

    @property
    def are_owed(self) -> bool:
        return self._limiter.owed > 0 or bool(self._jobs)

    def request(self, updates: int) -> None:
        assert isinstance(self._limiter, RequestLimiter)
        self._limiter.requested += updates

    def then(self, job: Callable[[], None]) -> None:
        self._jobs.append((self._limiter.updates + self._limiter.owed, job))

    def submit(self, steps_per_order: int) -> None:
        """An idle learner gets whatever is owed; a busy one, a next block once that is full."""
        capacity = self._learner.block_capacity
        full = max(1, min(capacity, int(steps_per_order * self._limiter.updates_per_step)))
        while len(self._in_flight) < 2:
            submitted = self._limiter.updates + sum(self._in_flight.values())
            while self._jobs and self._jobs[0][0] <= submitted:
                self._thread.then(self._jobs.popleft()[1])
            count = min(capacity, self._limiter.owed - sum(self._in_flight.values()))
            if self._jobs:
                count = min(count, self._jobs[0][0] - submitted)
            elif count < (full if self._in_flight else 1):
                return
            learner = self._learner
            ticket = self._inbox.new_ticket()
            with self._split.timing("sampling"):
                if self._gamma:
                    self._replay.storage.gamma = self._gamma(self._state.history.steps)
                sample = self._replay.sample(count, learner.batch_size, learner.update.noise_size)
                self._in_flight[ticket] = count
                self._thread.submit(ticket, sample)

    def absorb(self, block: BlockDone) -> BlockReport:
        count, units = self._in_flight[block.ticket], block.sample.units or Units()
        errors, sums, weights, q, gaps = (tensor.numpy() for tensor in block.output[:5])
        weights = block.output.rescaling.to_env_units(weights)
        if not (np.isfinite(sums).all() and np.isfinite(weights).all()):
            raise DivergenceError(
                f"The loss or a weight stopped being finite near step {self._state.history.steps:,}"
                ". The best models are kept. Try a lower `learning_rate` or a `max_grad_norm`, and "
                'leave `reward_scale` and `normalize_observations` at "auto".'
            )
        del self._in_flight[block.ticket]
        self._split.add("update", block.seconds)
        with self._split.timing("sampling"):
            self._replay.record_errors(block.sample, errors[:count])
            self._replay.record_gaps(block.sample, gaps[:count], errors[:count])
            self._replay.scaling.add_targets(units, q, errors[:count], block.sample.weights)
        self._count(count, weights)
        metrics, update = {}, self._learner.update
        for name, total in zip(update.metrics, sums.tolist(), strict=True):
            power, sign = update.metric_units.get(name, (0, 0))
            metrics[name] = total * units.scale**power + sign * units.shift * count
        last_errors = units.scale * errors[count - 1].astype(np.float64)
        return BlockReport(count, last_errors, units.values(q), metrics)

    def await_idle(self) -> int:
        """Let the learner catch up. Return the updates that have run but are not absorbed."""
        return sum(self._in_flight.values()) if self._thread.await_idle() else 0

    def close(self) -> None:
        """Stop the learner. Blocks that ran but were not absorbed still count."""
        self._thread.close()
        if self._in_flight and np.isfinite(weights := self._learner.weights()).all():
            self._count(sum(self._in_flight.values()), weights)

    def _count(self, updates: int, weights: Array) -> None:
        self._limiter.updates += updates
        self._state.history.updates += updates
        self._state.latest = Snapshot(weights, self._state.history.updates)
