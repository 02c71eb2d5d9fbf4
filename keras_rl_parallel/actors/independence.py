"""Finds out whether copies of an env disturb each other when they share a process.

Each copy plays a few seeded steps alone, and then all play the same steps in turns. Any state that
they share, in Python or in a simulator's C library, makes the two plays differ.
"""

import enum
import itertools
import time
from collections.abc import Iterator, Sequence
from types import FunctionType

import numpy as np

from keras_rl_parallel.actors.exploration import at_random, new_memory
from keras_rl_parallel.common.randomness import GlobalRandomStream, seed_globals
from keras_rl_parallel.common.users_code import is_users_module
from keras_rl_parallel.envs.changes import Picture
from keras_rl_parallel.envs.checked import CheckedEnv, blocked_of, layers_of
from keras_rl_parallel.envs.object_graph import module_of, package_of, walk

_MOST_STEPS, _FEWEST_STEPS, _STEPS_WITH_NO_CLOCK = 300, 4, 50
_SECONDS_FOR_A_PLAY = 0.05
_Outcome = tuple[bytes, float, bool]


class Independence(enum.Enum):
    SHOWN = enum.auto()
    UNKNOWN = enum.auto()  # Its plays do not repeat even alone, or it shares state to no effect.
    DISPROVED = enum.auto()


def check_independence(
    envs: Sequence[CheckedEnv], *, may_use_clock: bool, may_play: bool
) -> Independence:
    """It leaves each env in the middle of an episode."""
    if all(map(_is_stock, envs)):
        return Independence.SHOWN
    if not may_play:
        return Independence.UNKNOWN
    with GlobalRandomStream(0):
        alone = [_first_play(envs[0], may_use_clock)]
        steps, before = len(alone[0]), Picture(envs[0].given)
        alone += [[*itertools.islice(_play(env, n), steps)] for n, env in enumerate(envs) if n]
        shares_values = bool(Picture(envs[0].given).differences_from(before))
        turns = zip(*map(_play, envs, itertools.count()), strict=False)
        together = [list(play) for play in zip(*itertools.islice(turns, steps), strict=True)]
        for number, env in enumerate(envs):
            if together[number] != alone[number]:
                repeats = [*itertools.islice(_play(env, number), steps)] == alone[number]
                return Independence.DISPROVED if repeats else Independence.UNKNOWN
    return Independence.UNKNOWN if shares_values else Independence.SHOWN


def _is_stock(env: CheckedEnv) -> bool:
    """Whether it is all Gymnasium's or the Atari emulator's, whose copies share nothing."""
    if any(package_of(layer) not in ("gymnasium", "ale_py") for layer in layers_of(env.given)):
        return False
    code = (n.value for n in walk(env.given) if issubclass(type(n.value), type | FunctionType))
    return not any(is_users_module(module_of(each)) for each in code)


def _first_play(env: CheckedEnv, may_use_clock: bool) -> list[_Outcome]:
    outcomes, deadline = [], time.monotonic() + _SECONDS_FOR_A_PLAY
    for outcome in itertools.islice(
        _play(env, 0), _MOST_STEPS if may_use_clock else _STEPS_WITH_NO_CLOCK
    ):
        outcomes.append(outcome)
        if may_use_clock and len(outcomes) >= _FEWEST_STEPS and time.monotonic() > deadline:
            break
    return outcomes


def _play(env: CheckedEnv, number: int) -> Iterator[_Outcome]:
    """The same calls for the same number. The global generators are seeded before each."""
    actions, rng = env.spaces.action, np.random.default_rng(number)
    random, is_over, env.seeds_generators = at_random(actions), True, True
    for seed in itertools.count(1_000_000 * (number + 1)):
        seed_globals(seed)
        if is_over:
            observation, reward, is_over = env.reset(seed), 0.0, False
        else:
            outputs, memory = np.zeros((1, actions.size)), new_memory(actions, 1)
            (action,) = random.choose(outputs, rng, blocked_of([env]), memory)
            observation, reward, terminated, truncated, _ = env.step(action)
            is_over = terminated or truncated
        yield observation.tobytes(), reward, is_over
