"""What a family must say about its training: the mirror image of its `DiffusionHead`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from ..engine.prefix import ImageTokens, ModelRunner
from ..engine.request import Request
from ..engine.sizes import size_with_area
from ..engine.template import Branch, PromptTemplate, Size

# (what is computed, of which picture, how) -> the tensors, perhaps from a cache
Memoize = Callable[[str, Image.Image, Callable[[], Sequence[Tensor]]], Sequence[Tensor]]


def recompute(kind: str, image: Image.Image, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    return compute()


@dataclass(frozen=True)
class Objective(ABC):
    """Latents are (n, channels, height, width) in float32, and `sigma` is (n,)."""

    pipeline: Any
    runner: ModelRunner
    memoize: Memoize = recompute

    def layout(self, request: Request) -> PromptTemplate:
        return self.pipeline._layout(self.runner, request)

    @property
    def is_distilled(self) -> bool:
        return False

    def dropped_branch(self, request: Request) -> Branch:
        """The branch that guidance compares the prompt with, by default."""
        return Branch.UNCONDITIONAL

    def bucket(self, size: Size, resolution: int) -> Size:
        """The size to train a picture at: about `resolution` squared, and as near its own shape as may be."""
        return size_with_area(resolution, size.height / size.width, self.pipeline._cell_size)

    @abstractmethod
    def encode(self, image: Image.Image) -> Tensor:
        """The clean latents of one picture."""

    @abstractmethod
    def embed(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> list[list[ImageTokens]]:
        """For each picture, what follows its prefix. The last block is the noisy picture."""

    @abstractmethod
    def errors(self, hidden: Tensor, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        """The prediction less its target. `hidden` is (n, tokens, hidden size), for the last blocks."""
