"""Refuse input images that cannot fit in memory together. A call holds them all at full size before it scales any."""

import os
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from PIL import Image

from ..memory.available import free_bytes, swap_bytes
from ..memory.budget import CPU, format_bytes
from .image_input import reads_heif
from .limits import MAX_INPUT_PIXELS

_BYTES_PER_PIXEL = 4  # PIL pads RGB


def admit_inputs(sources: Sequence[object]) -> None:
    if len(sources) < 2:  # the limit on pixels bounds a single image
        return
    sizes = [_BYTES_PER_PIXEL * _pixel_count(source) for source in sources]
    room = free_bytes(CPU)
    if sum(sizes) <= room + swap_bytes():
        return
    fitting = bisect(list(accumulate(sizes)), room // 2)  # the rest is for the call itself
    raise ValueError(
        f"The {len(sources)} input images take {format_bytes(sum(sizes))} once they are decoded, but "
        f"{format_bytes(room)} is free. About {fitting} would fit at a time; or scale them down."
    )


def _pixel_count(source: object) -> int:
    """0 where no header tells, as for a URL, and for an image that `load_image` will refuse."""
    pixels = 0
    if isinstance(source, Image.Image):
        pixels = source.width * source.height
    elif isinstance(source, str | os.PathLike) and os.path.isfile(file := os.path.expanduser(source)):
        reads_heif()
        with suppress(Exception), Image.open(file) as image:  # PIL raises all kinds
            pixels = image.width * image.height
    return pixels if pixels <= MAX_INPUT_PIXELS else 0
