"""The one way in for pictures: whatever users hold becomes an upright 8-bit RGB image."""

import io
import os
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from .arguments import warn
from .limits import MAX_INPUT_PIXELS
from .sizes import Size

MAX_ASPECT_RATIO = 200
_MAX_DOWNLOAD_BYTES = 256 * 2**20


class _TooLarge(Exception):
    pass


def as_image_list(images: Any) -> list[Any]:
    """The entries of an `image` argument."""
    is_batch = isinstance(images, np.ndarray | torch.Tensor) and images.ndim == 4
    if is_batch or isinstance(images, list | tuple):
        return list(images)
    return [] if images is None else [images]


def load_image(source: Any, composite: bool = True) -> Image.Image:
    """Never alters `source`. Transparency is put on white, or with `composite=False` ignored."""
    name = f"{os.fspath(source):.200}" if isinstance(source, str | os.PathLike) else None
    name = name or getattr(source, "filename", None) or "An input image"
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
        raise ValueError(f"{name} cannot be read as an image ({reason}). Save it again as PNG or JPEG.") from error
    if min(image.size) == 0 or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"{name} is {image.width} x {image.height}, but the aspect ratio may be at most {MAX_ASPECT_RATIO}:1. "
            "Crop or pad it."
        )
    return _to_rgb(image, composite)


def to_tensor(image: Image.Image) -> torch.Tensor:
    """(3, height, width) in [0, 1], on the CPU"""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def _upright(source: Any) -> Image.Image:
    if isinstance(source, np.ndarray | torch.Tensor):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _first_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"An image is a path, a URL, a PIL image, an array or a tensor, not a {type(source).__name__}.")
    is_url = isinstance(source, str) and source.startswith(("http://", "https://", "data:"))
    with Image.open(_download(str(source)) if is_url else Path(os.path.expanduser(source))) as image:
        if image.format == "EPS":
            raise OSError("PostScript is a program, which is not run")
        return _first_frame(image)


def _first_frame(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_INPUT_PIXELS:  # known from the header, before any pixel is decoded
        raise _TooLarge
    if (frame := image.tell()) == 0:
        return ImageOps.exif_transpose(image) or image  # older Pillow's annotation allows None
    try:
        image.seek(0)
        return ImageOps.exif_transpose(image) or image
    finally:
        image.seek(frame)


def _download(url: str) -> io.BytesIO:
    with urllib.request.urlopen(url, timeout=30) as response:
        if len(data := response.read(_MAX_DOWNLOAD_BYTES + 1)) > _MAX_DOWNLOAD_BYTES:
            raise OSError(f"it is over the limit of {_MAX_DOWNLOAD_BYTES:,} bytes for a download")
        return io.BytesIO(data)


def _to_rgb(image: Image.Image, composite: bool) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # PIL would clip these to 8 bits
        grey = np.asarray(image, dtype=np.float32)
        # "I" and "F" state no range, so the values must show it.
        white = 65535 if image.mode.startswith("I;16") or grey.max() > 255 else 255
        white = 1 if image.mode == "F" and grey.max() <= 1 else white
        image = Image.fromarray((grey / white * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        if composite:
            white_sheet = Image.new("RGB", image.size, "white")
            white_sheet.paste(image, mask=image)
            return white_sheet
        if image.getchannel("A").getextrema()[0] != 255:
            warn("This model ignores transparency, and sees the colours under it. Put the image on a background first.")
    return image.convert("RGB")


def _from_array(source: np.ndarray | torch.Tensor) -> Image.Image:
    """Arrays have their channels last and tensors first, unless the shape allows only the other."""
    if isinstance(source, torch.Tensor):
        array = (source.float() if source.is_floating_point() else source).numpy(force=True)
    else:
        array = source
    if array.ndim == 3:
        first, last = (array.shape[axis] in (1, 3, 4) for axis in (0, 2))
        if first and (isinstance(source, torch.Tensor) or not last):
            array = array.transpose(1, 2, 0)
    if array.size == 0 or array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            f"An image has the shape {tuple(source.shape)}. Expected height, width and 1, 3 or 4 channels."
        )
    if array.shape[0] * array.shape[1] > MAX_INPUT_PIXELS:
        raise _TooLarge
    white = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
    if not 0 <= array.min() <= array.max() <= white:
        raise ValueError(
            f"An image of {array.dtype} has values from {array.min()} to {array.max()}. Scale it to [0, {white}]."
        )
    array = (array.astype(np.float32) * (255 / white)).round().astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def cover_and_crop(image: Image.Image, size: Size) -> Image.Image:
    if image.height / image.width < size.height / size.width:
        height, width = size.height, round(size.height / image.height * image.width)
    else:
        height, width = round(size.width / image.width * image.height), size.width
    top, left = round((height - size.height) / 2), round((width - size.width) / 2)
    return image.resize((width, height), Image.Resampling.LANCZOS).crop(
        (left, top, left + size.width, top + size.height)
    )
