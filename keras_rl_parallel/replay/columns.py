"""How the replay holds one array of its observations: whole, or frame by frame."""

import math
from collections.abc import Mapping

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import ArraySpec

_LEAST_FRAME_BYTES = 1024
_MOST_PLANES = 32
_FRAME_OVERHEAD_BYTES = 48
# Enough to reach back to each env's last stack, past the chunks of all the others.
_RECENT_FRAMES = 4096


class PlainColumn:
    def __init__(self, spec: ArraySpec, capacity: int) -> None:
        self._values = np.zeros((capacity, *spec.shape), spec.dtype)

    def put(self, rows: Array, values: Array) -> None:
        self._values[rows] = values

    def take(self, rows: Array) -> Array:
        return self._values.take(rows, axis=0)

    def export(self, name: str, rows: Array) -> dict[str, Array]:
        return {name: self._values[rows]}

    def load(self, name: str, rows: Array, segment: Mapping[str, Array], kept: Array) -> None:
        self._values[rows] = segment[name][kept]


class FrameColumn:
    """Rows refer to frames, and a frame equal to a recent one is that same object.

    Going by content finds any stack, however the env builds and pads it, and loses nothing if
    the planes turn out not to be one. Python frees a frame along with its last row.
    """

    def __init__(self, spec: ArraySpec, capacity: int, axis: int) -> None:
        self._dtype = spec.dtype
        self._is_last = axis == -1
        self._shape = (spec.shape[-1], *spec.shape[:-1]) if self._is_last else spec.shape
        self._frames = np.full(
            (capacity, self._shape[0]), bytes(spec.nbytes // self._shape[0]), "O"
        )
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    def put(self, rows: Array, values: Array) -> None:
        stacks = np.moveaxis(values, -1, 1) if self._is_last else values
        for row, stack in zip(rows.tolist(), stacks.astype(self._dtype, copy=False), strict=True):
            self._frames[row] = self._shared(stack)

    def take(self, rows: Array) -> Array:
        joined = b"".join(self._frames[rows].ravel().tolist())
        stacks = np.frombuffer(joined, self._dtype).reshape(*rows.shape, *self._shape)
        if not self._is_last:
            return stacks
        # Several times quicker than a transposed copy, whose inner loop would be this short axis.
        return np.stack(list(np.moveaxis(stacks, rows.ndim, 0)), axis=-1)

    def export(self, name: str, rows: Array) -> dict[str, Array]:
        numbers: dict[bytes, int] = {}
        places = [numbers.setdefault(frame, len(numbers)) for frame in self._frames[rows].ravel()]
        frames = np.frombuffer(b"".join(numbers), self._dtype)
        return {
            name: np.array(places, np.int32).reshape(len(rows), self._shape[0]),
            f"{name}_frames": frames.reshape(len(numbers), *self._shape[1:]),
        }

    def load(self, name: str, rows: Array, segment: Mapping[str, Array], kept: Array) -> None:
        self._frames[rows] = self._shared(segment[f"{name}_frames"])[segment[name][kept]]

    def _shared(self, frames: Array) -> Array:
        shared = np.empty(len(frames), object)
        for place, frame in enumerate(frames):
            content = frame.tobytes()
            shared[place] = self._recent.setdefault(content, self._older.get(content, content))
        if len(self._recent) > _RECENT_FRAMES:
            self._recent, self._older = {}, self._recent
        return shared


def new_column(spec: ArraySpec, capacity: int) -> PlainColumn | FrameColumn:
    axis = _stack_axis(spec)
    return PlainColumn(spec, capacity) if axis is None else FrameColumn(spec, capacity, axis)


def column_bytes(spec: ArraySpec) -> int:
    """What a row takes. Only a stack that is known to be one counts as a single frame."""
    if _stack_axis(spec) == 0 and spec.is_stack:
        return spec.nbytes // spec.shape[0] + _FRAME_OVERHEAD_BYTES + 8 * spec.shape[0]
    return spec.nbytes


def _stack_axis(spec: ArraySpec) -> int | None:
    """The axis along which an image may be a stack of frames."""
    shape = spec.shape
    if len(shape) < 3 or not math.prod(shape):
        return None
    axis = 0 if len(shape) > 3 or shape[0] < shape[-1] else -1
    is_colour = axis == -1 and shape[-1] == 3
    is_worthwhile = spec.nbytes // shape[axis] >= _LEAST_FRAME_BYTES
    return axis if 1 < shape[axis] <= _MOST_PLANES and is_worthwhile and not is_colour else None
