"""What a family must say about the image that is being denoised."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from ..layers.attention import Run


@dataclass(frozen=True)
class NoisyTokens:
    """Images of one size, as the transformer's layers take them at one step."""

    hidden: Tensor  # (images, tokens, hidden size)
    offsets: Tensor  # (tokens, axes) on the CPU, relative to the end of the prefix
    runs: tuple[Run, ...]  # which of the tokens see each other


class DiffusionHead(ABC):
    """The way into the transformer's layers and out again. Latents are (images, channels, height, width), in float32.

    The noise level `sigma` runs from 1 for pure noise to 0 for the clean image.
    """

    def noise_scale(self, latents: Tensor) -> float:
        """The deviation of the noise that the model expects in latents of this size."""
        return 1.0

    def with_guidance_scale(self, scale: float) -> "DiffusionHead":
        """For a model that is told the scale, which a callback may change between steps."""
        return self

    @abstractmethod
    def embed(self, latents: Tensor, sigma: float, next_sigma: float) -> NoisyTokens: ...

    @abstractmethod
    def predict(self, hidden: Tensor, latents: Tensor, sigma: float) -> Tensor:
        """The velocity, d latents / d sigma, as (branches, *latents.shape).

        `hidden` is the last layer's output, (branches * images, tokens, hidden size), a guidance branch at a time.
        """

    def to_pixels(self, latents: Tensor) -> Tensor:
        """(images, 3, height, width), nominally in [-1, 1]"""
        return latents
