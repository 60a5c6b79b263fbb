"""Read and check the tensors that a processor, a collator or a user hands to the text side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .cache import Row
from .packing import RowImages

_USE_PROCESSOR = "Pass on all that the processor returns, and do not truncate an image."


class ImageSpan(NamedTuple):
    """The columns of one image."""

    row: int
    start: int
    end: int


@dataclass(frozen=True)
class EmbeddedImages:
    """Those of each prompt. Not a tensor, so `generate` leaves it as it is when it repeats the prompts for beams."""

    prompts: Sequence[RowImages]

    def for_rows(self, count: int) -> list[RowImages]:
        repeats = count // len(self.prompts)
        return [self.prompts[row // repeats] for row in range(count)]


def find_image_spans(input_ids: Tensor | None, marks: Tensor | None, image_count: int) -> list[ImageSpan]:
    """`marks` is 1 at the images' tokens."""
    if marks is None or input_ids is None or marks.shape != input_ids.shape:
        raise ValueError(f"Images need `input_ids`, and `mm_token_type_ids` of the same shape. {_USE_PROCESSOR}")
    spans = []
    for row, row_marks in enumerate(marks.tolist()):
        start = 0
        for is_image, run in groupby(row_marks):
            end = start + len(list(run))
            if is_image:
                spans.append(ImageSpan(row, start, end))
            start = end
    if len(spans) != image_count:
        raise ValueError(
            f"The text has places for {len(spans)} image(s), but there are {image_count}. {_USE_PROCESSOR}"
        )
    return spans


def check_span(span: ImageSpan, tokens: int) -> None:
    if span.end - span.start != tokens:
        raise ValueError(f"An image has {tokens} tokens, but the text has {span.end - span.start}. {_USE_PROCESSOR}")


def split_images(pixel_values: Tensor | None, image_sizes: Tensor | None) -> list[Tensor]:
    """(pixels, 3) from 0 to 255, and (images, 2) -> each image as (3, height, width) in [0, 1]."""
    if pixel_values is None:
        return []
    if image_sizes is None or pixel_values.shape != (int(image_sizes.prod(1).sum()), 3):
        raise ValueError(f"`pixel_values` must be (pixels, 3), and go with `image_sizes`. {_USE_PROCESSOR}")
    images = []
    for pixels, size in zip(pixel_values.split(image_sizes.prod(1).tolist()), image_sizes.tolist(), strict=True):
        images.append(pixels.reshape(*size, 3).permute(2, 0, 1).float() / 255)
    return images


def read_mask(attention_mask: Tensor | None, rows: Sequence[Row], columns: int) -> Tensor:
    """(rows, columns) on the CPU: whether each new column is a token. The mask may also cover the cached ones."""
    if attention_mask is None:
        return torch.ones(len(rows), columns, dtype=torch.bool, device="cpu")
    cached = rows[0].columns
    if attention_mask.shape not in ((len(rows), cached + columns), (len(rows), columns)):
        raise ValueError(
            f"`attention_mask` has the shape {tuple(attention_mask.shape)}. Expected {(len(rows), cached + columns)}, "
            "with 1 for a token and 0 for padding."
        )
    is_token = attention_mask.cpu() != 0
    cached_tokens = [row.lengths[-1].tokens for row in rows]
    if is_token.shape[1] > columns and is_token[:, :cached].sum(1).tolist() != cached_tokens:
        raise ValueError("`attention_mask` differs from the one that the cache was filled with. Start a new cache.")
    return is_token[:, -columns:]


def check_positions(position_ids: Tensor, is_token: Tensor, rows: Sequence[Row]) -> None:
    """The model has several axes of positions, and works them out. It accepts ids that only count the tokens."""
    cached_tokens = torch.tensor([row.lengths[-1].tokens for row in rows], device="cpu")
    counted = cached_tokens[:, None] + is_token.cumsum(1) - 1
    fits = position_ids.ndim == 2 and position_ids.shape[1] == is_token.shape[1]
    if not fits or (position_ids.cpu() != counted)[is_token].any():
        raise ValueError(
            "A unified model works out its own positions, and these `position_ids` differ. Remove them. "
            "In place of packing several texts into a row, pad them: padding is not computed."
        )


def refuse_unknown_inputs(inputs: Mapping[str, object]) -> None:
    for name, value in inputs.items():
        if value is not None and value is not False:
            raise TypeError(f"A unified model does not support the argument {name!r}. Remove it.")
