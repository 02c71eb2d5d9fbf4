"""Finds out whether copies of an env disturb each other, in one process or in two.

A copy plays a few seeded steps alone, and then the same steps in turns with another. Any state that
they share, in Python, in a C library or in an outside simulator, makes the two plays differ.
"""

import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from keras_rl_parallel.actors.messages import Independence, Probe
from keras_rl_parallel.actors.policies import random_policy
from keras_rl_parallel.actors.programs import blank_model
from keras_rl_parallel.actors.vector_rollout import rollout_of
from keras_rl_parallel.common.randomness import GlobalRandomStream, seed_globals
from keras_rl_parallel.envs.changes import EnvSnapshot
from keras_rl_parallel.envs.checked import CheckedEnv
from keras_rl_parallel.envs.source import is_stock

_MOST_STEPS, _FEWEST_STEPS, _STEPS_WITH_NO_CLOCK = 300, 4, 50
_SECONDS_FOR_A_PLAY = 0.05
_STEPS_BETWEEN_PROCESSES = 4  # In half of a play. Such envs are often slow.
_Outcome = tuple[bytes, float, bool]


def check_independence(
    envs: Sequence[CheckedEnv], *, may_use_clock: bool, may_play: bool
) -> Independence:
    """Check copies in this process. It leaves each env in the middle of an episode."""
    if all(is_stock(env.given) for env in envs):
        return Independence.SHOWN
    if not may_play:
        return Independence.UNKNOWN
    with GlobalRandomStream(0):
        alone = [_first_play(envs[0], may_use_clock)]
        steps, before = len(alone[0]), EnvSnapshot(envs[0].given)
        alone += [
            [*itertools.islice(random_play(env, n), steps)] for n, env in enumerate(envs) if n
        ]
        shares_values = bool(EnvSnapshot(envs[0].given).differences_from(before))
        turns = zip(*map(random_play, envs, itertools.count()), strict=False)
        together = [list(play) for play in zip(*itertools.islice(turns, steps), strict=True)]
        for number, env in enumerate(envs):
            if together[number] != alone[number]:
                repeats = [*itertools.islice(random_play(env, number), steps)] == alone[number]
                return Independence.DISPROVED if repeats else Independence.UNKNOWN
    return Independence.UNKNOWN if shares_values else Independence.SHOWN


class SimulatorCheck:
    """Checks the copies in a pool's first two actors, by sending each a `Probe` in turn.

    `take` and `take_failure` return whether the two share state, or None until that is known.
    """

    def __init__(self, send: Callable[[int, Probe], None]) -> None:
        self._send = send
        self._failures: list[bool] = []  # For each, whether the two were playing in turns.
        self._begin()

    def take(self, actor: int, trace: list[_Outcome]) -> bool | None:
        try:
            if actor == self._awaited:
                self._ask(self._probes.send(trace))
        except StopIteration as end:
            return end.value
        return None

    def take_failure(self) -> bool | None:
        """One may be chance. Two in their turns mean that a copy cannot bear another beside it."""
        self._failures.append(self._is_in_turns)
        if len(self._failures) == 2:
            return all(self._failures)
        self._begin()
        return None

    def _begin(self) -> None:
        self._is_in_turns, self._probes = False, self._run()
        self._ask(next(self._probes))

    def _ask(self, question: tuple[int, Probe]) -> None:
        self._awaited = question[0]
        self._send(*question)

    def _run(self) -> Generator[tuple[int, Probe], list[_Outcome], bool]:
        half = _STEPS_BETWEEN_PROCESSES
        yield 0, Probe(2, 0)  # The first stops training before the second's env is even made.
        yield 1, Probe(0, 1)
        alone = yield 0, Probe(2 * half, 0)
        before = yield 0, Probe(half, 0)
        self._is_in_turns = True
        yield 1, Probe(half - 1, 1)
        after = yield 0, Probe(half)
        self._is_in_turns = False
        if before + after == alone:
            return False
        return before == alone[:half] and (yield 0, Probe(2 * half, 0)) == alone


def _first_play(env: CheckedEnv, may_use_clock: bool) -> list[_Outcome]:
    outcomes, deadline = [], time.monotonic() + _SECONDS_FOR_A_PLAY
    for outcome in itertools.islice(
        random_play(env, 0), _MOST_STEPS if may_use_clock else _STEPS_WITH_NO_CLOCK
    ):
        outcomes.append(outcome)
        if may_use_clock and len(outcomes) >= _FEWEST_STEPS and time.monotonic() > deadline:
            break
    return outcomes


def random_play(env: CheckedEnv, number: int) -> Iterator[_Outcome]:
    """The same calls for the same number. The global generators are seeded before each."""
    rollout = rollout_of(env, np.random.default_rng(number))
    forward = blank_model(env.spaces.action.size).compile()
    policy, env.seeds_generators = random_policy(env.spaces.action), True
    for seed in itertools.count(1_000_000 * (number + 1)):
        seed_globals(seed)
        reward = 0.0
        if rollout.is_playing[0]:
            (reward,) = rollout.step(forward, policy).rewards
        else:
            rollout.reset(0, seed)
        yield rollout.observations.tobytes(), reward, rollout.is_playing[0]
