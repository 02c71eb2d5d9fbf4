"""The arguments of `fit` and `evaluate`, checked."""

import dataclasses

from keras_rl_parallel.cluster.address import ADDRESS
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

_ACTORS = whole(0, limits.MOST_ACTORS).or_("auto")
_EPISODES = whole(1, limits.MOST_EPISODES_TO_EVALUATE)
_LIMIT = whole(1).or_(None)
_TIMEOUT = POSITIVE.or_("auto")
_TIMEOUT_HELP = "Seconds before a silent `step` or `reset` counts as hung. Auto learns the pace."
_VERBOSE = one_of(0, 1, 2)
_VERBOSE_HELP = "0 is silent, 1 shows a progress bar, 2 prints plain lines."


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions(Settings):
    steps: int | None = setting(None, _LIMIT, "Env steps to train for, over all actors.")
    episodes: int | None = setting(None, _LIMIT, "Episodes to train for, over all actors.")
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
        if self.steps is None and self.episodes is None:
            raise ValueError("Give `fit` a budget: `steps`, `episodes` or both.")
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


def given_or(value: int | str | None, automatic: int) -> int:
    return value if isinstance(value, int) else automatic
