"""Turn transformers' padded batch into a `ForwardBatch`, and find its columns again in the output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...layers.attention import PackedAttention, Run, Segment
from ...layers.forward_batch import ForwardBatch, ImageTokens, Stage
from .cache import Length, Row

Position = Callable[[int, int], tuple[int, ...]]  # `UnifiedModel.position`
RowImages = Mapping[int, ImageTokens]  # by the column where each starts, counted from the start of the sequence

_BEFORE_FIRST_TOKEN = -1


@dataclass(frozen=True)
class PackedText:
    """
    Attributes:
        batch: The tokens, without the padding.
        is_token: (rows, columns) on the CPU: False for padding.
        sources: (rows, columns) on the CPU: each column's token in the batch. Padding repeats the token before it, so
            the last column of a row that is padded on the right still predicts what follows its text.
        lengths: What each row's `lengths` gains once the batch has run.
    """

    batch: ForwardBatch
    is_token: Tensor
    sources: Tensor
    lengths: list[list[Length]]


def unpack(hidden: Tensor, sources: Tensor) -> Tensor:
    """(*sources.shape, width), with zeros for the padding that opens a row."""
    with_zeros = torch.cat([hidden, hidden.new_zeros(1, hidden.shape[1])])  # where `_BEFORE_FIRST_TOKEN` points
    return with_zeros[sources.to(hidden.device)]


def pack(
    embeddings: Tensor, is_token: Tensor, rows: Sequence[Row], images: Sequence[RowImages], position: Position
) -> PackedText:
    """`embeddings` is (rows, columns, hidden size), and `is_token` is (rows, columns) on the CPU."""
    device = embeddings.device
    hidden = embeddings[is_token.to(device)]
    positions: list[Sequence[int]] = []
    segments = []
    lengths = []
    for row, row_is_token, row_images in zip(rows, is_token.tolist(), images, strict=True):
        layout = _RowLayout(row, position)
        layout.add_columns(row_is_token, row_images)
        for offset, image in layout.images.items():
            start = len(positions) + offset
            hidden[start : start + len(image.embeddings)] = image.embeddings.to(hidden)
        if layout.runs:
            segments.append(Segment(row.cache, row.lengths[-1].tokens, tuple(layout.runs)))
        positions += layout.positions
        lengths.append(layout.lengths)

    sources = is_token.flatten().cumsum(0).view_as(is_token) - 1
    sources[is_token.cumsum(1) == 0] = _BEFORE_FIRST_TOKEN
    batch = ForwardBatch(hidden, torch.tensor(positions, device=device), PackedAttention(segments), Stage.TEXT)
    return PackedText(batch, is_token, sources, lengths)


class _RowLayout:
    """The positions and the runs of the columns that follow a row."""

    def __init__(self, row: Row, position: Position) -> None:
        self.position = position
        self.first_column = row.columns
        self.length = row.lengths[-1]
        self.lengths: list[Length] = []
        self.positions: list[Sequence[int]] = []
        self.runs: list[Run] = []
        self.images: dict[int, ImageTokens] = {}  # by their first token among `positions`

    def add_columns(self, is_token: list[bool], images: RowImages) -> None:
        while len(self.lengths) < len(is_token):
            column = len(self.lengths)
            image = images.get(self.first_column + column)
            if image is not None:
                tokens = len(image.embeddings)
                if sum(is_token[column : column + tokens]) < tokens:
                    raise ValueError(
                        "An image's tokens see each other, so they must all be in one pass. "
                        "Do not mask them, and remove `prefill_chunk_size`."
                    )
                self._add_image(image)
            elif is_token[column]:
                self._add_text_token()
            else:
                self.lengths.append(self.length)

    def _add_text_token(self) -> None:
        self.positions.append(self.position(*self.length))
        earlier = self.runs.pop().length if self.runs and self.runs[-1].causal else 0
        self.runs.append(Run(earlier + 1, causal=True))
        self.length = Length(self.length.items + 1, self.length.tokens + 1)
        self.lengths.append(self.length)

    def _add_image(self, image: ImageTokens) -> None:
        tokens = len(image.embeddings)
        self.images[len(self.positions)] = image
        self.positions += (image.offsets + image.offsets.new_tensor(self.position(*self.length))).tolist()
        self.runs.append(Run(tokens, causal=False))
        self.lengths += [Length(self.length.items + 1, self.length.tokens + count + 1) for count in range(tokens)]
        self.length = self.lengths[-1]
