"""What a family must say about the picture being denoised."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .prefix import ModelRunner, Prefix
from .template import Size


@dataclass(frozen=True)
class DiffusionHead(ABC):
    """The way from noise to pixels, for pictures of one size. Latents are (n, channels, height, width), in float32."""

    runner: ModelRunner
    size: Size

    def from_noise(self, noise: Tensor) -> Tensor:
        """The starting latents, from standard normal noise."""
        return noise

    @abstractmethod
    def velocities(self, latents: Tensor, sigma: float, next_sigma: float, prefixes: Sequence[Prefix]) -> Tensor:
        """d latents / d sigma, as (branches, *latents.shape), from one pass. `prefixes` lists a branch at a time."""

    def to_pixels(self, latents: Tensor) -> Tensor:
        """(n, 3, height, width), nominally in [-1, 1]"""
        return latents
