"""SenseNova-U1's input images: kept near their own size, on the token grid."""

import math

from PIL import Image
from torch import Tensor

from ...engine.image_input import to_tensor
from ...engine.prefix import ImageTokens
from ...engine.runner import ModelRunner
from ...engine.sizes import Size, on_grid


def fit_area(size: Size, cell: int, least_area: int, most_area: int) -> Size:
    """The size on the grid that keeps the shape, and has an area within the bounds."""
    height = on_grid(size.height, cell)
    width = on_grid(size.width, cell)
    area = size.height * size.width
    if height * width > most_area:
        shrink = math.sqrt(area / most_area)
        height = max(1, math.floor(size.height / shrink / cell)) * cell
        width = max(1, math.floor(size.width / shrink / cell)) * cell
    elif height * width < least_area:
        grow = math.sqrt(least_area / area)
        height = math.ceil(size.height * grow / cell) * cell
        width = math.ceil(size.width * grow / cell) * cell
    return Size(height, width)


def fit_image(image: Image.Image, cell: int, least_area: int, most_area: int) -> Image.Image:
    size = fit_area(Size(image.height, image.width), cell, least_area, most_area)
    return image.resize((size.width, size.height), Image.Resampling.BICUBIC)


def resize_input(image: Image.Image, cell: int, least_area: int, most_area: int) -> Tensor:
    return to_tensor(fit_image(image, cell, least_area, most_area))


def embed_image(runner: ModelRunner, pixels: Tensor) -> ImageTokens:
    """`pixels` is (3, height, width), nominally in [0, 1]."""
    return runner.model.image_tokens(pixels.to(runner.device))
