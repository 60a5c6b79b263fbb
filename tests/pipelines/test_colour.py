"""Colour profiles and HEIC, wherever an image comes in."""

import io
import itertools
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from diffusers_unified.engine import image_input
from diffusers_unified.engine.image_input import load_image
from diffusers_unified.engine.masks import load_masks
from diffusers_unified.training import listing
from diffusers_unified.training.folders import FolderReader
from diffusers_unified.training.images import EmbeddedImage, read_image, read_mask
from tests import tiny
from tests.marks import small_images

pytestmark = small_images


def fixed_point(*numbers):
    return b"".join(struct.pack(">i", round(65536 * number)) for number in numbers)


def icc_profile(kind, tags):
    """A version 2 profile. `kind` is its class, its colour space and its connection space."""
    white = fixed_point(0.9642, 1.0, 0.8249)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + white} | tags
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, tag in tags.items():
        table += name + struct.pack(">II", start + len(data), len(tag))
        data += tag + bytes(-len(tag) % 4)
    header = struct.pack(">I4xI12s12x4s28x12s48x", start + len(data), 0x02100000, kind, b"acsp", white)
    return header + table + data


def curve(gamma):
    return b"curv" + struct.pack(">4xIH", 1, round(256 * gamma))


def rgb_profile(gamma, *primaries):
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + fixed_point(*primary)
        tags[channel + b"TRC"] = curve(gamma)
    return icc_profile(b"mntrRGB XYZ ", tags)


def cmyk_profile():
    """Inks that are duller than the ideal ones, as a table from each mix of full inks to Lab."""
    corners = b""
    for c, m, y, k in itertools.product((0, 1), repeat=4):
        lightness = 255 * (1 - 0.45 * c) * (1 - 0.5 * m) * (1 - 0.1 * y) * (1 - k)
        a, b = (1 - k) * (-37 * c + 70 * m - 5 * y), (1 - k) * (-50 * c - 3 * m + 85 * y)
        corners += bytes([round(lightness), 128 + a, 128 + b])
    ramp, identity = bytes(range(256)), fixed_point(1, 0, 0, 0, 1, 0, 0, 0, 1)
    table = b"mft1" + struct.pack(">4x3Bx", 4, 3, 2) + identity + 4 * ramp + corners + 3 * ramp
    return icc_profile(b"prtrCMYKLab ", {b"A2B0": table, b"A2B1": table})


PROFILES = {
    "display-p3": rgb_profile(2.2, (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)),
    "adobe-rgb": rgb_profile(2.2, (0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)),
    "cmyk": cmyk_profile(),
}


LINEAR_GREY = icc_profile(b"mntrGRAYXYZ ", {b"kTRC": curve(1.0)})
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def tagged(image, profile):
    image.info["icc_profile"] = profile
    return image


