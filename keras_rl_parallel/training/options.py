"""The arguments of `fit` and `evaluate`, checked, and the budget that they set."""

import dataclasses
import math

from keras_rl_parallel.common import limits
from keras_rl_parallel.common.settings import (
    FLAG,
    PATH,
    PATHS,
    POSITIVE,
    Settings,
    one_of,
    setting,
    whole,
)
from keras_rl_parallel.runtime.cluster.address import ADDRESS
from keras_rl_parallel.training.results import History

_ACTORS = whole(0, limits.MOST_ACTORS).or_("auto")
_EPISODES = whole(1, limits.MOST_EPISODES_TO_EVALUATE)
_LIMIT = whole(1).or_(None)
_TIMEOUT = POSITIVE.or_("auto")
_TIMEOUT_HELP = "Seconds before a silent `step` or `reset` counts as hung. Auto learns the pace."
_VERBOSE = one_of(0, 1, 2)
_VERBOSE_HELP = "0 is silent, 1 shows a progress bar, 2 prints plain lines."
# Only for sizing things before any episode has ended, so it errs on the short side.
_GUESSED_EPISODE_LENGTH = 50
_GUESSED_STEPS_PER_SECOND = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions(Settings):
    steps: int | None = setting(None, _LIMIT, "Env steps to train for, over all actors.")
    episodes: int | None = setting(None, _LIMIT, "Episodes to train for, over all actors.")
    seconds: float | None = setting(
        None, POSITIVE.or_(None), "Seconds to train for, not counting the start."
    )
    demonstration_episodes: int | str = setting(
        "auto",
        whole(1, limits.MOST_EPISODES_TO_EVALUATE).or_("auto"),
        "Episodes to record of a controller. Auto is 30, or fewer if they take half of `steps`.",
    )
    actors: int | str = setting(
        "auto", _ACTORS, "Actor processes; 0 steps the env in this process."
    )
    envs_per_actor: int | str = setting(
        "auto",
        whole(1, limits.MOST_ENVS_PER_ACTOR).or_("auto"),
        "Envs that one actor steps with one forward pass.",
    )
    mode: str = setting(
        "async", one_of("async", "sync"), "With sync, the same seed gives the same weights."
    )
    send_every: int | str = setting(
        "auto", whole(1).or_("auto"), "Steps that an actor gathers before sending."
    )
    run_dir: str | None = setting(
        "auto", PATH.or_(None), "The run's folder. Auto is a new one under runs/."
    )
    resume: bool = setting(
        False, FLAG, "Go on with the run in `run_dir`, or start it. The budget is then its total."
    )
    checkpoint_every: float | None = setting(
        60, POSITIVE.or_(None), "Seconds between checkpoints, or None for none."
    )
    step_timeout: float | str = setting("auto", _TIMEOUT, _TIMEOUT_HELP)
    eval_every: int | str | None = setting(
        "auto", whole(1).or_("auto", None), "Steps between evaluations, or None for never."
    )
    eval_episodes: int | str = setting("auto", _EPISODES.or_("auto"), "Episodes in an evaluation.")
    max_episode_steps: int | None = setting(
        None, _LIMIT, "Cut episodes after this many steps, in place of the env's own limit."
    )
    cluster: str | None = setting(
        None, ADDRESS.or_(None), "Run the actors on the Ray cluster at this address, or auto."
    )
    cluster_files: tuple[str, ...] = setting(
        (), PATHS, "Data files, folders or patterns to send to the cluster's nodes with the code."
    )
    tensorboard: bool = setting(True, FLAG, "Write TensorBoard logs to the run folder.")
    keep_best: int = setting(
        3, whole(0, limits.MOST_BEST_MODELS), "How many of the best models to keep."
    )
    verbose: int = setting(1, _VERBOSE, _VERBOSE_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is None and self.episodes is None and self.seconds is None:
            raise ValueError("Give `fit` a budget: `steps`, `episodes`, `seconds` or several.")
        if self.resume and self.run_dir in ("auto", None):
            raise ValueError("To resume, name the run's folder with `run_dir` (`--run-dir`).")
        if self.cluster and self.actors == 0:
            raise ValueError(
                "`actors=0` steps the env in this process, so it cannot use a cluster. Leave out "
                "`actors` or `cluster`."
            )

    @property
    def is_sync(self) -> bool:
        return self.mode == "sync"


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpisodeOptions(Settings):
    episodes: int = setting(10, _EPISODES, "Episodes to play.")
    seed: int | None = setting(
        None, whole(0).or_(None), "Episode i is reset with seed + i. By default seeds are fresh."
    )
    deterministic: bool = setting(True, FLAG, "Act greedily, without exploring.")
    max_episode_steps: int | None = setting(
        None, _LIMIT, "Cut episodes after this many steps, in place of the env's own limit."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateOptions(EpisodeOptions):
    actors: int | str = setting("auto", _ACTORS, "Actor processes; 0 plays in this process.")
    run_dir: str | None = setting(
        None, PATH.or_(None), "Keep finished episodes here, so that a killed evaluation goes on."
    )
    step_timeout: float | str = setting("auto", _TIMEOUT, _TIMEOUT_HELP)
    verbose: int = setting(1, _VERBOSE, _VERBOSE_HELP)


@dataclasses.dataclass
class Budget:
    """One call's steps, episodes and seconds, counted in the run's history from the first ones."""

    steps: int | None
    episodes: int | None
    history: History = dataclasses.field(default_factory=History)
    first_step: int = 0
    first_episode: int = 0
    first_second: float = 0.0
    seconds: float | None = None
    steps_per_second: float = _GUESSED_STEPS_PER_SECOND  # Until the env has been timed.

    @classmethod
    def of(cls, options: FitOptions, history: History) -> "Budget":
        """A resumed run's is its total, and any other is added to what has been spent."""
        spent = history.steps, episodes_begun(history), history.seconds
        spent = (0, 0, 0.0) if options.resume else spent
        return cls(options.steps, options.episodes, history, *spent, options.seconds)

    @property
    def terms(self) -> list[float | None]:
        """As a checkpoint holds it."""
        return [self.steps, self.episodes, *filter(None, [self.seconds])]

    @property
    def has_known_steps(self) -> bool:
        return self.episodes is None and self.seconds is None

    @property
    def seconds_spent(self) -> float:
        return max(0.0, self.history.seconds - self.first_second)

    @property
    def steps_spent(self) -> int:
        return self.history.steps - self.first_step

    @property
    def episodes_spent(self) -> int:
        return episodes_begun(self.history) - self.first_episode

    @property
    def steps_left(self) -> float:
        return math.inf if self.steps is None else self.steps - self.steps_spent

    @property
    def episodes_left(self) -> float:
        return math.inf if self.episodes is None else self.episodes - self.episodes_spent

    def make_room_for(self, episodes: int) -> None:
        """For an actor's program that may play more episodes than it is asked to."""
        if self.episodes is not None:
            self.episodes = max(self.episodes, self.episodes_spent + episodes)

    @property
    def exhausted(self) -> str | None:
        """Which part has run out, if any."""
        if self.episodes_left <= 0:
            return "episodes"
        if self.steps_left <= 0:
            return "steps"
        return "seconds" if self.seconds_spent >= (self.seconds or math.inf) else None

    @property
    def fraction(self) -> float:
        return max(
            self.steps_spent / (self.steps or math.inf),
            self.episodes_spent / (self.episodes or math.inf),
            self.seconds_spent / (self.seconds or math.inf),
        )

    @property
    def guessed_steps(self) -> int:
        by_episodes = (self.episodes or math.inf) * _GUESSED_EPISODE_LENGTH
        by_seconds = max(1.0, (self.seconds or math.inf) * self.steps_per_second)
        return int(min(self.steps or math.inf, by_episodes, by_seconds))

    @property
    def projected_steps(self) -> float:
        """The total at the pace so far. A schedule spread over it follows `fraction`."""
        has_pace = (self.episodes and self.episodes_spent) or (self.seconds and self.seconds_spent)
        if not (has_pace and self.steps_spent):
            return self.steps or math.inf
        return self.steps_spent / self.fraction


def episodes_begun(history: History) -> int:
    """Those that are over, whether finished or broken by a fault."""
    return len(history.history["step"]) + history.broken_episodes
