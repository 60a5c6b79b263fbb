"""The input of one pass over a unified model's layers."""

from dataclasses import dataclass, field
from enum import StrEnum

from torch import Tensor

from .attention import Attention

ALL_LAYERS = slice(None)


class Stage(StrEnum):
    """The two parts of a call. They may need different weights, so a pass belongs to one of them."""

    TEXT = "text"  # prefill and decoding, with the input images
    DENOISING = "denoising"


@dataclass(frozen=True, eq=False)
class ImageTokens:
    """Tokens that are already embedded and all see each other. They are equal only to themselves."""

    embeddings: Tensor  # (tokens, hidden size)
    offsets: Tensor  # (tokens, axes) on the CPU, relative to the position where the image starts


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens of any number of sequences, packed one after another with no padding.

    Attributes:
        hidden: (tokens, hidden size), the input of the first of `layers`.
        positions: (tokens, axes), for the rotary embedding.
        attention: Knows which tokens belong to which sequence, and holds their KV caches.
        stage: Whether the tokens are a prompt or an image that is being denoised.
        output_rows: If set, only these tokens are returned, and the last feed-forward network runs on them alone.
        layers: The layers to run. The step cache runs the first one on its own.
    """

    hidden: Tensor
    positions: Tensor
    attention: Attention
    stage: Stage
    output_rows: Tensor | None = None
    layers: slice = field(default_factory=lambda: ALL_LAYERS)  # Python 3.11 takes a slice for a mutable default

    @property
    def output_length(self) -> int:
        return len(self.hidden if self.output_rows is None else self.output_rows)
