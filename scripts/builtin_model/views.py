"""Input images as the model gets them: scaled to a square, whatever their frame."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diffusers_unified import SenseNovaU1Model
from diffusers_unified.engine.prefix import ImageTokens

from .scenes import RADII, SIDE, SQUARE, Frame, Scene, Shape, picture, random_frame

_NOT_SQUARE_SHARE = 0.25


@dataclass(frozen=True)
class View:
    scene: Scene
    frame: Frame = SQUARE

    def pixels(self) -> np.ndarray:
        image = picture(self.scene, self.frame).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        return np.asarray(image, dtype=np.float32) / 255

    def cells(self, shape: Shape, cell: int) -> Tensor:
        """A mask of the tokens whose centres are in the shape's bounding box."""
        centres = (np.arange(SIDE // cell) + 0.5) * cell / SIDE
        x, y = self.frame.centre(shape.place)
        across = np.abs(centres * self.frame.width - x) < RADII[shape.size]
        down = np.abs(centres * self.frame.height - y) < RADII[shape.size]
        return torch.from_numpy(np.outer(down, across).flatten())


def random_view(rng: random.Random, scene: Scene) -> View:
    return View(scene, random_frame(rng, scene) if rng.random() < _NOT_SQUARE_SHARE else SQUARE)


def embed_views(model: SenseNovaU1Model, views: list[View]) -> list[ImageTokens]:
    pixels = torch.from_numpy(np.stack([view.pixels() for view in views])).permute(0, 3, 1, 2)
    # A little noise and tint, so that the model also reads its own pictures and compressed ones.
    strength = 0.04 * torch.rand(len(views), 1, 1, 1)
    grids = model.embed_image(pixels + strength * (torch.randn_like(pixels) + torch.randn(len(views), 3, 1, 1)))
    offsets = model.grid_offsets(*grids.shape[1:3])
    return [ImageTokens(grid, offsets) for grid in grids.flatten(1, 2)]
