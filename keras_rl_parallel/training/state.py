"""A run's progress, as plain data. Checkpoints store it."""

import dataclasses
import math
from typing import Any

from keras_rl_parallel.algorithms.schedules import EpisodeVariation
from keras_rl_parallel.io.best_models import Ranking
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.networks.weights import Snapshot
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.verdict import Baseline


@dataclasses.dataclass(frozen=True)
class SavedSoFar:
    """The checkpoint that the next one builds on."""

    number: int = 0
    newest_seen: int = 0  # Higher than `number` if that one was damaged.
    written: int = 0
    open_serials: list[int] = dataclasses.field(default_factory=list)
    segments: list[dict[str, Any]] = dataclasses.field(default_factory=list)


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
    latest: Snapshot | None = None
    ranking: Ranking = dataclasses.field(default_factory=Ranking)
    variation: EpisodeVariation = dataclasses.field(default_factory=EpisodeVariation)
    baseline: Baseline = dataclasses.field(default_factory=Baseline)
    # The steps that "auto" schedules are spread over: the furthest that a budget has reached.
    schedule_steps: float | None = None
    schedule_is_open: bool = False  # It follows a budget of episodes that is not spent yet.
    evaluation_cap: int | None = None  # For episodes with no time limit.
    has_fixed_terms: bool = False  # Those two were set from outside, so that runs compare.
    finished_budget: list[float | None] | None = None  # The last call's, if that came to its end.
    step_seconds: float | None = None
    folder: RunFolder | None = None
    saved: SavedSoFar = dataclasses.field(default_factory=SavedSoFar)
    scored_on: ScoredOn | None = None
    uses_masks: bool = False  # The env has ruled actions out, so the policy cannot act without.
    has_unscored_weights: bool = False  # They were trained elsewhere, or set by the user.
    # `actors` of the last call, if that had a single env: there may be no room for a second.
    single_env_actors: int | None = None
    has_live_envs: bool = False

    @property
    def stored_schedule_steps(self) -> float | None:
        """JSON has no infinity."""
        return None if self.schedule_steps == math.inf else self.schedule_steps

    def fix_terms(self, schedule_steps: float, evaluation_cap: int) -> None:
        """Set what the first budget otherwise would, for runs that are to be compared."""
        self.schedule_steps, self.evaluation_cap = schedule_steps, evaluation_cap
        self.has_fixed_terms = True
