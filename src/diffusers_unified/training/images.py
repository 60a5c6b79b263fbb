"""Open an example's images and masks, whether they are files or cells of a table."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, ImageChops

from ..engine.image_input import HEIF_SUFFIXES, cover_and_crop, installed_formats, load_image, open_image, to_8_bit_grey
from ..engine.sizes import Size

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", *HEIF_SUFFIXES)
_EMBEDDED_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")
_SAME_SHAPE = 0.02  # the most that the aspect ratios of an aligned pair differ by


@dataclass(frozen=True)
class EmbeddedImage:
    """An image file inside a table. Its bytes are read when they are needed."""

    table: str
    name: str
    byte_count: int
    read: Callable[[], bytes] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.table}, {self.name}"


StoredImage = Path | EmbeddedImage


def byte_count(stored: StoredImage) -> int:
    return stored.byte_count if isinstance(stored, EmbeddedImage) else stored.stat().st_size


def read_image(stored: StoredImage) -> Image.Image:
    return load_image(_as_source(stored))


def read_mask(stored: object) -> Image.Image:
    """In mode L, where white counts in full. What is transparent counts as black."""
    image = open_image(_as_source(stored))
    if not image.has_transparency_data:
        return to_8_bit_grey(image).convert("L")
    grey, alpha = image.convert("LA").split()
    return ImageChops.multiply(grey, alpha)


def read_alpha(stored: StoredImage) -> Image.Image | None:
    image = open_image(_as_source(stored))
    return image.convert("LA").getchannel("A") if image.has_transparency_data else None


def same_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Whether two sizes have about the same aspect ratio."""
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= _SAME_SHAPE


def check_mask_shape(mask: tuple[int, int], image: tuple[int, int], name: str) -> None:
    if not same_shape(mask, image):
        raise ValueError(
            f"{name} is {mask[0]} x {mask[1]}, but its image is {image[0]} x {image[1]}. Give it the image's shape."
        )


def crop_mask(mask: Image.Image, image: Image.Image, size: Size) -> Image.Image:
    """The part of the mask that lies over `cover_and_crop(image, size)`."""
    return cover_and_crop(mask.resize(image.size, Image.Resampling.BOX), size)


def _as_source(stored: object) -> object:
    if not isinstance(stored, EmbeddedImage):
        return stored
    try:
        image = Image.open(io.BytesIO(stored.read()), formats=installed_formats(_EMBEDDED_FORMATS))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{stored} cannot be read as an image ({error!s:.300}). Remove that row.") from None
    image.filename = str(stored)  # for the errors of decoding
    return image
