"""Films an agent's episodes, in the calling process."""

import base64
import contextlib
import dataclasses
import secrets
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from keras_rl_parallel.actors.exploration import Exploration, new_memory
from keras_rl_parallel.actors.policy import Forward
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.randomness import GlobalRandomStream, seed_globals
from keras_rl_parallel.common.settings import POSITIVE, setting, whole
from keras_rl_parallel.envs.checked import CheckedEnv, blocked_of
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.rendering import frame_of, frames_per_second
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.storage.video import check_video_path, write_video
from keras_rl_parallel.training.evaluations import FIRST_SEED
from keras_rl_parallel.training.options import EpisodeOptions, given_or

_STEPS_WITH_NO_LIMIT = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlayOptions(EpisodeOptions):
    episodes: int = setting(1, whole(1), "Episodes to film, one after the other.")
    fps: float | str = setting(
        "auto", POSITIVE.or_("auto"), "Steps shown in a second. Auto is the env's `render_fps`."
    )


@dataclasses.dataclass(frozen=True)
class Video:
    """What `play` filmed. A notebook shows it.

    Attributes:
        path: The file.
        returns: Each episode's return.
        lengths: Each episode's steps.
    """

    path: Path
    returns: list[float]
    lengths: list[int]

    def _repr_html_(self) -> str:
        data = base64.b64encode(self.path.read_bytes()).decode()
        if self.path.suffix.lower() == ".gif":
            return f'<img alt="The agent at play" src="data:image/gif;base64,{data}">'
        return f'<video controls autoplay loop muted src="data:video/mp4;base64,{data}"></video>'


def play(
    source: EnvSource, forward: Forward, exploration: Exploration, path: Path, options: PlayOptions
) -> Video:
    check_video_path(path)
    video, lease = Video(path, [], []), IndexLease()
    with contextlib.ExitStack() as stack:
        stack.callback(lease.release)
        stack.enter_context(GlobalRandomStream(0))
        limit = options.max_episode_steps
        env = source.rendering().make(*lease.take(1), limit=limit, place="this process")
        stack.callback(env.close)
        rate = frames_per_second(env.raw) if isinstance(options.fps, str) else options.fps
        write_video(_frames(env, forward, exploration, options, video), rate, path)
    if env.limit is None and _STEPS_WITH_NO_LIMIT in video.lengths:
        warnings.warn(
            f"The env has no time limit, so episodes were stopped after {_STEPS_WITH_NO_LIMIT:,} "
            "steps. Set `max_episode_steps` to choose the limit.",
            stacklevel=1,
        )
    return video


def _frames(
    env: CheckedEnv, forward: Forward, exploration: Exploration, options: PlayOptions, video: Video
) -> Iterator[Array]:
    first = given_or(options.seed, secrets.randbelow(FIRST_SEED // 2))
    rng = np.random.default_rng(first)
    for seed in range(first, first + options.episodes):
        seed_globals(seed)
        observation, memory = env.reset(seed), new_memory(env.spaces.action, 1)
        yield frame_of(env.raw)
        for _ in range(env.limit or _STEPS_WITH_NO_LIMIT):
            (action,) = exploration.choose(
                forward(observation[None]), rng, blocked_of([env]), memory
            )
            observation, memory["reward"], terminated, truncated, _ = env.step(action)
            yield frame_of(env.raw)
            if terminated or truncated:
                break
        video.returns.append(env.episode_return)
        video.lengths.append(env.episode_length)
