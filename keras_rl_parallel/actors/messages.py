"""Everything that passes between a run and its actors."""

import dataclasses
import enum
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle

from keras_rl_parallel.actors.policies import EpsilonGreedy, Policy
from keras_rl_parallel.actors.programs import ActorModel
from keras_rl_parallel.envs.changes import Change, merged
from keras_rl_parallel.envs.edits import Edit
from keras_rl_parallel.envs.rendering import Clip
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.replay.chunk import Chunk

HEARTBEAT_SECONDS = 0.25
SEND_SECONDS = 0.1
SAME_ACTION = 0.02  # Continuous actions in [-1, 1] that differ by no more count as one.
# Each message over a cluster is a call of Ray's, which costs far more than a pipe.
_REMOTE_SECONDS = 1.0


class Independence(enum.Enum):
    """Whether copies of an env can share a process."""

    SHOWN = enum.auto()
    UNKNOWN = enum.auto()  # Its plays do not repeat even alone, or it shares state to no effect.
    DISPROVED = enum.auto()


@dataclasses.dataclass(frozen=True)
class EnvChanges:
    """What a callback has changed in the user's env and `eval_env`, for the copies of each."""

    env: tuple[Change, ...] = ()
    eval_env: tuple[Change, ...] = ()

    def then(self, later: "EnvChanges") -> "EnvChanges":
        return EnvChanges(merged(self.env, later.env), merged(self.eval_env, later.eval_env))


@dataclasses.dataclass(frozen=True)
class ActorSetup:
    """The first message to an actor."""

    env: EnvSource
    spaces: Spaces
    eval_env: EnvSource | None = None
    max_episode_steps: int | None = None
    reproducible: bool = False  # Nothing that the actor sends may depend on a clock.
    entropy: tuple[int, ...] = (0,)
    actor: int = 0
    restarts: int = 0  # How many actors had this number before.
    registrations: dict[str, bytes] = dataclasses.field(default_factory=dict)
    worker: Callable[..., Any] | None = None  # Makes a subclass of `Worker`, to run in its place.
    episodes: int | None = None  # What is left of this actor's share, if it has one.
    is_remote: bool = False
    recorded_seed: int | None = None  # Of the evaluation episode that gets a clip.
    changes: EnvChanges = EnvChanges()  # All so far.
    copies_are_asked_for: bool = False  # The user has set `envs_per_actor`.
    may_act_at_random: bool = True  # As a check of the env's copies does.

    @property
    def heartbeat_seconds(self) -> float:
        return _REMOTE_SECONDS if self.is_remote else HEARTBEAT_SECONDS

    @property
    def send_seconds(self) -> float:
        """A chunk is sent when its request is filled or after this long, whichever is first."""
        return _REMOTE_SECONDS if self.is_remote else SEND_SECONDS


@dataclasses.dataclass(frozen=True)
class EnvAssignment:
    """Which env copies an actor runs, by index. A later one may add training copies.

    With no `evaluation` copies, evaluation takes the place of the one training copy between two
    of its episodes.
    """

    training: tuple[int, ...]
    evaluation: tuple[int, ...] = ()
    is_checked: bool = False  # Whether copies are known not to disturb each other.
    # For an `eval_env` that stays alive beside the one training copy, but plays only in its place.
    spare: tuple[int, ...] = ()

    @property
    def needs_check(self) -> bool:
        return len(self.training) + len(self.evaluation) > 1 and not self.is_checked


@dataclasses.dataclass(frozen=True)
class EvaluationJob:
    """Episodes for an actor to play with a model, one for each seed, of at most `cap` steps."""

    evaluation: int
    model: ActorModel
    policy: Policy
    seeds: tuple[int, ...]
    cap: int

    def with_seeds(self, seeds: Iterable[int]) -> "EvaluationJob":
        return dataclasses.replace(self, seeds=tuple(seeds))

    def without(self, evaluation: int, seed: int) -> "EvaluationJob":
        return self.with_seeds(s for s in self.seeds if (self.evaluation, s) != (evaluation, seed))


