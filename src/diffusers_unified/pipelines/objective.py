"""What a family must say about its training: the mirror image of its `Canvas`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from .layout import Branch, Layout, Size
from .prefix import Block, Runner
from .request import Request
from .sizes import size_with_area

# (what is computed, of which picture, how) -> the tensors, perhaps from a cache
Remember = Callable[[str, Image.Image, Callable[[], Sequence[Tensor]]], Sequence[Tensor]]


def afresh(kind: str, image: Image.Image, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    return compute()


@dataclass(frozen=True)
class Objective(ABC):
    """Latents are (n, channels, height, width) in float32, and `sigma` is (n,)."""

    pipeline: Any
    runner: Runner
    remember: Remember = afresh

    def layout(self, request: Request) -> Layout:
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
    def embed(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> list[list[Block]]:
        """For each picture, what follows its prefix. The last block is the noisy picture."""

    @abstractmethod
    def errors(self, hidden: Tensor, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        """The prediction less its target. `hidden` is (n, tokens, hidden size), for the last blocks."""
