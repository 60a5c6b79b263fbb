"""The standard normal noise that pictures start from."""

from typing import NamedTuple

import torch
from torch import Tensor

from .sizes import Size


class LatentFormat(NamedTuple):
    channels: int
    downscale: int  # the pixels a side that one position of the latents covers


class Noise:
    """Hands out the rows of the caller's `latents` in order, or else draws fresh noise."""

    def __init__(self, latents: Tensor | None, format: LatentFormat) -> None:
        channels, downscale = format
        if latents is not None and not (isinstance(latents, Tensor) and latents.ndim == 4):
            raise ValueError(f"`latents` must be a tensor of shape (pictures, {channels}, height, width).")
        self.latents: Tensor | None = latents
        self.channels, self.downscale = channels, downscale
        self._taken = 0

    @property
    def size(self) -> Size | None:
        """The size that the caller's latents stand for."""
        return None if self.latents is None else Size(*(side * self.downscale for side in self.latents.shape[2:]))

    def check(self, size: Size, pictures: int | None) -> None:
        if self.latents is not None:
            expected = (len(self.latents) if pictures is None else pictures, *self._shape(size))
            if self.latents.shape != expected:
                raise ValueError(
                    f"`latents` has the shape {tuple(self.latents.shape)}, but this call needs {expected}."
                )

    def take(self, size: Size, generator: torch.Generator | None) -> Tensor:
        """In float32 and on the generator's device, so that a seed gives the same noise for any model and device."""
        if self.latents is None:
            device = "cpu" if generator is None else generator.device
            return torch.randn(self._shape(size), generator=generator, device=device, dtype=torch.float32)
        if self._taken == len(self.latents):
            raise ValueError(f"`latents` has {self._taken} row(s), but the model asked for more pictures. Give more.")
        self._taken += 1
        return self.latents[self._taken - 1].to(torch.float32, copy=True)

    def _shape(self, size: Size) -> tuple[int, int, int]:
        return self.channels, size.height // self.downscale, size.width // self.downscale
