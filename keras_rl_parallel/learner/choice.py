"""Chooses the learner: native or TensorFlow's, and on which devices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_rl_parallel.common.backend import tf
from keras_rl_parallel.common.machine import usable_cores
from keras_rl_parallel.common.text import gist, short_duration
from keras_rl_parallel.learner import devices
from keras_rl_parallel.learner.cost_model import UpdateSize
from keras_rl_parallel.learner.devices import Placement
from keras_rl_parallel.learner.graph.data_parallel import NotReplicableError
from keras_rl_parallel.learner.keras_learner import KerasLearner, Task
from keras_rl_parallel.learner.native.tensors import UnsupportedError
from keras_rl_parallel.learner.tensorflow_learner import TensorFlowLearner
from keras_rl_parallel.learner.timings import StoredTimings

CPU = "the CPU"
_SECONDS_TO_COMPILE_FOR_A_GPU = 10.0
# Of a run's updates, on the devices that look fastest.
_SECONDS_TO_REPAY_COMPARING, _SECONDS_TO_REPAY_TIMING = 60.0, 1.0
_COMPARING_SECONDS, _TIMING_SECONDS = 0.5, 0.03  # For each learner.
_HOPELESS = 30  # Devices that look so many times slower than the best are not timed.


class Workload(NamedTuple):
    """What a learner is chosen for. Without a clock, the number of updates plays no part."""

    updates: float = 0
    may_use_clock: bool = True


class LearnerChoice:
    """Makes a task's learner, and a faster one if a later workload repays that."""

    def __init__(
        self, task: Task, placement: Placement, wanted: str, mixed_precision: bool | str
    ) -> None:
        """`wanted` is the `learner` setting."""
        self._task, self._placement = task, placement
        self._wanted, self._mixed_precision = wanted, mixed_precision
        self._name: str | None = None
        self._learner: KerasLearner | None = None
        self._measured: dict[str, float] = {}
        self.failures: list[str] = []
        self._account = ""
        self._candidates = self._find_candidates()

    @property
    def notices(self) -> list[str]:
        """Why the learner is where it is."""
        return [*self.failures, *filter(None, [self._account])]

    def settle(self) -> None:
        """Keep the present learner for good."""
        self._candidates = {name: it for name, it in self._candidates.items() if name == self._name}

    def choose(self, workload: Workload, updates_done: int) -> KerasLearner:
        state = self._learner.get_state() if self._learner and len(self._candidates) > 1 else None
        made = {self._name: self._learner} if self._name and self._learner else {}
        while True:
            name = self._fastest(workload, made)
            if learner := made.get(name) or self._try(name):
                break
        if learner is not self._learner:
            learner.set_state(state, updates_done) if state else learner.start_at(updates_done)
        self._name, self._learner = name, learner
        if workload.may_use_clock:
            is_long = workload.updates * learner.update_seconds > _SECONDS_TO_REPAY_TIMING
            if is_long and name not in self._measured:
                self._measured[name] = learner.measure(_TIMING_SECONDS)
            learner.update_seconds = self._measured.get(name, learner.update_seconds)
        return learner

    def time_all(self, seconds: float) -> dict[str, float]:
        """An update's time on each candidate where it runs, which is remembered for later runs."""
        return self._compare(list(self._candidates), seconds, {})

    def _make(self, name: str) -> KerasLearner:
        names = self._candidates[name]
        with tf.device(self._task.device):
            if name == CPU or self._wanted == "native":
                return self._native_if_possible(names, is_one_cpu=name == CPU and len(names) == 1)
            return TensorFlowLearner(self._task, self._strategy(names), self._mixed_precision)

    def _strategy(self, names: Sequence[str]) -> Any:
        """Made only when it is needed, as one on several GPUs starts NCCL on them."""
        given = self._placement.strategy
        is_given = given is not None and given.extended.worker_devices == names
        return given if is_given else devices.mirrored(names)

    def _find_candidates(self) -> dict[str, Sequence[str]]:
        """Sets of devices, by what the user reads of them."""
        if given := self._placement.strategy:
            names = given.extended.worker_devices
            label = ", ".join(map(devices.short_name, names))
            return {label if devices.uses_gpu(given) else CPU: names}
        is_free = self._placement.is_automatic and self._wanted != "native"
        gpus = devices.gpu_names() if is_free else ()
        sequences = self._task.batch_size // self._task.update.sequence_length
        even = [n for n in range(1, len(gpus) + 1) if sequences % n == 0]
        return {CPU: (devices.HOST,)} | {
            "one GPU" if count == 1 else f"{count} GPUs": gpus[:count]
            for count in sorted({*even[:1], *even[-1:]})
        }

    def _fastest(self, workload: Workload, made: dict[str, KerasLearner]) -> str:
        """Adds to `made` the learners that it times."""
        if len(self._candidates) == 1:
            self._account = ""
            return next(iter(self._candidates))
        seconds = {name: self._estimate(name) for name in self._candidates}
        self._account = "the devices were chosen by the network's size"
        if not workload.may_use_clock:
            self._account += "; pass `devices` to choose"
            return min(seconds, key=seconds.__getitem__)
        stored = {name: it for name, it in self._timings.read().items() if name in seconds}
        if stored:
            seconds = self._adopt(stored, "in an earlier timing, an update took")
        elif workload.updates * min(seconds.values()) > _SECONDS_TO_REPAY_COMPARING:
            names = [name for name in seconds if seconds[name] < _HOPELESS * min(seconds.values())]
            if not (times := self._compare(names, _COMPARING_SECONDS, made)):
                return self._fastest(workload, made)
            seconds = self._adopt(times, "an update took")
        else:
            self._account += ", as the run is too short to time them; pass `devices` to choose"

        def total(name: str) -> float:
            compiles = name != CPU and name not in made
            return workload.updates * seconds[name] + compiles * _SECONDS_TO_COMPILE_FOR_A_GPU

        if (name := min(seconds, key=total)) != min(seconds, key=seconds.__getitem__) and stored:
            self._account = f"this run is too short to repay compiling for a GPU; {self._account}"
        return name

    def _adopt(self, seconds: dict[str, float], opening: str) -> dict[str, float]:
        self._measured |= seconds
        times = ", ".join(f"{short_duration(each)} on {name}" for name, each in seconds.items())
        self._account = f"{opening} {times}; pass `devices` to choose yourself"
        return seconds

    def _compare(
        self, names: list[str], seconds: float, made: dict[str, KerasLearner]
    ) -> dict[str, float]:
        times = {}
        for name in names:
            if learner := made.get(name) or self._try(name):
                times[name], made[name] = learner.measure(seconds), learner
        if (
            len(self._candidates) > 1 and not self.failures
        ):  # A GPU may have been full only for now.
            self._timings.write(times)
        return times

    def _try(self, name: str) -> KerasLearner | None:
        """None if it cannot run there, which takes the name out of the candidates."""
        try:
            return self._make(name)
        except (tf.errors.OpError, NotReplicableError) as error:
            is_users_to_fix = isinstance(error, ValueError | tf.errors.ResourceExhaustedError)
            if name == CPU or (is_users_to_fix and not self._placement.is_automatic):
                raise
            cause = gist(getattr(error, "message", str(error)))
            self.failures.append(f"the update does not run on {name} ({cause})")
            del self._candidates[name]
            self._candidates.setdefault(CPU, (devices.HOST,))
            return None

    def _estimate(self, name: str) -> float:
        if name == CPU:
            return self._size.seconds_on_cores(usable_cores())
        return self._size.seconds_on_gpus(len(self._candidates[name]))

    @functools.cached_property
    def _size(self) -> UpdateSize:
        return UpdateSize.of([each.bound for each in self._task.networks], self._task.batch_size)

    @functools.cached_property
    def _timings(self) -> StoredTimings:
        task = self._task
        update = [type(task.update).__qualname__, task.describe(), str(task.spaces), self._size]
        return StoredTimings(
            [*update, self._wanted, self._mixed_precision, len(devices.gpu_names())]
        )

    def _native_if_possible(self, names: Sequence[str], *, is_one_cpu: bool) -> KerasLearner:
        task, wanted, mixed_precision = self._task, self._wanted, self._mixed_precision
        if wanted == "tensorflow":
            reason = 'learner="tensorflow" is set'
        elif self._placement.is_users_strategy and not (is_one_cpu and wanted == "native"):
            reason = "a `strategy` is given"
        elif not is_one_cpu:
            reason = "`devices` names others than the one CPU"
        elif mixed_precision:
            reason = "`mixed_precision` is set"
        else:
            try:
                # Imported here, as LLVM takes time and memory that actors and GPU runs are spared.
                from keras_rl_parallel.learner.native_learner import NativeLearner

                return NativeLearner(task)
            except UnsupportedError as error:
                reason = f"the update has {error}"
            except OSError as error:
                reason = f"this system does not run llvmlite ({error})"
        if wanted == "native":
            raise ValueError(
                f"The native learner cannot run this agent, as {reason}. Leave out "
                '`learner="native"` to train in TensorFlow.'
            )
        return TensorFlowLearner(task, self._strategy(names), mixed_precision, reason)
