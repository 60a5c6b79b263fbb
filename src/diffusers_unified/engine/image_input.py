"""The one way in for images: whatever users hold becomes an upright 8-bit sRGB image."""

import io
import os
import urllib.request
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from .arguments import warn
from .colour import to_srgb
from .limits import MAX_INPUT_PIXELS
from .sizes import Size

MAX_ASPECT_RATIO = 200
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
HOW_TO_READ_HEIF = "For HEIC, run: pip install pillow-heif"
_MAX_DOWNLOAD_BYTES = 256 * 2**20


class _TooLarge(Exception):
    pass


def as_image_list(images: object) -> list[object]:
    """The entries of an `image` argument."""
    if isinstance(images, np.ndarray | torch.Tensor) and images.ndim == 4:
        return list(images)
    if isinstance(images, list | tuple):
        return list(images)
    return [] if images is None else [images]


def load_image(source: object, composite: bool = True) -> Image.Image:
    """Never alters `source`. Transparency is put on white, or with `composite=False` ignored."""
    image = to_8_bit_grey(open_image(source))
    if image.mode == "La":  # PIL cannot convert it directly
        image = image.convert("LA")
    return _to_rgb(to_srgb(image, _name_for_errors(source, "an input image")), composite)


def open_image(source: object, description: str = "An input image") -> Image.Image:
    """Upright and within the limits, but still in its own mode and colour space: a mask's values are no colours."""
    name = _name_for_errors(source, description)
    try:
        image = _upright(source)
    except FileNotFoundError:
        raise FileNotFoundError(f"The image {name} does not exist.") from None
    except (_TooLarge, Image.DecompressionBombError):
        raise ValueError(f"{name} is over the limit of {MAX_INPUT_PIXELS:,} pixels. Scale it down.") from None
    except MemoryError:
        raise
    except Exception as error:  # PIL's decoders raise all kinds, and assert that an image's file is still open
        if not isinstance(source, str | os.PathLike | Image.Image):
            raise
        reason = f"{error!s:.300}"
        lacks_decoder = name.lower().endswith(HEIF_SUFFIXES) and not reads_heif()
        fix = HOW_TO_READ_HEIF if lacks_decoder else "Save it again as PNG or JPEG."
        raise ValueError(f"{name} cannot be read as an image ({reason}). {fix}") from error
    if min(image.size) == 0 or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"{name} is {image.width} x {image.height}, but the aspect ratio may be at most {MAX_ASPECT_RATIO}:1. "
            "Crop or pad it."
        )
    return image


@cache
def reads_heif() -> bool:
    """Registers pillow-heif with Pillow, if it is installed."""
    if find_spec("pillow_heif") is None:
        return False
    import pillow_heif

    pillow_heif.register_heif_opener()
    return True


def installed_formats(formats: Iterable[str]) -> list[str]:
    """Those that have a decoder here, for `Image.open(formats=...)`. HEIC is "HEIF"."""
    reads_heif()
    Image.init()
    return [name for name in formats if name in Image.OPEN]


def to_tensor(image: Image.Image) -> torch.Tensor:
    """(3, height, width) in [0, 1], on the CPU"""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def _name_for_errors(source: object, description: str) -> str:
    if isinstance(source, str | os.PathLike) and os.fspath(source):
        return f"{os.fspath(source):.200}"
    return getattr(source, "filename", None) or description


def _upright(source: object) -> Image.Image:
    if isinstance(source, np.ndarray | torch.Tensor):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _first_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"An image is a path, a URL, a PIL image, an array or a tensor, not a {type(source).__name__}.")
    is_url = isinstance(source, str) and source.startswith(("http://", "https://", "data:"))
    file = _download(str(source)) if is_url else Path(os.path.expanduser(source))
    reads_heif()
    with Image.open(file) as image:
        if image.format == "EPS":
            raise OSError("PostScript is a program, which is not run")
        return _first_frame(image)


def _first_frame(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_INPUT_PIXELS:  # known from the header, before any pixel is decoded
        raise _TooLarge
    frame = image.tell()
    if frame == 0 or image.format == "HEIF":  # a HEIC file opens at its main image, wherever that is
        return ImageOps.exif_transpose(image) or image  # older Pillow's annotation allows None
    try:
        image.seek(0)
        return ImageOps.exif_transpose(image) or image
    finally:
        image.seek(frame)


def _download(url: str) -> io.BytesIO:
    with urllib.request.urlopen(url, timeout=30) as response:
        data = response.read(_MAX_DOWNLOAD_BYTES + 1)
        if len(data) > _MAX_DOWNLOAD_BYTES:
            raise OSError(f"it is over the limit of {_MAX_DOWNLOAD_BYTES:,} bytes for a download")
        return io.BytesIO(data)


def _to_rgb(image: Image.Image, composite: bool) -> Image.Image:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if composite:
            background = Image.new("RGB", image.size, "white")
            background.paste(image, mask=image)
            return background
        if image.getchannel("A").getextrema()[0] != 255:
            warn("This model ignores transparency, and sees the colours under it. Put the image on a background first.")
    return image.convert("RGB")


def to_8_bit_grey(image: Image.Image) -> Image.Image:
    """For the modes "I" and "F", which PIL would clip. They state no range, so the values must show it."""
    if not image.mode.startswith("I") and image.mode != "F":
        return image
    grey = np.asarray(image, dtype=np.float32)
    if image.mode == "F" and grey.max() <= 1:
        white = 1
    elif image.mode.startswith("I;16") or grey.max() > 255:
        white = 65535
    else:
        white = 255
    narrowed = Image.fromarray((grey / white * 255).round().clip(0, 255).astype(np.uint8))
    narrowed.info["icc_profile"] = image.info.get("icc_profile")
    return narrowed


def _from_array(source: np.ndarray | torch.Tensor) -> Image.Image:
    """Arrays have their channels last and tensors first, unless the shape allows only the other."""
    if isinstance(source, torch.Tensor):
        tensor = source.float() if source.is_floating_point() else source
        array = tensor.numpy(force=True)
    else:
        array = source
    if array.ndim == 3:
        first_may_be_channels = array.shape[0] in (1, 3, 4)
        last_may_be_channels = array.shape[2] in (1, 3, 4)
        if first_may_be_channels and (isinstance(source, torch.Tensor) or not last_may_be_channels):
            array = array.transpose(1, 2, 0)
    if array.size == 0 or array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            f"An image has the shape {tuple(source.shape)}. Expected height, width and 1, 3 or 4 channels."
        )
    if array.shape[0] * array.shape[1] > MAX_INPUT_PIXELS:
        raise _TooLarge
    white = _white_level(array.dtype)
    if not 0 <= array.min() <= array.max() <= white:
        raise ValueError(
            f"An image of {array.dtype} has values from {array.min()} to {array.max()}. Scale it to [0, {white}]."
        )
    array = (array.astype(np.float32) * (255 / white)).round().astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _white_level(dtype: np.dtype) -> int:
    if dtype.kind in "fb":  # floats and booleans
        return 1
    return 65535 if dtype == np.uint16 else 255


def cover_and_crop(image: Image.Image, size: Size) -> Image.Image:
    """Resize the image until it just covers `size`, and cut out the middle."""
    if image.height / image.width < size.height / size.width:
        height = size.height
        width = round(size.height / image.height * image.width)
    else:
        height = round(size.width / image.width * image.height)
        width = size.width
    top = round((height - size.height) / 2)
    left = round((width - size.width) / 2)
    resized = image.resize((width, height), Image.Resampling.LANCZOS)
    return resized.crop((left, top, left + size.width, top + size.height))
