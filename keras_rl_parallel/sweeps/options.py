"""The plain arguments of `sweep`, its `score`, and what it passes on to `fit`, checked."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from keras_rl_parallel.callbacks.from_keras import writes_one_file
from keras_rl_parallel.common import limits
from keras_rl_parallel.common.errors import users_traceback
from keras_rl_parallel.common.settings import (
    FLAG,
    PATH,
    PATHS,
    POSITIVE,
    Rule,
    Settings,
    one_of,
    refuse_unknown,
    setting,
    whole,
)
from keras_rl_parallel.learner.devices import DEVICES
from keras_rl_parallel.runtime.cluster.address import ADDRESS
from keras_rl_parallel.training.callback_list import checked_callbacks
from keras_rl_parallel.training.options import FitOptions

METHODS = ("halving", "full", "pbt")
_SWEEPS_OWN = ("steps", "episodes", "seconds", "run_dir", "resume", "cluster", "cluster_files")
_EPISODE_KEYS = ("episode_return", "episode_length")


def _seeds(value: Any) -> int | tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return whole(1, limits.MOST_TRIALS).convert(value)
    seeds = tuple(map(whole(0).convert, itertools.islice(value, limits.MOST_TRIALS + 1)))
    if not 0 < len(seeds) <= limits.MOST_TRIALS or len(set(seeds)) < len(seeds):
        raise ValueError
    return seeds


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepOptions(Settings):
    seeds: int | tuple[int, ...] = setting(
        3,
        Rule(f"a count from 1 to {limits.MOST_TRIALS:,}, or a list of different seeds", _seeds),
        "How many training seeds each candidate gets, or a list of them.",
    )
    steps: int | None = setting(
        None, whole(1).or_(None), "What a candidate that is never dropped trains for, per seed."
    )
    seconds: float | None = setting(None, POSITIVE.or_(None), "The whole sweep's time.")
    trials: int | None = setting(
        None,
        whole(1, limits.MOST_TRIALS).or_(None),
        "Settings to draw from the space. By default the whole grid, or 16 if it has ranges.",
    )
    method: str = setting("halving", one_of(*METHODS), "One of halving, full and pbt.")
    parallel: int | str = setting(
        "auto", whole(1, limits.MOST_ACTORS).or_("auto"), "Trials that run at once."
    )
    devices: str | tuple[str, ...] = setting(
        "auto", DEVICES, "Where trials train: auto, all, cpu, or GPUs' numbers. Each gets one."
    )
    run_dir: str = setting("auto", PATH, "The sweep's folder. Auto is a new one under runs/.")
    resume: bool = setting(False, FLAG, "Go on with the sweep in `run_dir`, or start it.")
    cluster: str | None = setting(
        None, ADDRESS.or_(None), "Run the trials on the Ray cluster at this address, or auto."
    )
    cluster_files: tuple[str, ...] = setting(
        (), PATHS, "Data files, folders or patterns to send to the cluster's nodes with the code."
    )
    verbose: int = setting(
        1, one_of(0, 1, 2), "0 is silent, 1 shows a live table, 2 prints plain lines."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is None and self.seconds is None:
            raise ValueError("Give the sweep a budget: `steps`, `seconds` or both.")
        if not isinstance(self.devices, str) and (self.cluster or "CPU" in self.devices[0]):
            allowed = "'auto', 'all' or 'cpu'" + ("" if self.cluster else ", or GPUs' numbers")
            place = " on a cluster, as Ray hands out the GPUs" if self.cluster else ""
            raise ValueError(f"A sweep's `devices` must be {allowed}{place}.")
        if self.resume and self.run_dir == "auto":
            raise ValueError("To resume, name the sweep's folder with `run_dir` (`--run-dir`).")

    @property
    def seed_list(self) -> list[int]:
        return list(range(self.seeds) if isinstance(self.seeds, int) else self.seeds)


def checked_fit_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"Expected `fit_options` to be a dict. Received: {given!r:.200}")
    options = dict(given or {})
    known = [name for name in FitOptions.names() if name not in _SWEEPS_OWN]
    hints = dict.fromkeys(_SWEEPS_OWN, "The sweep sets that for each trial.")
    hints["cluster"] = hints["cluster_files"] = "Pass it to the sweep itself."
    refuse_unknown(
        options, [*known, "eval_env", "demonstrations", "callbacks"], "`fit_options`", hints
    )
    plain = FitOptions(steps=1, **{name: options[name] for name in known if name in options})
    options |= {name: getattr(plain, name) for name in known if name in options}
    options["callbacks"] = checked_callbacks(options.get("callbacks"))
    for callback in filter(writes_one_file, options["callbacks"]):
        raise ValueError(
            f"Every trial would write to this {type(callback).__name__}'s one file. Leave it out: "
            "each trial's folder has its episodes.csv and its best model."
        )
    if not (plain.checkpoint_every and plain.keep_best):
        name = "keep_best" if plain.checkpoint_every else "checkpoint_every"
        raise ValueError(
            f"A sweep ranks best models and goes on from checkpoints, so `{name}` cannot be "
            f"{options[name]}. Leave it out of `fit_options`."
        )
    return options


@dataclasses.dataclass(frozen=True)
class Scorer:
    """What an episode is worth: its return, or the user's own `score`."""

    score: Callable[[dict[str, Any]], float] | str | None

    def __post_init__(self) -> None:
        if not (self.score is None or isinstance(self.score, str) or callable(self.score)):
            raise TypeError(
                "Expected `score` to be a function of an episode's logs, or a key of the env's "
                f"`info`. Received: {self.score!r:.200}"
            )

    @property
    def name(self) -> str | None:
        """None for the return, which does not compare between envs."""
        if callable(self.score):
            return getattr(self.score, "__name__", "<lambda>").replace("<lambda>", "score")
        return None if self.score == "episode_return" else self.score

    def __call__(self, episode_return: float, length: int, info: dict[str, Any]) -> float:
        logs = {"episode_return": episode_return, "episode_length": length, "info": info}
        try:
            value = self._read(logs)
        except Exception as error:
            raise ValueError(
                f"`score` failed on an episode. It gets a dict of `episode_return`, "
                f"`episode_length` and the last `info`, which had the keys {list(info)}.\n\n"
                f"{users_traceback(error)}"
            ) from None
        try:
            if not isinstance(value, str) and math.isfinite(value):
                return float(value)
        except TypeError:
            pass
        raise ValueError(f"Expected `score` to give a finite number. Received: {value!r:.200}")

    def _read(self, logs: dict[str, Any]) -> Any:
        if callable(self.score):
            return self.score(logs)
        key = self.score or "episode_return"
        return logs[key] if key in _EPISODE_KEYS else logs["info"][key]
