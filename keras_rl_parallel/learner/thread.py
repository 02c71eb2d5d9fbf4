"""Runs blocks in the background, while the calling thread samples, receives and reports."""

import dataclasses
import queue
import threading
import time
from collections.abc import Callable

from keras_rl_parallel.learner.loop import BlockOutput, Learner
from keras_rl_parallel.replay.buffers import Sample


@dataclasses.dataclass(frozen=True)
class BlockDone:
    ticket: int
    sample: Sample
    output: BlockOutput
    seconds: float
    done: bool = True


class LearnerThread:
    """Posts a `BlockDone` for each submitted sample, or the exception that stopped it."""

    def __init__(self, learner: Learner, post: Callable[[object], None]) -> None:
        self._learner = learner
        self._post = post
        self._feed = learner.new_feed()
        self._submitted: queue.SimpleQueue[tuple[int, Sample] | Callable[[], None] | None]
        self._submitted = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="krp-learner", daemon=True)
        self._feed.put(None)
        self._thread.start()

    def submit(self, ticket: int, sample: Sample) -> None:
        self._feed.put(sample)
        self._submitted.put((ticket, sample))

    def then(self, job: Callable[[], None]) -> None:
        """Run `job` between the blocks submitted so far and the next."""
        self._submitted.put(job)

    def await_idle(self) -> bool:
        """Wait until the submitted blocks have run. False if one of them failed."""
        reached = threading.Event()
        self.then(reached.set)
        while self._thread.is_alive() and not reached.wait(0.1):
            pass
        return reached.is_set()

    def close(self) -> None:
        """Finish the submitted blocks and stop."""
        self._submitted.put(None)
        self._feed.close()
        self._thread.join()

    def _run(self) -> None:
        try:
            # The empty block compiles the loop while the actors gather the warm-up.
            self._learner.run_block(self._feed)
            while (job := self._submitted.get()) is not None:
                if callable(job):
                    job()
                else:
                    started = time.perf_counter()
                    output = self._learner.run_block(self._feed, job[1].units)
                    self._post(BlockDone(*job, output, time.perf_counter() - started))
        except Exception as error:
            self._post(error)
