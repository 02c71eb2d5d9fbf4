"""What lasts from one call of `fit` to the next, and what a run needs of its agent."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_rl_parallel.actors.exploration import Exploration
from keras_rl_parallel.actors.policy import Program
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.learner.loop import Learner
from keras_rl_parallel.learner.weights import Snapshot
from keras_rl_parallel.replay.buffers import UniformReplay
from keras_rl_parallel.replay.limiter import Limiter
from keras_rl_parallel.storage.best_files import Save
from keras_rl_parallel.storage.ranking import Ranking
from keras_rl_parallel.storage.run_folder import RunFolder
from keras_rl_parallel.training.baseline import Baseline
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.script import ScriptHost


@dataclasses.dataclass(frozen=True)
class SavedSoFar:
    """The checkpoint that the next one builds on."""

    number: int = 0
    newest_seen: int = 0  # Higher than `number` if that one was damaged.
    written: int = 0
    open_serials: list[int] = dataclasses.field(default_factory=list)
    segments: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Variety:
    """How the run's episodes have differed from its first, which steers the schedules."""

    first: list[float] | None = None  # Its return and its length.
    returns_vary: bool = False
    lengths_vary: bool = False
    alike_until: int = 0  # The last step at which there were several episodes, and all were alike.
    last_return: float | None = None
    best_return: float | None = None
    # The last step at which the policy was idle: no episode had ever ended early or gained
    # anything, and two in a row had paid the same, least cost.
    idle_at: int = 0

    @classmethod
    def from_stored(cls, stored: dict[str, Any] | None) -> "Variety":
        """Format 1 has none, and its schedules took no notice of episodes."""
        return cls(**stored) if stored else cls(returns_vary=True, lengths_vary=True)

    def add(self, episode_return: float, length: int, step: int) -> None:
        is_repeat = episode_return == self.last_return == self.best_return
        self.last_return = episode_return
        if self.best_return is None or episode_return > self.best_return:
            self.best_return = episode_return
        if self.first is None:
            self.first = [episode_return, length]
            return
        self.returns_vary |= episode_return != self.first[0]
        self.lengths_vary |= length != self.first[1]
        if not (self.returns_vary or self.lengths_vary):
            self.alike_until = step
        elif is_repeat and episode_return <= 0 and not self.lengths_vary:
            self.idle_at = step


@dataclasses.dataclass
class ScoredOn:
    """What the run's scores were earned on. Envs are known by their digests."""

    kind: str
    arguments: str
    began_on: str  # The env as the last call of `fit` found it, before any callback changed it.
    env: str  # Empty in format 1, which has only a name.
    eval_env: str  # Empty if evaluation is on the env.
    cap: int | None = None  # None until there has been an evaluation.
    is_outdated: bool = False  # These have changed, and the best models await new scores.


@dataclasses.dataclass
class RunState:
    seed: int
    history: History = dataclasses.field(default_factory=History)
    # The steps that "auto" schedules are spread over: the furthest that a budget has reached.
    horizon: float | None = None
    horizon_is_open: bool = False  # It follows a budget of episodes that is not spent yet.
    horizon_is_fixed: bool = False  # By a sweep, so that its trials compare.
    variety: Variety = dataclasses.field(default_factory=Variety)
    baseline: Baseline = dataclasses.field(default_factory=Baseline)
    finished_budget: list[int | None] | None = None  # The last call's, if that came to its end.
    step_seconds: float | None = None
    saved: SavedSoFar = dataclasses.field(default_factory=SavedSoFar)
    latest: Snapshot | None = None
    ranking: Ranking = dataclasses.field(default_factory=Ranking)
    folder: RunFolder | None = None
    evaluation_cap: int | None = None
    scored_on: ScoredOn | None = None
    uses_masks: bool = False  # The env has ruled actions out, so the policy cannot act without.
    has_unscored_weights: bool = False  # They were trained elsewhere, or set by the user.
    # `actors` of the last call, if that asked for a single env: there may be no room for a second.
    single_env_actors: int | None = None
    has_live_envs: bool = False

    @property
    def stored_horizon(self) -> float | None:
        """JSON has no infinity."""
        return None if self.horizon == math.inf else self.horizon


@dataclasses.dataclass(frozen=True)
class Trainee:
    agent: Any  # What callbacks see. The run itself uses only its `stop_training`.
    name: str
    env: InspectedEnv
    state: RunState
    replay: UniformReplay
    limiter: Limiter
    # Loads TensorFlow, so the run calls it while its actors are starting.
    prepare: Callable[[], tuple[Learner, Program]]
    exploration: Callable[[int], Exploration]
    gamma: Callable[[int], float]
    # An agent that is set to take no random action may be driving a machine that cannot.
    may_act_at_random: Callable[[], bool]
    random_steps: Callable[[int], int]  # Of a first budget, those that need no model.
    settings: Callable[[], dict[str, Any]]
    save: Save
    # Returns what makes the learner take on a learning rate that the user has just set, if any.
    learning_rate_change: Callable[[], Callable[[], None] | None]
    loading_advice: Callable[[], str]  # What loading its files will need, if anything.
    read_snapshot: Callable[[Path], Snapshot]
    notices: Callable[[], list[str]]  # What the user should know of how it trains.
    host: ScriptHost | None = None  # If actors run a loop of the user's own.
