"""Where a run's time goes, what holds it up, and which setting to change."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping

from keras_rl_parallel.training.plan import SLOW_STEP_SECONDS, WAITING_SHARE

PARTS = ("env", "transport", "sampling", "update", "evaluation", "callbacks")
_IDLE_LEARNER = 0.25


@dataclasses.dataclass(frozen=True)
class Situation:
    """What the advice rests on, beside the split."""

    actors: int  # 0 if the env runs in the calling process.
    cores: int
    busy_share: float  # Of a core, for one stepping actor.
    step_seconds: float
    is_prioritized: bool
    may_take_preset: bool
    may_gain_by_half: bool = False
    has_named_gpus: bool = False  # Rather than those that timing would choose.
    work_settings: str = "`updates_per_step`, `batch_size`"  # Those that set the learner's work.
    remedies: Mapping[str, str] = dataclasses.field(default_factory=dict)  # In place of the usual.


class TimeSplit:
    """The time for which each part is at work. They run side by side, so shares do not add up."""

    def __init__(self, count: Callable[[str, float], None]) -> None:
        self._count = count
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._started = self._ended = time.monotonic()
        for part in PARTS:
            self.add(part, 0.0)

    def add(self, part: str, seconds: float) -> None:
        self._seconds[part] += seconds
        self._ended = time.monotonic()
        self._count(f"busy/{part}", seconds)

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add(part, time.perf_counter() - started)

    @property
    def shares(self) -> dict[str, float]:
        whole = max(self._ended - self._started, *self._seconds.values(), 1e-9)
        return {part: seconds / whole for part, seconds in self._seconds.items()}


def bottleneck(shares: dict[str, float]) -> str:
    return max(shares, key=lambda part: shares[part])


def account(shares: dict[str, float], situation: Situation) -> list[str]:
    busy = ", ".join(f"{part} {share:.0%}" for part, share in shares.items())
    slowest = bottleneck(shares)
    lines = [f"Busy: {busy}", f"Bottleneck: {slowest}. {_remedy(slowest, situation)}"]
    is_idle = shares["update"] < _IDLE_LEARNER and situation.step_seconds > SLOW_STEP_SECONDS
    if is_idle and situation.may_take_preset:
        lines.append('The learner is mostly idle: `preset="sample_efficient"` needs fewer steps.')
    if situation.may_gain_by_half and bottleneck(shares) == "update":
        lines.append("This processor has bfloat16: `mixed_precision=True` may speed updates up.")
    if situation.has_named_gpus and slowest == "update":
        lines.append('Fewer GPUs, or the CPU, may be faster: `devices="auto"` times them all.')
    return lines


def _remedy(part: str, situation: Situation) -> str:
    if part in situation.remedies:
        return situation.remedies[part]
    if part == "env":
        if not situation.actors:
            return "Raise `actors` from 0, so that several copies of it run."
        if situation.busy_share < WAITING_SHARE or situation.actors < situation.cores:
            return f"Raise `actors` from {situation.actors}, if more copies of it can run."
        return "It fills every core, so only a quicker env or more cores will help."
    return {
        "transport": "Raise `send_every`, or make the observations smaller.",
        "sampling": "Set `prioritized=False`."
        if situation.is_prioritized
        else "Lower `batch_size`.",
        "update": f"Lower {situation.work_settings} or `hidden`; more actors will not help.",
        "evaluation": "Raise `eval_every`, or lower `eval_episodes`.",
        "callbacks": "Do less in your `callbacks`, or lower `keep_best`.",
    }[part]
