"""The size of the image to generate."""

import math
from typing import NamedTuple

from .arguments import warn, whole_number
from .limits import check_pixels


class Size(NamedTuple):
    height: int
    width: int


def requested_size(height: int | None, width: int | None, aspect: float, cell: int) -> Size | None:
    """The size asked for, on the token grid. A missing side follows from `aspect`, which is height / width."""
    if height is None and width is None:
        return None
    if height is not None:
        height = whole_number(height, "height")
    if width is not None:
        width = whole_number(width, "width")
    exact_height = height or (width or 0) * aspect
    exact_width = width or exact_height / aspect
    size = Size(on_grid(exact_height, cell), on_grid(exact_width, cell))
    check_pixels(size.width, size.height)
    if size != (height, width):
        reason = "Only one side was given" if None in (height, width) else f"Sides must be multiples of {cell}"
        warn(f"{reason}: generating at width {size.width} and height {size.height}.")
    return size


def size_with_area(side: int, aspect: float, cell: int) -> Size:
    return Size(on_grid(side * math.sqrt(aspect), cell), on_grid(side / math.sqrt(aspect), cell))


def on_grid(pixels: float, cell: int) -> int:
    return max(1, round(pixels / cell)) * cell


def warn_if_untrained(size: Size, least_side: int, most_side: int) -> None:
    """The model was trained on areas between those of two squares. It copes with half and twice that."""
    if not least_side**2 / 2 <= size.height * size.width <= most_side**2 * 2:
        trained = f"{least_side} x {least_side}"
        if most_side != least_side:
            trained += f" to {most_side} x {most_side}"
        warn(
            f"{size.width} x {size.height} is far from the area that this model was trained on, about {trained}. "
            "The image may be garbled: generate near that area and resize."
        )
