"""Whether a sweep's trials train on GPUs, and on which."""

from keras_rl_parallel.common.text import counted
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord


class GpuUse:
    """With "auto", GPUs are used if that ends the sweep sooner, though fewer trials run at once.

    Attributes:
        numbers: Each worker takes one of these GPUs. With none, the sweep runs on the cores.
    """

    def __init__(self, definition: Definition, record: SweepRecord, gpus: int, cores: int) -> None:
        self._definition, self._wanted = definition, definition.options.devices
        self._seconds: dict[int, tuple[float, float]] = {}  # By the candidate's number.
        training = [each for each in record.candidates if each.status == "training"]
        trials = sum(len(each.healthy) for each in training) or definition.trial_count
        self._cores_for_each = max(1, cores // trials)
        self.numbers = _named(self._wanted, gpus)
        if self._wanted == "auto" and gpus:
            seconds = [self._update_seconds(each) for each in training]
            on_cores = sum(cpu for cpu, _ in seconds) / min(trials, max(1, cores))
            if on_cores <= sum(map(min, seconds)) / min(trials, gpus):
                self.numbers = ()

    def is_for(self, candidate: Candidate) -> bool:
        """A small network among large ones leaves its worker's GPU idle."""
        if not self.numbers or self._is_native(candidate):
            return False
        if self._wanted != "auto":
            return True
        on_cpu, on_gpu = self._update_seconds(candidate)
        return on_gpu < on_cpu

    def _update_seconds(self, candidate: Candidate) -> tuple[float, float]:
        """On its share of the cores, and with a GPU at hand."""
        if candidate.number not in self._seconds:
            definition = self._definition
            spec, spaces = (
                definition.agent_specs[candidate.agent],
                definition.envs[candidate.env].spaces,
            )
            size = spec.update_size(definition.settings_of(candidate), spaces)
            on_cpu = size.seconds_on_cores(self._cores_for_each)
            on_gpu = on_cpu if self._is_native(candidate) else size.seconds_on_gpus()
            self._seconds[candidate.number] = on_cpu, on_gpu
        return self._seconds[candidate.number]

    def _is_native(self, candidate: Candidate) -> bool:
        keywords = self._definition.agent_specs[candidate.agent].keywords
        return (keywords | self._definition.settings_of(candidate)).get("learner") == "native"


def _named(wanted: str | tuple[str, ...], gpus: int) -> tuple[int, ...]:
    if wanted in ("cpu", "auto"):
        return tuple(range(gpus if wanted == "auto" else 0))
    numbers = range(gpus) if wanted == "all" else [int(name.partition(":")[2]) for name in wanted]
    if not numbers or max(numbers) >= gpus:
        raise ValueError(
            f"`devices` asks for {'all GPUs' if wanted == 'all' else ', '.join(wanted)}, but the "
            f"sweep finds {counted(gpus, 'GPU')}. Leave it out to use what there is; `krp doctor` "
            "explains a GPU that is missing."
        )
    return tuple(numbers)
