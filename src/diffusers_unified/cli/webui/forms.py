"""What a visitor asks for: the page's fields, the input images, and the strokes of the brush."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from ...engine.arguments import real_number
from .. import options
from .storage import StoredImage

MAX_STEPS = 1000
MAX_CHARACTERS = 100_000
MAX_INPUTS = 16
MAX_BRUSH_POINTS = 20_000


@dataclass(frozen=True)
class Settings:
    """None means the model's default."""

    width: int | None
    height: int | None
    steps: int | None
    guidance: float | None
    strength: float
    seed: int


@dataclass(frozen=True)
class Form:
    """The fields as they were filled in."""

    text: str
    think: bool = False
    interleave: bool = False
    adapters: Sequence[str] = ()
    strength: float = 1.0
    size: str = ""
    steps: str = ""
    guidance: str = ""
    seed: str = ""

    @property
    def characters(self) -> int:
        return sum(len(str(value)) for value in vars(self).values())

    def read(self) -> Settings:
        """An empty seed becomes a new one."""
        if not self.text.strip():
            raise ValueError("The text box is empty. Write something first.")
        if self.characters > MAX_CHARACTERS:
            raise ValueError(f"The page takes at most {MAX_CHARACTERS:,} characters at a time. Shorten the text.")
        width, height = options.read_field(options.size, self.size, "Size") or (None, None)
        steps = options.read_field(options.positive, self.steps, "Steps")
        if steps and steps > MAX_STEPS:
            raise ValueError(f"The page generates with at most {MAX_STEPS} steps. Ask for fewer.")
        guidance = options.read_field(options.number, self.guidance, "Guidance")
        strength = real_number(self.strength, "Strength")
        seed = options.read_field(options.seed, self.seed, "Seed")
        return Settings(width, height, steps, guidance, strength, secrets.randbelow(2**32) if seed is None else seed)


@dataclass(frozen=True)
class Stroke:
    """In the pixels of the image that it is painted on."""

    width: float
    points: tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Inputs:
    images: tuple[StoredImage, ...] = ()
    strokes: tuple[Stroke, ...] = ()  # on the first image

    @property
    def files(self) -> list[Path]:
        return [image.file for image in self.images]

    @property
    def point_count(self) -> int:
        return sum(len(stroke.points) for stroke in self.strokes)

    def with_image(self, image: StoredImage) -> "Inputs":
        if len(self.images) == MAX_INPUTS:
            raise ValueError(f"There is no room for {image.file.name}: the page takes {MAX_INPUTS} input images.")
        return Inputs((*self.images, image), self.strokes)

    def without_image(self, image_id: str) -> "Inputs":
        images = tuple(image for image in self.images if image.id != image_id)
        return Inputs(images, self.strokes if images[:1] == self.images[:1] else ())

    def with_stroke(self, width: float, points: Sequence[Sequence[float]]) -> "Inputs":
        if self.point_count + len(points) > MAX_BRUSH_POINTS:
            raise ValueError(f"A mask has at most {MAX_BRUSH_POINTS:,} points. Undo a stroke, and use a wider brush.")
        reach = 2 * max(self.images[0].width, self.images[0].height)
        checked = tuple((_within(x, reach), _within(y, reach)) for x, y in points)
        stroke = Stroke(real_number(width, "The brush's width", 0, reach), checked)
        return Inputs(self.images, (*self.strokes, stroke))

    def mask(self) -> Image.Image | None:
        """White where the brush has been."""
        if not self.strokes:
            return None
        mask = Image.new("L", (self.images[0].width, self.images[0].height))
        canvas = ImageDraw.Draw(mask)
        for stroke in self.strokes:
            canvas.line(stroke.points, 255, round(stroke.width))
            for point in stroke.points:
                canvas.circle(point, stroke.width / 2, 255)
        return mask


def _within(coordinate: float, reach: float) -> float:
    """A stroke may run far off the image."""
    return min(max(real_number(coordinate, "A point of the brush"), -reach), reach)
