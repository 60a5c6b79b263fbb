import random

import numpy as np
import pytest
import torch
from PIL import Image

from diffusers_unified.engine.image_input import as_image_list, cover_and_crop, load_image
from diffusers_unified.engine.sizes import Size
from diffusers_unified.pipelines.hunyuan_image_3.buckets import list_buckets, nearest_bucket
from diffusers_unified.pipelines.sensenova_u1.images import fit_area
from tests.marks import small_images
from tests.tiny import photo

pytestmark = small_images

PIXELS = np.array(photo(6, 5))


@pytest.mark.parametrize("opened", [False, True])
def test_exif_rotation(tmp_path, opened):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=exif)
    source = Image.open(tmp_path / "a.png") if opened else tmp_path / "a.png"
    np.testing.assert_array_equal(load_image(source), np.rot90(PIXELS, -1))
    if opened:
        assert (source.size, source.getexif()[0x0112]) == ((6, 5), 6)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_transparency_goes_on_white(mode):
    image = Image.new(mode, (2, 2))
    if mode in ("P", "RGB"):
        image.info["transparency"] = image.getpixel((0, 0))
    assert load_image(image).getpixel((0, 0)) == (255, 255, 255)
    assert image.mode == mode
    with pytest.warns(UserWarning, match="ignores transparency"):
        assert load_image(image, composite=False).getpixel((0, 0)) == (0, 0, 0)


@pytest.mark.parametrize("file", ["a.png", "a.tiff"])
def test_16_bit_grey_is_rescaled(tmp_path, file):
    Image.fromarray((np.arange(256, dtype=np.uint16) * 257).reshape(16, 16)).save(tmp_path / file)
    assert np.array(load_image(tmp_path / file))[..., 0].flatten().tolist() == list(range(256))


@pytest.mark.parametrize(
    ("mode", "colour", "rgb"),
    [("CMYK", (0, 255, 255, 0), (255, 0, 0)), ("L", 9, (9, 9, 9)), ("1", 1, (255,) * 3), ("F", 0.2, (51,) * 3)],
)
def test_other_modes(mode, colour, rgb):
    assert load_image(Image.new(mode, (2, 2), colour)).getpixel((0, 0)) == rgb


@pytest.mark.parametrize("file", ["a.gif", "a.webp"])
def test_an_animation_gives_its_first_frame(tmp_path, file):
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    red.save(tmp_path / file, save_all=True, append_images=[blue], lossless=True)
    assert load_image(tmp_path / file).getpixel((0, 0)) == (255, 0, 0)
    with Image.open(tmp_path / file) as opened:
        opened.seek(1)
        assert load_image(opened).getpixel((0, 0)) == (255, 0, 0)
        assert opened.tell() == 1


CHANNELS_FIRST = torch.from_numpy(PIXELS).permute(2, 0, 1)


@pytest.mark.parametrize(
    "source", [PIXELS, PIXELS / 255, PIXELS[None], CHANNELS_FIRST, CHANNELS_FIRST[None] / 255, (PIXELS,)], ids=type
)
def test_arrays_and_tensors(source):
    (only,) = as_image_list(source)
    np.testing.assert_array_equal(load_image(only), PIXELS)


def test_a_url(hub, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    hub.publish("some/pictures", tmp_path)
    np.testing.assert_array_equal(load_image(f"{hub.url}/some/pictures/resolve/main/a.png"), PIXELS)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (PIXELS / 127.5 - 1, r"Scale it to \[0, 1\]"),
        (np.zeros((5, 5, 5)), "shape"),
        (7, "not a int"),
        (Image.new("RGB", (201, 1)), "at most 200:1"),
        ("nowhere.png", "nowhere.png does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_sources(source, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        load_image(source)


@pytest.mark.parametrize("opened", [False, True])
def test_a_truncated_file_is_named(tmp_path, opened):
    path = tmp_path / "holiday.jpg"
    photo(200, 200).save(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match=r"holiday\.jpg cannot be read"):
        load_image(Image.open(path) if opened else path)


def test_any_size_fits_the_grid_and_the_budget():
    rng = random.Random(0)
    for _ in range(500):
        size = Size(rng.randint(40, 8000), rng.randint(40, 8000))
        height, width = fit_area(size, 32, 512**2, 2048**2)
        assert height % 32 == width % 32 == 0
        assert 512**2 <= height * width <= 2048**2


def test_hunyuans_buckets():
    buckets = list_buckets(1024, with_later=True)
    expected = {0: (512, 2048), 8: (512, 1536), 9: (576, 1472), 16: (1024, 1024), 32: (2048, 512), 36: (720, 1280)}
    assert {index: buckets[index] for index in expected} == expected
    assert [nearest_bucket(buckets, size) for size in buckets] == list(range(37))


def test_cropping_keeps_the_middle():
    image = Image.new("RGB", (90, 30), "red")
    image.paste("blue", (25, 0, 65, 30))
    assert cover_and_crop(image, Size(16, 16)).getcolors() == [(256, (0, 0, 255))]
