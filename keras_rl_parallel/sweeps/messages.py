"""Everything that passes between a sweep and its workers."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.sweeps.agent_specs import AgentSpec
from keras_rl_parallel.sweeps.options import Scorer
from keras_rl_parallel.sweeps.records import EnvProfile, Score


class WorkerSetup(NamedTuple):
    """The first message to a worker."""

    slot: int  # The lowest number that no other live worker has, which picks its GPU.
    registrations: dict[str, bytes]
    is_remote: bool


class Ready(NamedTuple):
    gpus: int  # That it could use.
    start_cpu_seconds: float
    bytes: int


class TrialSpec(NamedTuple):
    """The user's own objects. Each job unpickles its own, so that trials share nothing."""

    agent_spec: AgentSpec
    env: InspectedEnv
    eval_env: InspectedEnv | None
    settings: dict[str, Any]
    scorer: Scorer
    fit_options: dict[str, Any]
    has_format_1_defaults: bool = False


@dataclasses.dataclass(frozen=True)
class Job:
    """Train one trial for one round."""

    key: str  # The same for two jobs only if the same agent would do for both.
    pickled_spec: bytes
    folder: Path
    seed: int
    steps: int  # The run's total.
    seconds: float | None  # For all of the job.
    actors: int
    profile: EnvProfile
    is_final: bool
    earlier: Score | None  # It stays, with its model, unless the new score is as good.
    gpus: tuple[int, ...] = ()  # Its worker takes one of these. They are the same for every job.
    uses_gpu: bool = False


class IndexRequest(NamedTuple):
    """Asks for env indices that no other worker has."""

    size: int


class StepCount(NamedTuple):
    steps: int


@dataclasses.dataclass
class Outcome:
    """A worker's reply to a job."""

    steps: int = 0
    restarts: int = 0
    score: Score | None = None
    error: str | None = None
    is_mismatch: bool = False
    was_cut: bool = False  # By the clock, short of its steps.
    lacked_room: bool = False  # The disk was full.
    warnings: list[str] = dataclasses.field(default_factory=list)
    steps_per_second: float | None = None
    kept: tuple[str, ...] = ()  # Keys of the agents that the worker still has.
    bytes: int = 0
