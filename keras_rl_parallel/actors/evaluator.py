"""Plays evaluation episodes a slice at a time, so that training can go on between slices."""

import collections
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_rl_parallel.actors.messages import (
    SAME_ACTION,
    EvaluatedEpisode,
    EvaluationJob,
    pack_info,
)
from keras_rl_parallel.actors.rollout import Rollout
from keras_rl_parallel.actors.vector_rollout import VectorRollout
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.randomness import GlobalRandomStream, seed_globals
from keras_rl_parallel.envs.checked import CheckedEnv
from keras_rl_parallel.envs.rendering import VideoRecorder
from keras_rl_parallel.envs.vector import CheckedVectorEnv

_Turn = tuple[int, tuple[EvaluatedEpisode, ...]]  # Steps taken, and the episodes that they ended.


class Evaluator:
    """Plays a queue of jobs. Its randomness is its own, so it never changes what training draws."""

    def __init__(self, recorded_seed: int | None) -> None:
        self._recorded_seed = recorded_seed
        self.jobs: collections.deque[EvaluationJob] = collections.deque()
        self.seconds = 0.0  # Spent playing.
        self._playing: Iterator[_Turn] | None = None
        self._globals = GlobalRandomStream(0)

    @property
    def is_playing(self) -> bool:
        return self._playing is not None

    def add(self, jobs: Iterable[EvaluationJob]) -> None:
        self.jobs.extend(jobs)

    def advance(
        self, envs: Sequence[CheckedEnv], *, steps: float = np.inf, seconds: float = np.inf
    ) -> _Turn:
        """Play the oldest job on, up to either limit or an episode's end, which is sent at once."""
        started = time.monotonic()
        try:
            return self._advance(envs, steps, started + seconds)
        finally:
            self.seconds += time.monotonic() - started

    def _advance(self, envs: Sequence[CheckedEnv], steps: float, deadline: float) -> _Turn:
        if self._playing is None:
            job, seed = self.jobs[0], self._recorded_seed
            if isinstance(envs[0], CheckedVectorEnv):
                self._playing = _play_vector(job, envs[0], seed)
            else:
                self._playing = _play(job, envs, seed)
        total = 0
        with self._globals:
            for taken, ended in self._playing:
                total += taken
                if ended or total >= steps or time.monotonic() > deadline:
                    return total, ended
        self._playing = None
        self.jobs.popleft()
        return total, ()


class _ActionVariety:
    def __init__(self) -> None:
        self._first: Array | None = None
        self._has_varied = False

    def add(self, actions: Iterable[Any]) -> None:
        if not self._has_varied and len(played := np.array([*actions])):
            self._first = played[0] if self._first is None else self._first
            self._has_varied = np.abs(played - self._first).max() > SAME_ACTION

    @property
    def only(self) -> Any:
        """The one action that has been played, if there has been no other."""
        return None if self._has_varied else np.asarray(self._first).tolist()


def _play_vector(
    job: EvaluationJob, env: CheckedVectorEnv, recorded_seed: int | None
) -> Iterator[_Turn]:
    """Only each env's first episode after a reset counts, as short ones would otherwise prevail."""
    forward, rollout = job.model.compile(), VectorRollout(env, np.random.default_rng(job.seeds))
    variety, ordered = _ActionVariety(), sorted(job.seeds, key=lambda seed: seed != recorded_seed)
    for first in range(0, len(ordered), env.size):
        playing = dict(enumerate(seeds := ordered[first : first + env.size]))
        seed_globals(seeds[0])
        rollout.reset_each(seeds)
        recorder = VideoRecorder(env.raw) if seeds[0] == recorded_seed else None
        returns = np.zeros(env.size)
        for length in range(1, job.cap + 1):
            if recorder and 0 in playing:
                recorder.record(length - 1)
            turn = rollout.step_all(forward, job.policy)
            variety.add(turn.actions[column] for column in playing)
            returns += turn.step.rewards
            capped = playing if length == job.cap else ()
            outcomes: dict[int, Any] = {c: (returns[c].item(), True, {}) for c in capped}
            for end in turn.step.ends:
                outcomes[end.column] = end.episode_return, False, pack_info(end.info)
            taken, ended = len(playing), []
            for column in sorted(outcomes.keys() & playing.keys()):
                total, *outcome = outcomes[column]
                clip = recorder.finish() if recorder and column == 0 else None
                episode = job.evaluation, playing.pop(column), total, length, *outcome, clip
                ended.append(EvaluatedEpisode._make([*episode, variety.only]))
            yield taken, tuple(ended)
            if not playing:
                break


def _play(
    job: EvaluationJob, envs: Sequence[CheckedEnv], recorded_seed: int | None
) -> Iterator[_Turn]:
    forward = job.model.compile()
    rollout = Rollout(envs[0].spaces, np.random.default_rng(job.seeds), envs)
    variety = _ActionVariety()
    waiting = collections.deque(job.seeds)
    playing: dict[int, int] = {}  # From an env's column to its episode's seed.
    recorders: dict[int, VideoRecorder] = {}
    while waiting or playing:
        for column, env in enumerate(envs):
            if waiting and column not in playing:
                playing[column] = seed = waiting.popleft()
                seed_globals(seed)
                rollout.reset(column, seed)
                recorders |= {column: VideoRecorder(env.raw)} if seed == recorded_seed else {}
        for column, recorder in recorders.items():
            recorder.record(envs[column].episode_length)
        turn = rollout.step(forward, job.policy)
        variety.add(turn.actions[column] for column in playing)
        taken, ended = len(playing), []
        for column in list(playing):
            env, is_capped = envs[column], rollout.is_playing[column]
            if not is_capped or env.episode_length >= job.cap:
                rollout.is_playing[column] = False
                outcome = env.episode_return, env.episode_length, is_capped, pack_info(env.info)
                clip = recorders.pop(column).finish() if column in recorders else None
                seed = playing.pop(column)
                ended.append(EvaluatedEpisode(job.evaluation, seed, *outcome, clip, variety.only))
        yield taken, tuple(ended)
