"""What a family must say about its training: the mirror image of its `DiffusionHead`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor

from ..engine.guidance import Branch
from ..engine.prefix import ImageTokens
from ..engine.request import Request
from ..engine.runner import ModelRunner
from ..engine.sizes import Size, size_with_area

# (what is computed, of which image, how) -> the tensors, perhaps from a cache
Memoize = Callable[[str, Image.Image, Callable[[], Sequence[Tensor]]], Sequence[Tensor]]


def recompute(kind: str, image: Image.Image, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    """The `Memoize` that keeps nothing."""
    return compute()


@dataclass(frozen=True)
class Objective(ABC):
    """Latents are (n, channels, height, width) in float32, and `sigma` is (n,)."""

    pipeline: DiffusionPipeline
    runner: ModelRunner
    cell_size: int
    memoize: Memoize = recompute

    @property
    def is_distilled(self) -> bool:
        return False

    def dropped_branch(self, request: Request) -> Branch:
        """The branch that guidance compares the prompt with, by default."""
        return Branch.UNCONDITIONAL

    def bucket(self, size: Size, resolution: int) -> Size:
        """The size to train an image at: about `resolution` squared, and as near its own shape as may be."""
        return size_with_area(resolution, size.height / size.width, self.cell_size)

    @abstractmethod
    def encode(self, image: Image.Image) -> Tensor:
        """The clean latents of one image."""

    @abstractmethod
    def embed(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> list[list[ImageTokens]]:
        """For each image, what follows its prefix. The last entry is the noisy image."""

    @abstractmethod
    def errors(self, hidden: Tensor, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        """The prediction less its target. `hidden` is (n, tokens, hidden size), for the noisy images."""
