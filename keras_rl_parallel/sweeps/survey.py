"""Plays each env at random, for its speed and for the score that learning has to beat."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np

from keras_rl_parallel.actors.exploration import at_random
from keras_rl_parallel.actors.info import unpack_info
from keras_rl_parallel.actors.messages import Episode, Fault, Order, Report, Setup
from keras_rl_parallel.actors.policy import BlankProgram, Policy
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.measure import Measure
from keras_rl_parallel.sweeps.records import Arena, SweepRecord
from keras_rl_parallel.training.budget import Budget
from keras_rl_parallel.training.evaluations import LONGEST_EPISODE, cap_beyond, cap_for

_LOOK_SECONDS = 0.01
_LEAST_SECONDS, _LATEST_SECONDS = 0.3, 10.0
# After so many seconds, so many episodes will do.
_ENOUGH = ((0, 50), (2, 3), (60, 1))
_MOST_EPISODES = 200
_MOST_FAULTS = 12
_MOST_AT_ONCE = 8
_GUESSED_STEPS = 10_000
_SECONDS_FOR_A_LONG_EPISODE = 2.0
_ORDER_STEPS, _OPEN_ORDERS = 500, 16  # Enough for a fast env never to wait.


class Survey:
    """It uses one actor and no TensorFlow, so it runs while the workers start."""

    def __init__(self, env: InspectedEnv, cap: int, step_timeout: float | str) -> None:
        self.error: EnvError | None = None
        self._cap = cap
        actions = env.spaces.action
        blank = Policy(BlankProgram(actions.size), np.zeros(0))
        self._order = Order(0, _ORDER_STEPS, blank, at_random(actions))
        setup = Setup(env.source, env.spaces, max_episode_steps=cap)
        self._pool = ActorPool(setup, local=False, step_timeout=step_timeout)
        self._episodes: list[Episode] = []
        self._looks: list[bool] = []
        self._steps = self._faults = self._bytes = 0
        self._seconds = self._cpu = self._start_seconds = 0.0
        self._first_step_seconds = 0.0
        self._last: tuple[float, float] | None = None  # Clock and processor time, at a report.
        self._started = time.monotonic()
        self._pool.staff(1, 1, 0)
        self._tickets = itertools.count()
        for _ in range(_OPEN_ORDERS):
            self._give_order()

    @property
    def longest_episode(self) -> int:
        return max((episode.length for episode in self._episodes), default=0)

    def is_done(self, deadline: float) -> bool:
        waited, episodes = time.monotonic() - self._started, len(self._episodes)
        has_enough = any(waited >= after and episodes >= count for after, count in _ENOUGH)
        is_timed = self._seconds >= _LEAST_SECONDS or waited > _ENOUGH[-1][0]
        # Even past the deadline it gets a few seconds, or a short budget is refused on no facts.
        is_late = time.monotonic() > deadline and (is_timed or waited > _LATEST_SECONDS)
        gives_up = self.error or is_late or self._faults >= _MOST_FAULTS
        return bool(gives_up) or (has_enough and is_timed)

    def look(self) -> None:
        if self._last:
            self._looks.append(self._pool.is_computing())
        for event in list(iter(lambda: self._pool.receive(0), None)):
            if isinstance(event, Report):
                self._count(event)
            elif isinstance(event, Fault):
                self._faults, self._last = self._faults + 1, None
                if self._pool.is_hopeless:
                    self.error = EnvError(f"The env keeps failing. {event.message}")

    def arena(self, measure: Measure) -> Arena:
        """From what it has seen so far."""
        episodes, waited = self._episodes[:_MOST_EPISODES], time.monotonic() - self._started
        running = statistics.fmean(self._looks or [1])
        return Arena(
            step_seconds=(
                self._seconds / self._steps if self._steps else self._first_step_seconds or waited
            ),
            # Under load it gets less of a core than it wants, and its children may take several.
            busy_share=max(running, self._cpu / (self._seconds or 1)),
            start_seconds=self._start_seconds or waited,
            episode_length=statistics.fmean([e.length for e in episodes] or [self._cap]),
            actor_bytes=self._bytes,
            random_values=[
                measure(e.episode_return, e.length, unpack_info(e.pickled_info)) for e in episodes
            ],
            random_return=statistics.fmean(e.episode_return for e in episodes)
            if episodes
            else None,
            cap=self._cap,
        )

    def close(self) -> None:
        self._pool.close()

    def _give_order(self) -> None:
        self._pool.send(0, dataclasses.replace(self._order, ticket=next(self._tickets)))

    def _count(self, report: Report) -> None:
        if report.done:
            self._give_order()
        if not report.chunk:
            return
        now, cpu, steps = time.monotonic(), self._pool.cpu_seconds(), len(report.chunk)
        if self._last:
            self._steps += steps
            self._seconds += now - self._last[0]
            self._cpu += cpu - self._last[1]
        elif not self._start_seconds:
            self._start_seconds, self._bytes = now - self._started, self._pool.bytes_per_actor()
            self._first_step_seconds = report.step_seconds / steps
        self._last = now, cpu
        self._episodes += report.episodes


def survey_envs(
    definition: Definition, record: SweepRecord, deadline: float, look_around: Callable[[], None]
) -> None:
    """Give each env its arena, or fail its candidates. With `parallel=1`, one env at a time."""
    options, fit_options = definition.options, definition.fit_options
    names = [name for name in definition.envs if record.of_env(name, "training")]
    envs: dict[str | None, InspectedEnv] = {name: definition.envs[name] for name in names}
    envs |= {None: definition.eval_env} if definition.eval_env else {}
    waiting, errors = list(envs), {}
    arenas: dict[str | None, Arena] = {}
    at_once = _MOST_AT_ONCE if isinstance(options.parallel, str) else options.parallel
    surveys: dict[str | None, Survey] = {}
    timeout = fit_options.get("step_timeout", "auto")
    try:
        while waiting or surveys:
            while waiting and len(surveys) < at_once:
                env = envs[name := waiting.pop(0)]
                cap = fit_options.get("max_episode_steps") or env.limit
                cap = cap or cap_for(Budget(options.steps or _GUESSED_STEPS, None))
                surveys[name] = Survey(env, cap, timeout)
            time.sleep(_LOOK_SECONDS)
            look_around()
            for name, survey in list(surveys.items()):
                survey.look()
                if survey.is_done(deadline):
                    arena = survey.arena(definition.measure)
                    surveys.pop(name).close()
                    if name in arenas:  # The second look counts if its episodes ended unaided.
                        if 0 < survey.longest_episode < LONGEST_EPISODE and not survey.error:
                            arena.cap = cap_beyond(arenas[name].cap, survey.longest_episode)
                            arenas[name] = arena
                        continue
                    errors[name], arenas[name] = survey.error, arena
                    is_our_cap = not (fit_options.get("max_episode_steps") or envs[name].limit)
                    is_quick = arena.step_seconds * LONGEST_EPISODE < _SECONDS_FOR_A_LONG_EPISODE
                    if is_our_cap and is_quick and survey.longest_episode >= arena.cap:
                        surveys[name] = Survey(envs[name], LONGEST_EPISODE, timeout)
    finally:
        for survey in surveys.values():
            survey.close()
    for name in names:
        if error := errors[name] or errors.get(None):
            for candidate in record.of_env(name, "training"):
                candidate.status, candidate.reason = "failed", str(error)
            continue
        scored = arenas.get(None, arenas[name])
        record.arenas[name] = dataclasses.replace(
            arenas[name],
            random_values=scored.random_values,
            random_return=scored.random_return,
            cap=scored.cap,
            identities=definition.identities(name),
        )
    if not record.arenas:
        raise next(error for error in errors.values() if error)
