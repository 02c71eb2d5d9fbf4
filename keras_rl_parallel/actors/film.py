"""A short, small GIF of one evaluation episode, for TensorBoard."""

import io
from typing import Any, NamedTuple

from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.envs.rendering import frame_of, frames_per_second

_MOST_FRAMES = 128
_LONGEST_SIDE = 320
_FASTEST_MS, _SLOWEST_MS = 20, 200  # Browsers slow down a GIF that is faster.


class Clip(NamedTuple):
    gif: bytes = b""
    width: int = 0
    height: int = 0
    failure: str = ""


class Film:
    """A long episode is thinned out evenly. An env that cannot draw does not end the episode."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._frames: list[Any] = []
        self._stride = 1
        self._failure = ""

    def shoot(self, step: int) -> None:
        if self._failure or step % self._stride:
            return
        try:
            from PIL import Image

            frame = Image.fromarray(frame_of(self._env))
        except (EnvError, ImportError) as error:
            self._failure = str(error)
            return
        frame.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        self._frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
        if len(self._frames) > _MOST_FRAMES:
            self._frames, self._stride = self._frames[::2], 2 * self._stride

    def finish(self) -> Clip:
        if self._failure:
            return Clip(failure=self._failure)
        first, *rest = self._frames
        pause = min(
            max(1000 * self._stride / frames_per_second(self._env), _FASTEST_MS), _SLOWEST_MS
        )
        file = io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=rest, duration=pause, loop=0)
        return Clip(file.getvalue(), *first.size)
