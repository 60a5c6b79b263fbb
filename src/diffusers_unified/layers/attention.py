"""Attention for several sequences packed into one row of tokens, each over its own cached prefix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..native import library, operations

# (layer index, queries, keys, values) -> output. Every tensor is (tokens, heads, head size).
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
# The same for one sequence, heads first. The queries are its last tokens, and each sees the keys up to its own.
CausalAttention = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_MASKED_ROWS = 256  # queries under one mask, so that no mask grows with the square of the length
_MASK_HEIGHT = 1024  # a mask has a row for each query in each head of a group
_SPARE_TOKENS = 64
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
            spare = _SPARE_TOKENS
            if tokens == 1:  # decoding adds a token at a time, so grow by a quarter in order to copy seldom
                spare += end // 4
            stored = keys.new_empty(2, heads, end + spare, head_size)
            self.layers[layer] = stored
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
    """The `Attention` of one pass. The segments' tokens lie one after another, with no padding.

    `causal` takes the place of dense attention in the causal runs.
    """

    def __init__(self, segments: Sequence[Segment], causal: CausalAttention | None = None) -> None:
        self.segments = segments
        self.causal = causal

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        row = 0
        for segment in self.segments:
            rows = slice(row, row + sum(run.length for run in segment.runs))
            stored = segment.cache.write(layer, segment.start, keys[rows], values[rows], segment.source)
            visible = segment.start
            for run in segment.runs:
                visible += run.length
                run_queries = queries[row : row + run.length].transpose(0, 1)
                visible_keys = stored[0, :, :visible]
                visible_values = stored[1, :, :visible]
                if not run.causal:
                    output = _attend(run_queries, visible_keys, visible_values)
                elif self.causal is None:
                    output = attend_causally(run_queries, visible_keys, visible_values)
                else:
                    output = self.causal(layer, run_queries, visible_keys, visible_values)
                outputs.append(output.transpose(0, 1))
                row += run.length
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None, mask: Tensor | None = None
) -> Tensor:
    # The query heads of a group become more rows over shared keys. Expanding the keys instead would be wrong on CUDA:
    # with a head stride of 0, the memory-efficient kernel gives the first row's mask to a last block of one query.
    heads, tokens, head_size = queries.shape
    group = heads // len(keys)
    folded = queries.reshape(1, len(keys), group * tokens, head_size)
    if mask is not None:
        mask = mask.repeat(group, 1)
    output = scaled_dot_product_attention(folded, keys[None], values[None], attn_mask=mask, scale=scale)
    return output.reshape(heads, tokens, -1)


def _attend_from_start(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    # `is_causal` needs a row for each token, so the keys are expanded. Without a mask, that is safe.
    grouped = queries.unflatten(0, (len(keys), -1))
    group = grouped.shape[1]
    keys = keys[:, None].expand(-1, group, -1, -1)
    values = values[:, None].expand(-1, group, -1, -1)
    return scaled_dot_product_attention(grouped, keys, values, scale=scale, is_causal=True).flatten(0, 1)


def attend_causally(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None = None) -> Tensor:
    """Dense attention on (heads, tokens, head size), for queries that are the last tokens of the keys' sequence."""
    if not queries.is_cuda:
        return _attend_causally(queries, keys, values, scale)
    with sdpa_kernel(_WITHOUT_CUDNN):  # it makes a plan for each new length, which in decoding is every token
        return _attend_causally(queries, keys, values, scale)


def _attend_causally(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    past = keys.shape[1] - queries.shape[1]
    if queries.shape[1] == 1:
        if library.takes(queries) and operations.can_attend(queries, keys, values):
            return operations.attend(queries, keys, values, queries.shape[2] ** -0.5 if scale is None else scale)
        return _attend(queries, keys, values, scale)
    if past == 0:
        return _attend_from_start(queries, keys, values, scale)
    # `is_causal` aligns the first query with the first key, which is wrong after a past.
    outputs = []
    group = len(queries) // len(keys)
    chunk_rows = min(_MASKED_ROWS, max(1, _MASK_HEIGHT // group))
    for chunk in queries.split(chunk_rows, dim=1):
        rows = chunk.shape[1]
        mask = torch.ones(rows, past + rows, dtype=torch.bool, device=queries.device).tril_(past)
        past += rows
        outputs.append(_attend(chunk, keys[:, :past], values[:, :past], scale, mask))
    return torch.cat(outputs, dim=1)


@torch.no_grad()
def causal_weights(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """(heads, queries, keys) in float32: the attention of a sequence's last few queries to the keys of one head."""
    rows = queries.shape[1]
    scores = (queries.float() * scale) @ keys.float().T
    future = torch.ones(rows, rows, dtype=torch.bool, device=queries.device).triu_(1)
    scores[:, :, -rows:].masked_fill_(future, -torch.inf)
    return torch.softmax(scores, -1, out=scores)
