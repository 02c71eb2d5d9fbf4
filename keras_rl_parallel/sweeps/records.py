"""All that a sweep has decided and measured, which sweep.json holds."""

import dataclasses
import statistics
from typing import Any

from keras_rl_parallel.common.text import file_stem
from keras_rl_parallel.sweeps.space import Stored

SCORED_MODELS = "scored/"
SCORES_FILE = "scores.jsonl"  # In the logs of a drop-in agent's trial.


@dataclasses.dataclass
class Score:
    """How a trial stands after a round."""

    values: list[float]  # For each episode that its best model played.
    mean_return: float
    latest: float  # The mean for its latest weights.
    overall: float  # The mean of all its evaluations, which is higher if it learned sooner.
    basis: str  # "shared" or "fresh" seeds, "training" episodes, or "random" for a failed trial.
    model: str  # In the trial's folder.

    @property
    def is_final(self) -> bool:
        return self.model.startswith(SCORED_MODELS)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)


@dataclasses.dataclass
class Trial:
    """One candidate on one training seed: a run folder."""

    seed: int
    round: int = -1  # The last that it has been through.
    steps: int = 0
    restarts: int = 0
    score: Score | None = None
    error: str | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    pace: float | None = None  # Its measured speed over the planned one.
    could_go_on: bool = False  # Only the clock or its round's steps ended its latest job.


@dataclasses.dataclass
class Candidate:
    """An agent, an env and settings, with a trial for each training seed."""

    number: int
    agent: str
    env: str
    settings: Stored
    trials: list[Trial]
    status: str = "training"  # Then finished, undecided, dropped, skipped or failed.
    reason: str | None = None
    round: int = -1  # The last that it was entered in.
    parent: int | None = None
    born_at: int = 0  # The parent's steps.
    progress: list[list[float]] = dataclasses.field(default_factory=list)  # Steps and score.
    refinements: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.number:03}-{file_stem(self.agent, 30)}-{file_stem(self.env, 30)}"

    @property
    def steps(self) -> int:
        """Per seed, of the seeds that have not failed."""
        return round(statistics.fmean([t.steps for t in self.healthy or self.trials] or [0]))

    @property
    def healthy(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.error is None]

    @property
    def scores(self) -> list[Score]:
        return [trial.score for trial in self.trials if trial.score]

    @property
    def latest_settings(self) -> Stored:
        changes = (refinement["settings"] for refinement in self.refinements)
        return self.settings | {name: value for each in changes for name, value in each.items()}


@dataclasses.dataclass
class EnvProfile:
    """An env, as a random policy found it, and the terms that all its candidates meet."""

    step_seconds: float  # With its share of resets.
    busy_share: float  # Of a core, for one copy that is stepping.
    start_seconds: float
    episode_length: float
    actor_bytes: int
    random_values: list[float]
    random_return: float | None
    cap: int
    ranking_episodes: int = 0
    fresh_episodes: int = 0
    schedule_steps: int = 0
    identities: list[list[str]] = dataclasses.field(default_factory=list)  # With `eval_env`'s.
    shares_simulator: bool = False  # Its copies disturb each other, so only one may run at a time.

    @property
    def random_score(self) -> float | None:
        return statistics.fmean(self.random_values) if self.random_values else None


@dataclasses.dataclass
class Round:
    """One stage of a sweep, in which each remaining trial trains on and is scored."""

    number: int
    steps: dict[str, int]  # By env: the total to reach, or in a refinement those to add.
    actors: dict[str, int]
    is_final: bool  # Its candidates are scored on fresh seeds.
    refinement: dict[str, Any] | None = None  # The arguments of `refine`.
    is_open: bool = True


@dataclasses.dataclass
class SweepRecord:
    terms: dict[str, Any]  # What must be the same for it to resume.
    candidates: list[Candidate]
    profiles: dict[str, EnvProfile] = dataclasses.field(default_factory=dict)
    shares: list[float] = dataclasses.field(default_factory=list)  # Of `steps`, after each round.
    rounds: list[Round] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    is_finished: bool = False
    began_in_format_1: bool = False  # All its trials then get that format's defaults, to compare.

    @property
    def open_round(self) -> Round | None:
        return self.rounds[-1] if self.rounds and self.rounds[-1].is_open else None

    def of_env(self, env: str, *statuses: str) -> list[Candidate]:
        return [
            c for c in self.candidates if c.env == env and (c.status in statuses or not statuses)
        ]

    def note(self, text: str) -> None:
        self.notes += [] if text in self.notes else [text]

    def as_dict(self) -> dict[str, Any]:
        """As sweep.json holds it, which has other names for the profiles and their schedule."""
        stored = dataclasses.asdict(self)
        stored["arenas"] = stored.pop("profiles")
        for profile in stored["arenas"].values():
            profile["horizon"] = profile.pop("schedule_steps")
        return stored

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "SweepRecord":
        for candidate in stored["candidates"]:
            for trial in candidate["trials"]:
                trial["score"] = trial["score"] and Score(**trial["score"])
            candidate["trials"] = [Trial(**fields) for fields in candidate["trials"]]
        stored["candidates"] = [Candidate(**fields) for fields in stored["candidates"]]
        stored["profiles"] = {
            name: EnvProfile(schedule_steps=fields.pop("horizon"), **fields)
            for name, fields in stored.pop("arenas").items()
        }
        stored["rounds"] = [Round(**fields) for fields in stored["rounds"]]
        return cls(**stored)
