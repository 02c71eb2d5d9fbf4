"""Gets pictures out of an env, with no display."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.errors import EnvError, users_traceback
from keras_rl_parallel.envs.checked import layers_of, parameters_of

MODE = "rgb_array"
_ADVICE = 'Its `render` should return an RGB array when `render_mode` is "rgb_array".'


def render_arguments(creator: Callable[..., Any]) -> dict[str, str]:
    """What makes this class or function build an env that draws into arrays."""
    parameters = parameters_of(creator)
    metadata = getattr(creator, "metadata", None)
    modes = metadata.get("render_modes", ()) if isinstance(metadata, dict) else ()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    is_taken = "render_mode" in parameters or (takes_any and MODE in modes)
    return {"render_mode": MODE} if is_taken else {}


def frame_of(env: Any) -> Array:
    """The env's picture, as [height, width, 3] bytes."""
    try:
        if "mode" in parameters_of(layers_of(env)[-1].render):  # The old Gym API.
            picture = env.render(mode=MODE)
        else:
            picture = _render_into_array(env)
    except Exception as error:
        raise EnvError(
            f"The env cannot be filmed. {_ADVICE} It raised:\n\n{users_traceback(error)}"
        ) from None
    frame = np.asarray(picture)
    frame = frame[..., None] if frame.ndim == 2 else frame
    if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or frame.dtype.kind not in "biuf":
        received = f"shape {frame.shape}" if frame.ndim else f"{picture!r:.100}"
        raise EnvError(f"The env cannot be filmed. {_ADVICE} Received: {received}")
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
