"""Plays each env at random: for its speed, for the score to beat, and to tell if it has changed."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable

from keras_rl_parallel.actors.messages import (
    ActorSetup,
    Episode,
    Fault,
    Request,
    Result,
    unpack_info,
)
from keras_rl_parallel.actors.policies import random_policy
from keras_rl_parallel.actors.pool import ActorPool
from keras_rl_parallel.actors.programs import blank_model
from keras_rl_parallel.common.errors import EnvError, RunError
from keras_rl_parallel.common.settings import given_or
from keras_rl_parallel.common.text import number
from keras_rl_parallel.envs.identity import EnvIdentity
from keras_rl_parallel.envs.source import InspectedEnv
from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.options import Scorer
from keras_rl_parallel.sweeps.ranking import half_interval
from keras_rl_parallel.sweeps.records import EnvProfile, SweepRecord
from keras_rl_parallel.training.evaluations import LONGEST_EPISODE, cap_beyond, cap_for
from keras_rl_parallel.training.options import Budget

_POLL_SECONDS = 0.01
_LEAST_SECONDS, _LATEST_SECONDS = 0.3, 10.0
# After so many seconds, so many episodes will do.
_ENOUGH = ((0, 100), (2, 30), (60, 10), (300, 1))
_SECONDS_TO_TIME = 60
_MOST_EPISODES = 200
_MOST_FAULTS = 12
_MOST_AT_ONCE = 8
_GUESSED_STEPS = 10_000
_SECONDS_FOR_A_LONG_EPISODE = 2.0
_REQUEST_STEPS, _OPEN_REQUESTS = 500, 16  # Enough for a fast env never to wait.
_INTERVALS_APART = 2  # Of 95%, so that a noisy env is hardly ever taken for another.


class EnvProfiler:
    """Plays one env, with one actor and no TensorFlow, so it can run while the workers start."""

    def __init__(self, env: InspectedEnv, cap: int, step_timeout: float | str) -> None:
        self.error: EnvError | None = None
        self._cap = cap
        actions = env.spaces.action
        self._request = Request(_REQUEST_STEPS, blank_model(actions.size), random_policy(actions))
        setup = ActorSetup(env.source, env.spaces, max_episode_steps=cap)
        self._pool = ActorPool(setup, local=False, step_timeout=step_timeout)
        self._episodes: list[Episode] = []
        self._was_computing: list[bool] = []
        self._steps = self._faults = self._bytes = 0
        self._seconds = self._cpu = self._start_seconds = 0.0
        self._first_step_seconds = 0.0
        self._last: tuple[float, float] | None = None  # Clock and processor time, at a result.
        self._started = time.monotonic()
        self._pool.resize(1, 1, 0)
        for _ in range(_OPEN_REQUESTS):
            self._pool.send(0, self._request)

    @property
    def longest_episode(self) -> int:
        return max((episode.length for episode in self._episodes), default=0)

    def is_done(self, deadline: float) -> bool:
        waited, episodes = time.monotonic() - self._started, len(self._episodes)
        has_enough = any(waited >= after and episodes >= count for after, count in _ENOUGH)
        is_timed = self._seconds >= _LEAST_SECONDS or waited > _SECONDS_TO_TIME
        # Even past the deadline it gets a few seconds, or a short budget is refused on no facts.
        is_late = time.monotonic() > deadline and (is_timed or waited > _LATEST_SECONDS)
        gives_up = self.error or is_late or self._faults >= _MOST_FAULTS
        return bool(gives_up) or (has_enough and is_timed)

    def poll(self) -> None:
        if self._last:
            self._was_computing.append(self._pool.is_computing())
        for event, _ in [*itertools.chain(*iter(lambda: self._pool.receive(0), []))]:
            if isinstance(event, Result):
                self._count(event)
            elif isinstance(event, Fault):
                self._faults, self._last = self._faults + 1, None
                if self._pool.retries_exhausted:
                    self.error = EnvError(f"The env keeps failing. {event.message}")

    def profile(self, scorer: Scorer) -> EnvProfile:
        """From what it has seen so far."""
        episodes, waited = self._episodes[:_MOST_EPISODES], time.monotonic() - self._started
        running = statistics.fmean(self._was_computing or [1])
        return EnvProfile(
            step_seconds=(
                self._seconds / self._steps if self._steps else self._first_step_seconds or waited
            ),
            # Under load it gets less of a core than it wants, and its children may take several.
            busy_share=max(running, self._cpu / (self._seconds or 1)),
            start_seconds=self._start_seconds or waited,
            episode_length=statistics.fmean([e.length for e in episodes] or [self._cap]),
            actor_bytes=self._bytes,
            random_values=[
                scorer(e.episode_return, e.length, unpack_info(e.pickled_info)) for e in episodes
            ],
            random_return=statistics.fmean(e.episode_return for e in episodes)
            if episodes
            else None,
            cap=self._cap,
        )

    def close(self) -> None:
        self._pool.close()

    def _count(self, result: Result) -> None:
        if result.done:
            self._pool.send(0, self._request)
        if not result.chunk:
            return
        now, cpu, steps = time.monotonic(), self._pool.cpu_seconds(), len(result.chunk)
        if self._last:
            self._steps += steps
            self._seconds += now - self._last[0]
            self._cpu += cpu - self._last[1]
        elif not self._start_seconds:
            self._start_seconds, self._bytes = now - self._started, self._pool.bytes_per_actor()
            self._first_step_seconds = result.step_seconds / steps
        self._last = now, cpu
        self._episodes += result.episodes


def profile_envs(
    definition: Definition, record: SweepRecord, deadline: float, poll: Callable[[], None]
) -> None:
    """Give each env its profile, or fail its candidates. With `parallel=1`, one env at a time."""
    options, fit_options = definition.options, definition.fit_options
    names = [name for name in definition.envs if record.of_env(name, "training")]
    envs: dict[str | None, InspectedEnv] = {name: definition.envs[name] for name in names}
    envs |= {None: definition.eval_env} if definition.eval_env else {}
    waiting, errors = list(envs), {}
    profiles: dict[str | None, EnvProfile] = {}
    profilers: dict[str | None, EnvProfiler] = {}
    timeout = fit_options.get("step_timeout", "auto")
    is_automatic = "auto" in (options.parallel, fit_options.get("actors", "auto"))
    shared = [
        n for n in envs if is_automatic and _shares_simulator(envs[n], timeout, deadline, poll)
    ]
    at_once = 1 if shared else given_or(options.parallel, _MOST_AT_ONCE)
    try:
        while waiting or profilers:
            while waiting and len(profilers) < at_once:
                env = envs[name := waiting.pop(0)]
                cap = fit_options.get("max_episode_steps") or env.limit
                cap = cap or cap_for(Budget(options.steps or _GUESSED_STEPS, None))
                profilers[name] = EnvProfiler(env, cap, timeout)
            time.sleep(_POLL_SECONDS)
            poll()
            for name, profiler in list(profilers.items()):
                profiler.poll()
                if profiler.is_done(deadline):
                    profile = profiler.profile(definition.scorer)
                    profilers.pop(name).close()
                    if name in profiles:  # The second look counts if its episodes ended unaided.
                        if 0 < profiler.longest_episode < LONGEST_EPISODE and not profiler.error:
                            profile.cap = cap_beyond(profiles[name].cap, profiler.longest_episode)
                            profiles[name] = profile
                        continue
                    errors[name], profiles[name] = profiler.error, profile
                    is_our_cap = not (fit_options.get("max_episode_steps") or envs[name].limit)
                    is_quick = profile.step_seconds * LONGEST_EPISODE < _SECONDS_FOR_A_LONG_EPISODE
                    if is_our_cap and is_quick and profiler.longest_episode >= profile.cap:
                        profilers[name] = EnvProfiler(envs[name], LONGEST_EPISODE, timeout)
    finally:
        for profiler in profilers.values():
            profiler.close()
    for name in names:
        if error := errors[name] or errors.get(None):
            for candidate in record.of_env(name, "training"):
                candidate.status, candidate.reason = "failed", str(error)
            continue
        scored = profiles.get(None, profiles[name])
        record.profiles[name] = dataclasses.replace(
            profiles[name],
            random_values=scored.random_values,
            random_return=scored.random_return,
            cap=scored.cap,
            identities=definition.identities(name),
            shares_simulator=name in shared or None in shared,
        )
    if not record.profiles:
        raise next(error for error in errors.values() if error)


def _shares_simulator(
    env: InspectedEnv, step_timeout: float | str, deadline: float, poll: Callable[[], None]
) -> bool:
    if not env.may_share_simulator:
        return False
    setup = ActorSetup(env.source, env.spaces)
    with contextlib.closing(ActorPool(setup, local=False, step_timeout=step_timeout)) as pool:
        pool.checks_processes = True
        pool.resize(2, 1, 0)
        while pool.is_checking and time.monotonic() < deadline:
            pool.receive()
            poll()
        return pool.shares_simulator


def check_same_envs(definition: Definition, record: SweepRecord, path: object) -> None:
    """Raise RunError if a resumed sweep has other envs. One that differs is judged by its play."""
    for name, profile in record.profiles.items():
        now = definition.identities(name)
        has_scores = any(candidate.scores for candidate in record.of_env(name))
        if profile.identities and has_scores and now != profile.identities:
            if difference := _difference(definition, name, profile, now):
                raise RunError(
                    f"Cannot resume {path} with other `envs`: {name} {difference}. Call it as "
                    "before, or choose another `run_dir`."
                )
            record.note(f"{name} was made differently on resuming, but played the same.")
        profile.identities = now


def _difference(
    definition: Definition, name: str, profile: EnvProfile, now: list[list[str]]
) -> str:
    pairs = [
        (EnvIdentity(*stored), EnvIdentity(*given))
        for stored, given in zip(profile.identities, now, strict=False)
    ]
    for theirs, ours in pairs:
        if theirs.kind != ours.kind:
            return f"was {theirs.kind}, and is now {ours.kind}"
    before, first = profile.random_values, _random_scores(definition, name, profile.cap)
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
    repeats = _start_alike(first, _random_scores(definition, name, profile.cap))
    return "has changed, as the same seeds and actions now give other returns" * repeats


def _random_scores(definition: Definition, name: str, cap: int) -> list[float]:
    env, timeout = definition.eval_env, definition.fit_options.get("step_timeout", "auto")
    with contextlib.closing(EnvProfiler(env or definition.envs[name], cap, timeout)) as profiler:
        while not profiler.is_done(math.inf):
            time.sleep(0.01)
            profiler.poll()
        return profiler.profile(definition.scorer).random_values


def _start_alike(first: list[float], second: list[float]) -> bool:
    return all(map(math.isclose, first, second))
