"""The built-in model's world: one or two flat shapes on a plain background."""

import math
import random
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw

SIDE = 64
COLOURS = {
    "red": (225, 40, 45),
    "orange": (250, 140, 25),
    "yellow": (245, 220, 40),
    "green": (45, 170, 70),
    "cyan": (50, 205, 220),
    "blue": (40, 85, 225),
    "purple": (140, 55, 190),
    "pink": (250, 130, 190),
}
BACKGROUNDS = {"white": (248, 248, 248), "grey": (130, 130, 130), "black": (18, 18, 18)}
FORMS = ("circle", "square", "triangle", "diamond", "cross")
RADII = {"small": 9, "large": 15}
PLACES = {"left": (16, 32), "right": (48, 32), "top": (32, 16), "bottom": (32, 48), "middle": (32, 32)}
OPPOSITE = {"left": "right", "right": "left", "top": "bottom", "bottom": "top"}

# No training example has these: half of the pairs of colour and form, each in one place. The score is taken on them.
HELD_OUT = frozenset(
    (colour, form, list(PLACES)[(2 * row + column) % len(PLACES)])
    for row, colour in enumerate(COLOURS)
    for column, form in enumerate(FORMS)
    if (row + column) % 2
)


@dataclass(frozen=True)
class Shape:
    colour: str
    form: str
    size: str
    place: str

    @property
    def held_out(self) -> bool:
        return (self.colour, self.form, self.place) in HELD_OUT


@dataclass(frozen=True)
class Scene:
    shapes: tuple[Shape, ...]  # left before right, top before bottom
    background: str

    @classmethod
    def of(cls, shapes: list[Shape], background: str) -> "Scene":
        return cls(tuple(sorted(shapes, key=lambda shape: list(PLACES).index(shape.place))), background)

    @property
    def held_out(self) -> bool:
        return any(shape.held_out for shape in self.shapes)


@dataclass(frozen=True)
class Frame:
    """The size of an image. With a `spread` of 0 the square scene lies at its centre; with 1 the places move apart."""

    width: int = SIDE
    height: int = SIDE
    spread: float = 0.0

    def centre(self, place: str) -> tuple[float, float]:
        x, y = PLACES[place]
        return self._along(x, self.width), self._along(y, self.height)

    def holds(self, shape: Shape) -> bool:
        x, y = self.centre(shape.place)
        return min(x, y, self.width - x, self.height - y) >= RADII[shape.size]

    def _along(self, coordinate: int, side: int) -> float:
        return side / 2 + (coordinate - SIDE / 2) * (1 + self.spread * (side / SIDE - 1))


SQUARE = Frame()


def random_shape(rng: random.Random, place: str) -> Shape:
    return Shape(rng.choice(list(COLOURS)), rng.choice(FORMS), rng.choice(list(RADII)), place)


def random_scene(rng: random.Random, single_share: float = 0.6) -> Scene:
    if rng.random() < single_share:
        places = [rng.choice([*PLACES, "middle"])]
    else:
        places = rng.choice([["left", "right"], ["top", "bottom"]])
    return Scene.of([random_shape(rng, place) for place in places], rng.choice(list(BACKGROUNDS)))


def random_frame(rng: random.Random, scene: Scene) -> Frame:
    """One that is not square, and cuts no shape off."""
    while True:
        side = rng.choice([48, 56, 72, 80, 85, 96, 114, 128])
        width, height = rng.choice([(side, SIDE), (SIDE, side)])
        frame = Frame(width, height, spread=rng.choice([0.0, 1.0, rng.random()]))
        if all(frame.holds(shape) for shape in scene.shapes):
            return frame


def render(scene: Scene, frame: Frame = SQUARE) -> np.ndarray:
    """(height, width, 3) float32 in [0, 1]"""
    pixels = np.full((frame.height, frame.width, 3), BACKGROUNDS[scene.background], dtype=np.float32)
    for shape in scene.shapes:
        cover = coverage(shape.form, shape.size, shape.place, frame)[..., None]
        pixels += cover * (np.array(COLOURS[shape.colour], dtype=np.float32) - pixels)
    return pixels / 255


def picture(scene: Scene, frame: Frame = SQUARE) -> Image.Image:
    return Image.fromarray((render(scene, frame) * 255).round().astype(np.uint8))


@lru_cache(maxsize=1024)
def coverage(form: str, size: str, place: str, frame: Frame = SQUARE) -> np.ndarray:
    """The share of each pixel that a shape covers."""
    zoom = 8
    (x, y), radius = frame.centre(place), RADII[size]
    mask = Image.new("L", (frame.width * zoom, frame.height * zoom))
    outline = [((x + radius * dx) * zoom - 0.5, (y + radius * dy) * zoom - 0.5) for dx, dy in _outline(form)]
    ImageDraw.Draw(mask).polygon(outline, fill=255)
    return np.asarray(mask.reduce(zoom), dtype=np.float32) / 255


def _outline(form: str) -> list[tuple[float, float]]:
    if form == "circle":
        return [(0.96 * math.cos(step * math.pi / 32), 0.96 * math.sin(step * math.pi / 32)) for step in range(64)]
    if form == "triangle":
        return [(0, -0.9), (1, 0.87), (-1, 0.87)]
    quarter = {"square": [(0.88, 0.88)], "diamond": [(1, 0)], "cross": [(1, -1 / 3), (1, 1 / 3), (1 / 3, 1 / 3)]}[form]
    corners = [complex(*corner) * 1j**turn for turn in range(4) for corner in quarter]
    return [(corner.real, corner.imag) for corner in corners]