def as_a_viewer_shows_it(image):
    profile = io.BytesIO(image.info["icc_profile"])
    return np.asarray(ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB"))


@pytest.mark.parametrize("space", PROFILES)
def test_a_profile_is_applied_once_for_calls_and_training(space, tmp_path):
    file = tmp_path / "photo.jpg"
    tiny.photo().convert("CMYK" if space == "cmyk" else "RGB").save(file, icc_profile=PROFILES[space])
    with Image.open(file) as opened:
        expected = as_a_viewer_shows_it(opened)
        assert np.abs(expected.astype(int) - np.asarray(opened.convert("RGB"))).max() > 10
        np.testing.assert_array_equal(load_image(opened), expected)
        assert opened.info["icc_profile"] == PROFILES[space]
    load_image(file).save(tmp_path / "again.png")
    embedded = EmbeddedImage("table", "photo", 1, file.read_bytes)
    for image in (load_image(tmp_path / "again.png"), read_image(file), read_image(embedded)):
        np.testing.assert_array_equal(image, expected)


def test_the_model_sees_the_converted_colours(sensenova):
    photo = tagged(tiny.photo(), PROFILES["display-p3"])
    tiny.assert_same(tiny.draw(sensenova, image=photo), tiny.draw(sensenova, image=as_a_viewer_shows_it(photo)))


def test_known_colours_transparency_and_grey():
    """Half of the light is 188 in sRGB, and Display P3 holds sRGB's red at about (234, 51, 35)."""
    assert load_image(tagged(Image.new("L", (1, 1), 128), LINEAR_GREY)).getpixel((0, 0)) == (188, 188, 188)
    assert load_image(tagged(Image.new("I;16", (1, 1), 128 * 257), LINEAR_GREY)).getpixel((0, 0)) == (188, 188, 188)
    image = tagged(Image.new("RGBA", (2, 1)), PROFILES["display-p3"])
    image.putpixel((0, 0), (234, 54, 40, 255))
    for source in (image, tagged(image.quantize(), PROFILES["display-p3"])):
        np.testing.assert_allclose(np.asarray(load_image(source))[0], [(255, 0, 0), (255, 255, 255)], atol=8)


def test_srgb_and_masks_keep_their_exact_values():
    np.testing.assert_array_equal(load_image(tagged(tiny.photo(), SRGB)), tiny.photo())
    mask = tagged(Image.linear_gradient("L"), LINEAR_GREY)
    for read in (load_masks(mask, 1)[0], read_mask(mask)):
        np.testing.assert_array_equal(read, mask)


@pytest.mark.parametrize("profile", [b"damaged", PROFILES["display-p3"][:200], PROFILES["cmyk"]], ids=len)
def test_a_profile_that_cannot_be_used_gets_a_warning(profile):
    with pytest.warns(UserWarning, match="colour profile of an input image is not used"):
        np.testing.assert_array_equal(load_image(tagged(tiny.photo(), profile)), tiny.photo())


def test_a_cameras_adobe_rgb_without_a_profile_gets_a_warning(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: "R03"}}
    tiny.photo().save(tmp_path / "_DSC0001.JPG", exif=exif)
    with pytest.warns(UserWarning, match="_DSC0001.JPG is in Adobe RGB"):
        load_image(tmp_path / "_DSC0001.JPG")


@pytest.fixture
def heif():
    return pytest.importorskip("pillow_heif")


def test_heic_gives_its_main_image_upright_and_in_srgb(heif, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photos = heif.from_pillow(tiny.photo(64, 64, seed=1))
    main = photos.add_from_pillow(tagged(tiny.photo(96, 64), PROFILES["display-p3"]))
    main.info["exif"] = exif.tobytes()
    photos.save(file := tmp_path / "IMG_0001.HEIC", primary_index=1)
    expected = as_a_viewer_shows_it(heif.open_heif(file).to_pillow())
    assert expected.shape == (96, 64, 3)
    for image in (load_image(file), read_image(EmbeddedImage("table", "photo", 1, file.read_bytes))):
        np.testing.assert_array_equal(image, expected)
    assert load_masks(file, 1)[0].size == (64, 96)


def test_heic_is_trained_on_once_and_without_its_library_the_fix_is_named(heif, tmp_path, monkeypatch):
    for name in ("a.HEIC", "b.HEIC"):
        heif.from_pillow(tiny.photo(64, 64)).save(tmp_path / name)
    tiny.photo().save(tmp_path / "b.jpg")
    survey = FolderReader(tmp_path, default_caption="a fox").read()
    assert [record.image.name for record in survey.records] == ["a.HEIC", "b.jpg"]
    assert "Not used: 1 HEIC image(s)" in str(survey)

    for module in (image_input, listing):
        monkeypatch.setattr(module, "reads_heif", lambda: False)
    Image.init()
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    assert "pip install pillow-heif" in str(FolderReader(tmp_path, default_caption="a fox").read())
    with pytest.raises(ValueError, match="pip install pillow-heif"):
        load_image(tmp_path / "a.HEIC")
