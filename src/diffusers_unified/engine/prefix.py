"""Sequences of tokens and images, and the KV caches that they leave."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain

import torch
from torch import Tensor

from ..layers.attention import KVCache, PackedAttention, Run, Segment
from ..layers.forward_batch import ForwardBatch, Stage
from ..layers.forward_batch import ImageTokens as ImageTokens
from ..models.unified import UnifiedModel

Item = int | ImageTokens  # a token id, or an image


def count_tokens(items: Sequence[Item]) -> int:
    return sum(len(item.embeddings) if isinstance(item, ImageTokens) else 1 for item in items)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


@dataclass(eq=False)
class Prefix:
    """A sequence that has been through the transformer."""

    items: list[Item] = field(default_factory=list)
    length: int = 0  # in tokens
    cache: KVCache = field(default_factory=KVCache)
    last_hidden: Tensor = field(default_factory=lambda: torch.empty(0, device="cpu"))
    reused_tokens: int = 0  # that came from the prefix cache

    def copy(self) -> "Prefix":
        return replace(self, items=list(self.items), cache=self.cache.copy())


def positions_after(model: UnifiedModel, prefix: Prefix, offsets: Tensor) -> Tensor:
    """The positions of an image that follows `prefix`."""
    start = model.position(len(prefix.items), prefix.length)
    return offsets + offsets.new_tensor(start)


class BatchBuilder:
    """Gathers what is appended to several prefixes into the tokens of one pass."""

    def __init__(self, model: UnifiedModel, device: torch.device) -> None:
        self.model = model
        self.device = device
        self.prefixes: list[Prefix] = []
        self.segments: list[Segment] = []
        self._parts: list[list[int] | ImageTokens] = []
        self._positions: list[Tensor] = []

    def append(self, prefix: Prefix, items: Sequence[Item], source: KVCache | None = None) -> None:
        """Add `items` to `prefix`. Its cache catches up when the batch is run."""
        start = prefix.length
        runs = []
        for part in _group_text(items):
            if isinstance(part, ImageTokens):
                runs.append(self._append_image(prefix, part))
            else:
                runs.append(self._append_text(prefix, part))
        self.prefixes.append(prefix)
        self.segments.append(Segment(prefix.cache, start, tuple(runs), source))

    def _append_text(self, prefix: Prefix, ids: list[int]) -> Run:
        positions = [self.model.position(len(prefix.items) + i, prefix.length + i) for i in range(len(ids))]
        self._positions.append(torch.tensor(positions, device="cpu"))
        self._parts.append(ids)
        prefix.items += ids
        prefix.length += len(ids)
        return Run(len(ids), causal=True)

    def _append_image(self, prefix: Prefix, image: ImageTokens) -> Run:
        self._positions.append(positions_after(self.model, prefix, image.offsets))
        self._parts.append(image)
        prefix.items.append(image)
        prefix.length += len(image.embeddings)
        return Run(len(image.embeddings), causal=False)

    def inputs(self) -> tuple[Tensor, Tensor]:
        """The packed embeddings and their positions."""
        texts = [part for part in self._parts if isinstance(part, list)]
        ids = torch.tensor(list(chain.from_iterable(texts)), dtype=torch.long, device=self.device)
        embedded_texts = iter(self.model.embed_text(ids).split([len(text) for text in texts]))
        embeddings = []
        for part in self._parts:
            embedded = part.embeddings if isinstance(part, ImageTokens) else next(embedded_texts)
            embeddings.append(embedded.to(self.device))
        return torch.cat(embeddings), torch.cat(self._positions).to(self.device)

    def build(self) -> ForwardBatch:
        """A batch whose output is the last token of each prefix."""
        if not self.prefixes:
            return empty_batch(Stage.TEXT)
        hidden, positions = self.inputs()
        last_rows = None
        if len(hidden) > len(self.prefixes):  # in decoding, every row is a last one
            lengths = [sum(run.length for run in segment.runs) for segment in self.segments]
            last_rows = torch.tensor([end - 1 for end in accumulate(lengths)], device=self.device)
        return ForwardBatch(hidden, positions, PackedAttention(self.segments), Stage.TEXT, last_rows)


def empty_batch(stage: Stage) -> ForwardBatch:
    """It is never run. Yielding it keeps a rank that has no work in step with the others."""
    nothing = torch.empty(0, device="cpu")
    return ForwardBatch(nothing, nothing, PackedAttention([]), stage)


def _group_text(items: Sequence[Item]) -> list[list[int] | ImageTokens]:
    parts: list[list[int] | ImageTokens] = []
    for item in items:
        if isinstance(item, ImageTokens):
            parts.append(item)
        elif parts and isinstance(parts[-1], list):
            parts[-1].append(item)
        else:
            parts.append([item])
    return parts
