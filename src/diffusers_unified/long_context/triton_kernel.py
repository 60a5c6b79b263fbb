"""Sparse attention on GPUs: one program for each tile and head, with a running softmax and no read-back."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .selection import TILE, Selection, marked_first, tile_starts


def attend(queries: Tensor, keys: Tensor, values: Tensor, selection: Selection, scale: float) -> Tensor:
    """`queries` (heads, tokens, size) are the last tokens of `keys` and `values` (tokens, size)."""
    heads, query_count, size = queries.shape
    starts = tile_starts(query_count, len(keys))
    output = queries.new_empty(queries.shape)
    lines = [marked_first(kept).int() for kept in (selection.columns, selection.behind)]
    tensors = [queries, keys, values, selection.columns.byte(), *lines, selection.blocks.int()]
    padded_size = max(16, triton.next_power_of_2(size))
    with torch.cuda.device_of(queries):
        attend_tile[(len(starts), heads)](
            *(tensor.contiguous() for tensor in tensors),
            selection.counts(starts).int(),
            output,
            scale * math.log2(math.e),
            query_count,
            len(keys),
            selection.blocks.shape[2],
            min(selection.window or len(keys), len(keys)),
            SIZE=size,
            PADDED_SIZE=padded_size,
            TILE=TILE,
            num_stages=2,  # more would not fit in the shared memory of smaller GPUs
        )
    return output


@triton.jit
def _accumulate(state, queries, keys, values, index, listed, visible, scale, SIZE, PADDED_SIZE):  # type: ignore[no-untyped-def]
    """Add the keys at `index` to the running softmax. Only the `listed` are read, and the `visible` count."""
    highest, total, output = state
    channels = tl.arange(0, PADDED_SIZE)[None, :]
    offsets = index[:, None] * SIZE + channels
    present = listed[:, None] & (channels < SIZE)
    scores = tl.dot(queries, tl.trans(tl.load(keys + offsets, present, 0.0)), input_precision="ieee")
    scores = tl.where(visible, scores * scale, float("-inf"))
    new_highest = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.exp2(scores - new_highest[:, None])
    decay = tl.exp2(highest - new_highest)
    tile_values = tl.load(values + offsets, present, 0.0)
    output = tl.dot(weights.to(tile_values.dtype), tile_values, output * decay[:, None], input_precision="ieee")
    return new_highest, total * decay + tl.sum(weights, 1), output


# Lengths change with every prompt, and must not each compile a kernel.
@triton.jit(do_not_specialize=["query_count", "key_count", "block_count", "window"])
def attend_tile(  # type: ignore[no-untyped-def]
    queries, keys, values, is_column, columns, behind, blocks, counts, output,
    scale, query_count, key_count, block_count, window,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    tiles = tl.num_programs(0)
    heads = tl.num_programs(1)
    tile = tiles - 1 - tl.program_id(0)  # the longest first
    head = tl.program_id(1)
    past = key_count - query_count
    within = tl.arange(0, TILE)
    channels = tl.arange(0, PADDED_SIZE)[None, :]
    start = (past // TILE + tile) * TILE
    rows = start + within
    offsets = (head.to(tl.int64) * query_count + rows[:, None] - past) * SIZE + channels
    present = (rows[:, None] >= past) & (rows[:, None] < key_count) & (channels < SIZE)
    tile_queries = tl.load(queries + offsets, present, 0.0)
    is_column = is_column + head * key_count
    columns = columns + head * key_count
    behind = behind + head * key_count
    counts = counts + head * tiles + tile
    blocks = blocks + (head * tiles + tile) * block_count

    # The tile's own keys come first: each row sees one, so that its highest score is finite from then on.
    state = (
        tl.full([TILE], float("-inf"), tl.float32),
        tl.zeros([TILE], tl.float32),
        tl.zeros([TILE, PADDED_SIZE], tl.float32),
    )
    listed = rows < key_count
    distance = within[:, None] - within[None, :]
    visible = (distance >= 0) & ((distance < window) | (tl.load(is_column + rows, listed, 0) != 0)[None, :])
    state = _accumulate(state, tile_queries, keys, values, rows, listed, visible, scale, SIZE, PADDED_SIZE)

    count = tl.load(counts)
    for first in range(0, count, TILE):
        listed = first + within < count
        index = tl.load(columns + first + within, listed, 0)
        state = _accumulate(state, tile_queries, keys, values, index, listed, listed[None, :], scale, SIZE, PADDED_SIZE)

    count = tl.load(counts + heads * tiles)
    for first in range(0, count, TILE):
        listed = first + within < count
        index = start - 1 - tl.load(behind + first + within, listed, 0)
        listed = listed & (tl.load(is_column + index, listed, 1) == 0)
        visible = listed[None, :] & (rows[:, None] - index[None, :] < window)
        state = _accumulate(state, tile_queries, keys, values, index, listed, visible, scale, SIZE, PADDED_SIZE)

    for number in range(0, tl.load(counts + 2 * heads * tiles) // TILE):
        index = tl.load(blocks + number) * TILE + within
        listed = index < start
        state = _accumulate(state, tile_queries, keys, values, index, listed, listed[None, :], scale, SIZE, PADDED_SIZE)

    _, total, summed = state
    tl.store(output + offsets, (summed / total[:, None]).to(output.dtype.element_ty), present)
