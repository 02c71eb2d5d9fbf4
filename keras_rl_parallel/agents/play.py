"""Records an agent's episodes in the calling process, as a GIF or an MP4."""

import base64
import contextlib
import dataclasses
import itertools
import secrets
import warnings
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.actors.policies import Policy
from keras_rl_parallel.actors.programs import Forward
from keras_rl_parallel.actors.vector_rollout import rollout_of
from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import require
from keras_rl_parallel.common.randomness import GlobalRandomStream, seed_globals
from keras_rl_parallel.common.settings import POSITIVE, given_or, setting, whole
from keras_rl_parallel.envs.checked import CheckedEnv
from keras_rl_parallel.envs.indices import IndexLease
from keras_rl_parallel.envs.rendering import frame_of, frames_per_second, write_gif
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.io.files import replacing
from keras_rl_parallel.training.evaluations import FIRST_SEED
from keras_rl_parallel.training.options import EpisodeOptions

_STEPS_WITH_NO_LIMIT = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlayOptions(EpisodeOptions):
    episodes: int = setting(1, whole(1), "Episodes to record, one after the other.")
    fps: float | str = setting(
        "auto", POSITIVE.or_("auto"), "Steps shown in a second. Auto is the env's `render_fps`."
    )


@dataclasses.dataclass(frozen=True)
class Video:
    """What `play` recorded. A notebook shows it.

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
    source: EnvSource, forward: Forward, policy: Policy, path: Path, options: PlayOptions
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
        write_video(_frames(env, forward, policy, options, video), rate, path)
    if env.limit is None and _STEPS_WITH_NO_LIMIT in video.lengths:
        warnings.warn(
            f"The env has no time limit, so episodes were stopped after {_STEPS_WITH_NO_LIMIT:,} "
            "steps. Set `max_episode_steps` to choose the limit.",
            stacklevel=1,
        )
    return video


def _frames(
    env: CheckedEnv, forward: Forward, policy: Policy, options: PlayOptions, video: Video
) -> Iterator[Array]:
    first = given_or(options.seed, secrets.randbelow(FIRST_SEED // 2))
    rollout = rollout_of(env, np.random.default_rng(first))
    for seed in range(first, first + options.episodes):
        seed_globals(seed)
        rollout.reset(0, seed)
        yield frame_of(env.raw)
        while rollout.is_playing[0] and env.episode_length < (env.limit or _STEPS_WITH_NO_LIMIT):
            rollout.step(forward, policy)
            yield frame_of(env.raw)
        video.returns.append(env.episode_return)
        video.lengths.append(env.episode_length)


def check_video_path(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"Expected a path ending in .gif or .mp4. Received: {path}")
    if path.suffix.lower() == ".mp4":
        _av()


def write_video(frames: Iterator[Array], rate: float, path: Path) -> None:
    """Every frame takes the first one's size."""
    from PIL import Image

    with replacing(path) as temporary:
        first = Image.fromarray(next(frames))
        images = itertools.chain([first], (Image.fromarray(f).resize(first.size) for f in frames))
        write = write_gif if path.suffix.lower() == ".gif" else _write_mp4
        write(images, rate, temporary)


def _write_mp4(images: Iterator[Any], rate: float, path: Path) -> None:
    av, first = _av(), next(images)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=Fraction(rate).limit_denominator(1000))
        codec = stream.codec_context
        # Browsers play only this layout of colours, which needs even sides.
        codec.pix_fmt = "yuv420p"
        codec.width, codec.height = (side + side % 2 for side in first.size)
        for image in itertools.chain([first], images):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


def _av() -> Any:
    return require("av", "Writing an MP4, unlike a GIF,", "av")
