"""Read a scene back from its pixels, with no learned part."""

from itertools import product

import numpy as np
from PIL import Image

from .scenes import BACKGROUNDS, COLOURS, FORMS, PLACES, RADII, SIDE, Scene, Shape, coverage, render

_WRONG_PIXEL = 0.15  # the difference, in any channel, from which a pixel counts as wrong
_WRONG_SHARE = 0.2  # of the shapes' area, over the whole picture
_OUTLINES = {place: list(product(FORMS, RADII, [place])) for place in PLACES}
_ARRANGEMENTS = [
    *((outline,) for place in PLACES for outline in _OUTLINES[place]),
    *product(_OUTLINES["left"], _OUTLINES["right"]),
    *product(_OUTLINES["top"], _OUTLINES["bottom"]),
]


def read_scene(image: Image.Image) -> Scene | None:
    """The scene that fits best, or None if the picture is not a clean rendering of any."""
    if image.size != (SIDE, SIDE):
        return None
    pixels = np.asarray(image.convert("RGB"), dtype=np.float32) / 255
    background = _nearest(BACKGROUNDS, np.median(pixels, axis=(0, 1)))
    covered = np.abs(pixels - np.array(BACKGROUNDS[background]) / 255).max(axis=-1) > _WRONG_PIXEL
    outlines = min(_ARRANGEMENTS, key=lambda own: np.abs(sum(coverage(*o) for o in own) - covered).sum())
    shapes = [Shape(_nearest(COLOURS, pixels[coverage(*o) > 0.99].mean(axis=0)), *o) for o in outlines]
    scene = Scene.of(shapes, background)
    return scene if matches(image, scene, render(scene)) else None


def matches(image: Image.Image, scene: Scene, expected: np.ndarray) -> bool:
    """Whether the picture is a clean copy of `expected`, a rendering of the scene in any style."""
    pixels = np.asarray(image.convert("RGB"), dtype=np.float32) / 255
    wrong = (np.abs(pixels - expected).max(axis=-1) > _WRONG_PIXEL).sum()
    return bool(wrong <= _WRONG_SHARE * sum(coverage(s.form, s.size, s.place).sum() for s in scene.shapes))


def _nearest(palette: dict[str, tuple[int, int, int]], colour: np.ndarray) -> str:
    return min(palette, key=lambda name: np.square(np.array(palette[name]) / 255 - colour).sum())
