"""Convert an image from its colour profile to sRGB, in which the models were trained and their results are shown."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms

from .arguments import warn

_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # by a profile's colour space
_SRGB_PRIMARIES = (1, 2)  # in a HEIC file without a profile: BT.709, and unspecified
_ADOBE_RGB_INDEX = "R03"  # in EXIF
_LEVELS = (0, 32, 96, 160, 224, 255)


def to_srgb(image: Image.Image, name: str) -> Image.Image:
    """For an 8-bit image. The result has no profile, so it is never converted twice. Transparency stays."""
    profile = image.info.get("icc_profile")
    if not profile:
        _warn_of_other_primaries(image, name)
        return image
    try:
        transform = _transform(profile, image.mode)
    except (OSError, ValueError, TypeError, ImageCms.PyCMSError) as error:
        warn(f"The colour profile of {name} is not used ({error}), so its colours may be off. Save it as sRGB.")
        transform = None

    if transform is None or _changes_nothing(transform):
        converted = image.copy()
    else:
        colours = image.convert("RGBA") if image.has_transparency_data else image
        converted = transform.apply(colours.convert(transform.input_mode))
        if image.has_transparency_data:
            converted.putalpha(colours.getchannel("A"))
    converted.info.pop("icc_profile", None)
    return converted


def _transform(profile: bytes, image_mode: str) -> ImageCms.ImageCmsTransform | None:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    space = source.profile.xcolor_space
    if image_mode == "LAB":  # it needs no profile
        return None
    mode = _MODES.get(space)
    is_grey = Image.getmodebase(image_mode) == "L"
    fits = mode == "CMYK" if image_mode == "CMYK" else mode == "RGB" or (mode == "L" and is_grey)
    if mode is None or not fits:  # Image.convert changes the mode, and keeps the old profile
        raise ValueError(f"it is for {space.strip()}, and the image is {image_mode}")
    return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """sRGB has many profiles under many names, and converting between two of them would only add rounding."""
    if transform.input_mode != "RGB":
        return False
    probe = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), axis=-1).reshape(1, -1, 3)
    converted = np.asarray(transform.apply(Image.fromarray(probe.astype(np.uint8))))
    return bool(np.abs(converted - probe).max() <= 1)


def _warn_of_other_primaries(image: Image.Image, name: str) -> None:
    coding = image.info.get("nclx_profile")
    if coding and coding.get("color_primaries", 1) not in _SRGB_PRIMARIES:
        warn(f"{name} has wide-gamut or HDR colours but no profile, so its colours may be off. Save it as sRGB.")
    elif _is_marked_as_adobe_rgb(image):
        warn(f"{name} is in Adobe RGB but has no profile, so its colours will be dull. Save it as sRGB.")


def _is_marked_as_adobe_rgb(image: Image.Image) -> bool:
    """A camera embeds no profile for it."""
    with suppress(Exception):  # PIL raises all kinds for EXIF data that is absent or damaged
        interoperability = image.getexif().get_ifd(ExifTags.IFD.Interop)
        return bool(interoperability.get(ExifTags.Interop.InteropIndex) == _ADOBE_RGB_INDEX)
    return False
