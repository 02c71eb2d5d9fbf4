"""Writes frames as a GIF or an MP4."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.common.extras import require
from keras_rl_parallel.storage.atomic import replacing

_FASTEST_GIF = 50  # Frames a second. Browsers slow down one that is faster.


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
        write = _write_gif if path.suffix.lower() == ".gif" else _write_mp4
        write(images, rate, temporary)


def _write_gif(images: Iterator[Any], rate: float, path: Path) -> None:
    from PIL import Image

    stride = math.ceil(rate / _FASTEST_GIF)
    kept = itertools.islice(images, 0, None, stride)
    frames = (image.quantize(method=Image.Quantize.FASTOCTREE) for image in kept)
    pause = round(1000 * stride / rate, -1)  # The format counts in hundredths of a second.
    next(frames).save(path, "GIF", save_all=True, append_images=frames, duration=pause, loop=0)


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
