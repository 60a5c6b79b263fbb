"""The standard normal noise that images start from."""

from typing import NamedTuple

import torch
from torch import Tensor

from .sizes import Size


class LatentFormat(NamedTuple):
    channels: int
    downscale: int  # the pixels a side that one position of the latents covers


class Noise:
    """Hands out the rows of the caller's `latents` in order, or else samples fresh noise."""

    def __init__(self, latents: Tensor | None, format: LatentFormat) -> None:
        if latents is not None and not (isinstance(latents, Tensor) and latents.ndim == 4):
            raise ValueError(f"`latents` must be a tensor of shape (images, {format.channels}, height, width).")
        self.latents: Tensor | None = latents
        self.channels = format.channels
        self.downscale = format.downscale
        self._taken = 0

    @property
    def size(self) -> Size | None:
        """The size that the caller's latents stand for."""
        if self.latents is None:
            return None
        rows, columns = self.latents.shape[2:]
        return Size(rows * self.downscale, columns * self.downscale)

    def check(self, size: Size, image_count: int | None) -> None:
        """Without an `image_count`, the caller's latents may have any number of rows."""
        if self.latents is None:
            return
        if image_count is None:
            image_count = len(self.latents)
        expected = (image_count, *self._shape(size))
        if self.latents.shape != expected:
            raise ValueError(f"`latents` has the shape {tuple(self.latents.shape)}, but this call needs {expected}.")

    def take(self, size: Size, generator: torch.Generator | None) -> Tensor:
        """In float32 and on the generator's device, so that a seed gives the same noise for any model and device."""
        if self.latents is None:
            device = "cpu" if generator is None else generator.device
            return torch.randn(self._shape(size), generator=generator, device=device, dtype=torch.float32)
        if self._taken == len(self.latents):
            raise ValueError(f"`latents` has {self._taken} row(s), but the model asked for more images. Give more.")
        self._taken += 1
        return self.latents[self._taken - 1].to(torch.float32, copy=True)

    def _shape(self, size: Size) -> tuple[int, int, int]:
        return self.channels, size.height // self.downscale, size.width // self.downscale
