"""Gets pictures out of an env, with no display, and makes GIFs of them."""

import contextlib
import io
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.envs.checked import layers_of, parameters_of
from keras_rl_parallel.envs.spaces import is_a
from keras_rl_parallel.envs.vector import inner_envs

MODE = "rgb_array"
_ADVICE = 'Its `render` should return an RGB array when `render_mode` is "rgb_array".'
_MOST_FRAMES = 128
_LONGEST_SIDE = 320
_FASTEST_GIF, _SLOWEST_CLIP = 50, 5  # Frames a second. Browsers slow down a GIF that is faster.


def render_arguments(creator: Callable[..., Any]) -> dict[str, str]:
    """What makes this class or function build an env that draws into arrays."""
    parameters = parameters_of(creator)
    metadata = getattr(creator, "metadata", None)
    modes = metadata.get("render_modes", ()) if isinstance(metadata, dict) else ()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    is_taken = "render_mode" in parameters or (takes_any and MODE in modes)
    return {"render_mode": MODE} if is_taken else {}


def frame_of(env: Any) -> Array:
    """The env's picture, as [height, width, 3] bytes. A vector env gives its first env's."""
    env = next(iter(inner_envs(env)), env)
    try:
        if "mode" in parameters_of(layers_of(env)[-1].render):  # The old Gym API.
            picture = env.render(mode=MODE)
        else:
            picture = _render_into_array(env)
    except Exception as error:
        raise EnvError(
            f"The env cannot be recorded. {_ADVICE} It raised:\n\n{users_traceback(error)}"
        ) from None
    frame = np.asarray(picture[0] if is_a(env, "VectorEnv") and picture is not None else picture)
    frame = frame[..., None] if frame.ndim == 2 else frame
    if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or frame.dtype.kind not in "biuf":
        received = f"shape {frame.shape}" if frame.ndim else f"{picture!r:.100}"
        raise EnvError(f"The env cannot be recorded. {_ADVICE} Received: {received}")
    if frame.dtype.kind in "bf" and frame.max() <= 1:
        frame = frame * 255
    # A copy, as the env may draw the next picture into the same array.
    frame = np.clip(frame, 0, 255).astype(np.uint8)
    return frame.repeat(3, axis=2) if frame.shape[2] == 1 else frame[..., :3]


def frames_per_second(env: Any) -> float:
    metadata = getattr(env, "metadata", None) or {}
    return float(metadata.get("render_fps") or metadata.get("video.frames_per_second") or 30)


def _render_into_array(env: Any) -> Any:
    """An env that was made with no mode, as an instance often is, gets one for this call."""
    inner = layers_of(env)[-1]
    with contextlib.ExitStack() as undo:
        if getattr(inner, "render_mode", MODE) is None:
            inner.render_mode = MODE
            undo.callback(setattr, inner, "render_mode", None)
        return env.render()


def write_gif(images: Iterable[Any], rate: float, file: Any) -> None:
    """`images` are Pillow's. Some are left out if `rate` is more than a GIF can show."""
    from PIL import Image

    stride = math.ceil(rate / _FASTEST_GIF)
    kept = itertools.islice(images, 0, None, stride)
    frames = (image.quantize(method=Image.Quantize.FASTOCTREE) for image in kept)
    pause = round(1000 * stride / rate, -1)  # The format counts in hundredths of a second.
    next(frames).save(file, "GIF", save_all=True, append_images=frames, duration=pause, loop=0)


class Clip(NamedTuple):
    """A short, small GIF of one evaluation episode, for TensorBoard."""

    gif: bytes = b""
    width: int = 0
    height: int = 0
    failure: str = ""


class VideoRecorder:
    """Makes a `Clip`. A long episode is thinned out evenly, and a failure does not end it."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._frames: list[Any] = []
        self._stride = 1
        self._failure = ""

    def record(self, step: int) -> None:
        if self._failure or step % self._stride:
            return
        try:
            from PIL import Image

            frame = Image.fromarray(frame_of(self._env))
        except (EnvError, ImportError) as error:
            self._failure = str(error)
            return
        frame.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        self._frames.append(frame)
        if len(self._frames) > _MOST_FRAMES:
            self._frames, self._stride = self._frames[::2], 2 * self._stride

    def finish(self) -> Clip:
        if self._failure:
            return Clip(failure=self._failure)
        rate = min(max(frames_per_second(self._env) / self._stride, _SLOWEST_CLIP), _FASTEST_GIF)
        write_gif(self._frames, rate, file := io.BytesIO())
        return Clip(file.getvalue(), *self._frames[0].size)
