"""Checks that a sweep is resumed on the envs that earned its scores."""

import contextlib
import math
import time

from keras_rl_parallel.common.errors import RunError
from keras_rl_parallel.common.text import number
from keras_rl_parallel.envs.identity import EnvIdentity
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.ranking import half_interval
from keras_rl_parallel.sweeps.records import Arena, SweepRecord
from keras_rl_parallel.sweeps.survey import Survey

_INTERVALS_APART = 2  # Of 95%, so that a noisy env is hardly ever taken for another.


def check_same_envs(definition: Definition, record: SweepRecord, path: object) -> None:
    """Raises RunError. An env of the same class that differs is judged by how it plays."""
    for name, arena in record.arenas.items():
        now = definition.identities(name)
        has_scores = any(candidate.scores for candidate in record.of_env(name))
        if arena.identities and has_scores and now != arena.identities:
            if difference := _difference(definition, name, arena, now):
                raise RunError(
                    f"Cannot resume {path} with other `envs`: {name} {difference}. Call it as "
                    "before, or choose another `run_dir`."
                )
            record.note(f"{name} was made differently on resuming, but played the same.")
        arena.identities = now


def _difference(definition: Definition, name: str, arena: Arena, now: list[list[str]]) -> str:
    pairs = [
        (EnvIdentity(*stored), EnvIdentity(*given))
        for stored, given in zip(arena.identities, now, strict=False)
    ]
    for theirs, ours in pairs:
        if theirs.kind != ours.kind:
            return f"was {theirs.kind}, and is now {ours.kind}"
    before, first = arena.random_values, _random_scores(definition, name, arena.cap)
    # An argument may be a port or a run's name, but only equal, varied returns can show that.
    is_shown_same = len({*first[: len(before)]}) > 1 and _start_alike(before, first)
    if any(theirs.arguments != ours.arguments for theirs, ours in pairs) and not is_shown_same:
        return "is now made with other arguments"
    if not (before and first) or _start_alike(before, first):
        return ""
    old, new = (math.fsum(scores) / len(scores) for scores in (before, first))
    noise = math.hypot(half_interval([before]), half_interval([first]))
    if abs(new - old) > _INTERVALS_APART * noise:
        return (
            f"has changed, as a random policy now scores {number(new, old)}, not {number(old, new)}"
        )
    repeats = _start_alike(first, _random_scores(definition, name, arena.cap))
    return "has changed, as the same seeds and actions now give other returns" * repeats


def _random_scores(definition: Definition, name: str, cap: int) -> list[float]:
    env, timeout = definition.eval_env, definition.fit_options.get("step_timeout", "auto")
    with contextlib.closing(Survey(env or definition.envs[name], cap, timeout)) as survey:
        while not survey.is_done(math.inf):
            time.sleep(0.01)
            survey.look()
        return survey.arena(definition.measure).random_values


def _start_alike(first: list[float], second: list[float]) -> bool:
    return all(map(math.isclose, first, second))