@dataclasses.dataclass(frozen=True)
class Request:
    """Work for an actor, which does nothing unasked. That is how the schedule pauses it."""

    steps: int = 0
    model: ActorModel | None = None  # None: the same as before.
    policy: Policy = dataclasses.field(default_factory=EpsilonGreedy)
    evaluations: tuple[EvaluationJob, ...] = ()
    finish_evaluations: bool = False
    first_step: int = 0  # The run's count when these steps begin, as far as it is known.
    is_head_start: bool = False  # It ends early when the next request arrives.
    update: bytes = b""  # For a loop of the user's own, what has changed in the real agent.
    request_id: int = 0  # The pool sets it.


class Probe(NamedTuple):
    """Asks for a few seeded random steps, to check whether copies of the env share a simulator."""

    steps: int
    seed: int | None = None  # None goes on with the last probe.


class EnvCall(NamedTuple):
    """Asks for a method of each training copy to be called now."""

    edit: Edit


class Called(NamedTuple):
    """The reply to an `EnvCall`."""

    pickled_results: list[bytes]
    edit: Edit  # With its effects on the task, if it had any.
    error: str = ""


@dataclasses.dataclass(frozen=True)
class Halt:
    """Take no more training steps, even those already requested."""


class Episode(NamedTuple):
    episode_return: float
    length: int
    end: int  # How many of its chunk's steps had been taken when it ended.
    pickled_info: dict[str, bytes]


class Call(NamedTuple):
    """Something that an actor's program asks of the calling process."""

    name: str
    pickled_arguments: bytes


class EvaluatedEpisode(NamedTuple):
    evaluation: int
    seed: int
    episode_return: float
    length: int
    capped: bool
    pickled_info: dict[str, bytes] | None = None
    clip: Clip | None = None
    only_action: Any = None  # As the replay holds it, if its actor has played no other in this job.


@dataclasses.dataclass(frozen=True)
class Result:
    """A reply to a request, of which `done` marks the last. One with no id is of idle time."""

    actor: int
    request_id: int | None
    done: bool = False
    chunk: Chunk | None = None
    episodes: tuple[Episode, ...] = ()
    evaluated: tuple[EvaluatedEpisode, ...] = ()
    step_seconds: float = 0.0  # What the chunk's steps took, without the policy or resets.
    # What the actor has spent since its last result.
    collecting_seconds: float = 0.0
    evaluating_seconds: float = 0.0
    calls: tuple[Call, ...] = ()
    has_returned: bool = False  # The actor's program has come to its own end.
    precedes_failure: bool = False
    independence: Independence | None = None  # What a check of the env's copies has found.
    trace: list[Any] | None = None  # What a `Probe` has seen.
    called: Called | None = None


@dataclasses.dataclass(frozen=True)
class Failure:
    """An actor's last message, or what the pool says of one that ended without any."""

    message: str
    is_lost: bool = False  # With its node, through no fault of the env.


class Heartbeat(NamedTuple):
    """Sent by a thread of the actor. It counts only if it is idle or differs from the last."""

    phase: str  # "starting" while an env is made, "busy" or "idle".
    calls: int


@dataclasses.dataclass(frozen=True)
class Fault:
    """What the pool tells the run of an actor that it is replacing."""

    actor: int
    message: str
    broken_episodes: int
    unfinished: tuple[EvaluationJob, ...]
    is_lost: bool = False
    request_id: int | None = None
    done: bool = True


Command = EnvAssignment | Request | Probe | EnvChanges | Edit | EnvCall | Halt


def pack_info(info: Any) -> dict[str, bytes]:
    """An episode's last `info` for the calling process, whatever the env put in it."""
    if not isinstance(info, dict):
        return {}
    packed = {}
    for key, value in info.items():
        try:
            packed[str(key)] = cloudpickle.dumps(value)
        except Exception:
            packed[str(key)] = pickle.dumps(repr(value))
    return packed


def unpack_info(packed: dict[str, bytes]) -> dict[str, Any]:
    info = {}
    for key, value in packed.items():
        try:
            info[key] = pickle.loads(value)
        except Exception as error:
            info[key] = f"<could not be copied from the actor: {error}>"
    return info
