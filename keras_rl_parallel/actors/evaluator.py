"""Plays evaluation episodes a slice at a time, so that training can go on between slices."""

import collections
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from keras_rl_parallel.actors.messages import (
    SAME_ACTION,
    EvaluatedEpisode,
    EvaluationJob,
    pack_info,
)
from keras_rl_parallel.actors.rollout import Rollout
from keras_rl_parallel.common.randomness import GlobalRandomStream, seed_globals
from keras_rl_parallel.envs.checked import CheckedEnv
from keras_rl_parallel.envs.rendering import VideoRecorder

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
            self._playing = _play(self.jobs[0], envs, self._recorded_seed)
        total = 0
        with self._globals:
            for taken, ended in self._playing:
                total += taken
                if ended or total >= steps or time.monotonic() > deadline:
                    return total, ended
        self._playing = None
        self.jobs.popleft()
        return total, ()


def _play(
    job: EvaluationJob, envs: Sequence[CheckedEnv], recorded_seed: int | None
) -> Iterator[_Turn]:
    forward = job.model.compile()
    rollout = Rollout(envs[0].spaces, np.random.default_rng(job.seeds), envs)
    first_action, has_varied = None, False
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
        if not has_varied:
            played = np.array([turn.actions[column] for column in playing])
            first_action = played[0] if first_action is None else first_action
            has_varied = np.abs(played - first_action).max() > SAME_ACTION
        taken, ended = len(playing), []
        for column in list(playing):
            env, is_capped = envs[column], rollout.is_playing[column]
            if not is_capped or env.episode_length >= job.cap:
                rollout.is_playing[column] = False
                outcome = env.episode_return, env.episode_length, is_capped, pack_info(env.info)
                clip = recorders.pop(column).finish() if column in recorders else None
                only = None if has_varied else np.asarray(first_action).tolist()
                seed = playing.pop(column)
                ended.append(EvaluatedEpisode(job.evaluation, seed, *outcome, clip, only))
        yield taken, tuple(ended)
