"""Attention for several sequences packed into one row of tokens, each over its own cached prefix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# (layer index, queries, keys, values) -> output. Every tensor is (tokens, heads, head size).
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_MASKED_ROWS = 256  # queries under one mask, so that no mask grows with the square of the length
_SPARE_TOKENS = 64


class KVCache:
    """One sequence's keys and values, with spare room after them.

    The image being denoised is written into that room at every step. Attention then reads one contiguous range,
    and the prefix is neither copied nor masked.
    """

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}  # (2, kv heads, capacity, head size)

    def write(self, layer: int, start: int, keys: Tensor, values: Tensor, source: "KVCache | None" = None) -> Tensor:
        """Store tokens from `start` on and return all up to their end. Those before `start` come from `source`."""
        tokens, heads, head_size = keys.shape
        end = start + tokens
        stored = self.layers.get(layer)
        if stored is None or stored.shape[2] < end:
            earlier = stored if source is None else source.layers[layer]
            # Decoding adds a token at a time: grow by a share, to copy seldom.
            spare = _SPARE_TOKENS + (end // 4 if tokens == 1 else 0)
            stored = self.layers[layer] = keys.new_empty(2, heads, end + spare, head_size)
            if earlier is not None:
                stored[:, :, :start] = earlier[:, :, :start]
        stored[0, :, start:end] = keys.transpose(0, 1)
        stored[1, :, start:end] = values.transpose(0, 1)
        return stored[:, :, :end]

    def copy(self) -> "KVCache":
        duplicate = KVCache()
        duplicate.layers = {layer: stored.clone() for layer, stored in self.layers.items()}
        return duplicate


@dataclass(frozen=True)
class Run:
    """Consecutive tokens that see all that came before. Unless `causal`, they also see all of each other."""

    length: int
    causal: bool


@dataclass(frozen=True)
class Segment:
    """One sequence's part of a pass: its runs follow the first `start` tokens of its cache.

    An empty cache takes those tokens from `source`, which an earlier segment of the same pass may be filling.
    """

    cache: KVCache
    start: int
    runs: tuple[Run, ...]
    source: KVCache | None = None


class PackedAttention:
    """The `Attention` of one pass. The segments' tokens lie one after another, with no padding."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        row = 0
        for segment in self.segments:
            rows = slice(row, row + sum(run.length for run in segment.runs))
            stored = segment.cache.write(layer, segment.start, keys[rows], values[rows], segment.source)
            visible = segment.start
            for run in segment.runs:
                visible += run.length
                attend = _attend_causally if run.causal and run.length > 1 else _attend
                outputs.append(attend(queries[row : row + run.length], stored[:, :, :visible]))
                row += run.length
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend(queries: Tensor, stored: Tensor, mask: Tensor | None = None) -> Tensor:
    # The query heads of a group become a batch over shared keys, which are never repeated in memory.
    tokens, heads, head_size = queries.shape
    kv_heads = stored.shape[1]
    if tokens == 1:
        grouped = queries.reshape(1, kv_heads, -1, head_size)
        return scaled_dot_product_attention(grouped, stored[:1], stored[1:]).reshape(1, heads, head_size)
    keys, values = stored.unsqueeze(2).expand(-1, -1, heads // kv_heads, -1, -1)
    grouped = queries.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)
    output = scaled_dot_product_attention(grouped, keys, values, attn_mask=mask)
    return output.permute(2, 0, 1, 3).reshape(tokens, heads, head_size)


def _attend_causally(queries: Tensor, stored: Tensor) -> Tensor:
    past = stored.shape[2] - len(queries)
    if past == 0:
        output = scaled_dot_product_attention(
            queries.transpose(0, 1)[None], stored[:1], stored[1:], is_causal=True, enable_gqa=True
        )
        return output[0].transpose(0, 1)
    # `is_causal` aligns the first query with the first key, which is wrong after a past.
    outputs = []
    for chunk in queries.split(_MASKED_ROWS):
        mask = torch.ones(len(chunk), past + len(chunk), dtype=torch.bool, device=queries.device).tril_(past)
        past += len(chunk)
        outputs.append(_attend(chunk, stored[:, :, :past], mask))
    return torch.cat(outputs)
