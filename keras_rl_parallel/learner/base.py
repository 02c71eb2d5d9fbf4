"""The interface of a learner, and the thread in which a run keeps one busy."""

from __future__ import annotations

import abc
import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.replay.buffers import Sample


class BlockResult(NamedTuple):
    """What a block of updates gave."""

    weights: Array  # In the env's units.
    metric_sums: dict[str, float]  # Of each update's mean, in the env's units.
    # In the learner's units: [updates, batch_size] by name, but "q" is of the last update alone.
    outputs: dict[str, Array]


class Feed(Protocol):
    """Carries samples to a learner, ahead of their use."""

    def put(self, sample: Sample) -> None: ...

    def close(self) -> None: ...


class Learner(abc.ABC):
    """Runs an algorithm's update over blocks of batches, and holds the weights meanwhile.

    Its weights, as one vector, are the observations' statistics, then the trained ones, then the
    targets. It takes and gives them in the env's units.
    """

    batch_size: int
    block_capacity: int  # The most updates in a block.
    noise_size: int  # Standard normal draws that it needs for each step of a batch.
    trained_size: int  # The number of weights before the targets.
    updates_together = 1  # A block takes as long as if its length were a multiple of this.
    replicas = 1  # Each batch is split over so many devices.
    update_seconds: float  # By a cost model, until it has been measured.
    summary: str  # Which learner it is and where it runs, for the user.
    notices: tuple[str, ...] = ()  # Of anything that slows it.
    may_gain_by_half = False  # Whether mixed precision is worth a try.

    @abc.abstractmethod
    def new_feed(self) -> Feed:
        """Call it from the thread that has the user's models, as it may trace them."""

    @abc.abstractmethod
    def compile(self) -> None:
        """Do now what the first block would otherwise wait for."""

    @abc.abstractmethod
    def run_block(self, feed: Any, sample: Sample) -> Callable[[], BlockResult]:
        """Run the feed's next block, which `sample` was put as. Any thread may read the result.

        With no feed, the sample is run as it is, and the result has no weights.
        """

    @abc.abstractmethod
    def predict(self, sample: Sample) -> dict[str, Array]:
        """What the update's `predict` gives, as [batches, batch_size]. No block may be running."""

    @abc.abstractmethod
    def weights(self) -> Array: ...

    @abc.abstractmethod
    def load_weights(self, weights: Array) -> None:
        """Set all weights, or the first few networks'. The targets of those then copy them."""

    @abc.abstractmethod
    def set_learning_rate(self, rate: float) -> None: ...

    @abc.abstractmethod
    def get_state(self) -> dict[str, Array]:
        """The weights under "weights", and whatever else a resumed run needs."""

    @abc.abstractmethod
    def set_state(self, arrays: dict[str, Array], updates: int) -> None: ...

    @abc.abstractmethod
    def describe(self) -> dict[str, str]:
        """Its "network" and its "optimizer", which must be the same for a stored state to fit."""


@dataclasses.dataclass(frozen=True)
class BlockDone:
    """The learner's reply to a request."""

    request_id: int
    sample: Sample
    read: Callable[[], BlockResult]
    seconds: float
    done: bool = True


class LearnerThread:
    """Runs blocks in the background. It posts a `BlockDone` for each, or else an exception."""

    def __init__(self, learner: Learner, post: Callable[[object], None]) -> None:
        self._learner = learner
        self._post = post
        self._feed = learner.new_feed()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="krp-learner", daemon=True)
        self.then(learner.compile)  # While the actors warm up.
        self._thread.start()

    def submit(self, request_id: int, sample: Sample) -> None:
        def run() -> None:
            started = time.perf_counter()
            read = self._learner.run_block(self._feed, sample)
            self._post(BlockDone(request_id, sample, read, time.perf_counter() - started))

        self._feed.put(sample)
        self.then(run)

    def then(self, job: Callable[[], object]) -> None:
        """Run `job` between the blocks submitted so far and the next."""
        self._jobs.put(job)

    def await_idle(self) -> bool:
        """Wait until the submitted blocks have run. False if one of them failed."""
        reached = threading.Event()
        self.then(reached.set)
        while self._thread.is_alive() and not reached.wait(0.1):
            pass
        return reached.is_set()

    def close(self) -> None:
        """Finish the submitted blocks and stop."""
        self._jobs.put(None)
        self._thread.join()
        self._feed.close()

    def _run(self) -> None:
        try:
            for job in iter(self._jobs.get, None):
                job()
        except Exception as error:
            self._post(error)
