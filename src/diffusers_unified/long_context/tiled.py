"""Sparse attention on any device: gather the kept keys of a few tiles, and multiply while they are in the caches.

Each tile is one entry of a batched matmul with contiguous operands. A CPU thread then keeps the same tiles from the
gather to the output, and no operation is too small to share between threads.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layers.attention import attend_causally
from ..layers.matmul import matmul_dtype
from .selection import TILE, Group, Selection, marked_first, tile_starts

_THREAD_BYTES = 2**22  # of kept keys at a time, for each CPU thread
_ACCELERATOR_BYTES = 2**27
_WIDTH_STEP = 128  # lists of keys have few lengths, as a CPU's bfloat16 matmul is compiled for each

Counts = list[list[int]]  # for each tile of one head, as in `Selection.counts`


def attend(queries: Tensor, keys: Tensor, values: Tensor, selection: Selection, scale: float) -> Tensor:
    """`queries` (heads, tokens, size) are the last tokens of `keys` and `values` (tokens, size)."""
    return next(attend_groups([Group(queries, keys, values, selection)], scale))


def attend_groups(groups: Sequence[Group], scale: float) -> Iterator[Tensor]:
    """Yield the output of each group of one layer. The host must know their sizes, and reads them all at once."""
    starts = tile_starts(groups[0].queries.shape[1], len(groups[0].keys))
    counts = torch.cat([group.selection.counts(starts) for group in groups], dim=1).permute(1, 2, 0).tolist()
    first = 0
    for group in groups:
        yield _attend_group(group, starts, counts[first : first + len(group.queries)], scale)
        first += len(group.queries)


@torch.no_grad()
def _attend_group(group: Group, starts: range, counts: list[Counts], scale: float) -> Tensor:
    queries, keys, values, selection = group
    query_count = queries.shape[1]
    skipped = len(keys) - query_count - starts.start
    dtype = _compute_dtype(queries)
    padding = (0, 0, skipped, -len(keys) % TILE)
    tiles = pad(queries, padding) if any(padding) else queries
    tiles = tiles.to(dtype).contiguous().unflatten(1, (-1, TILE))
    output = tiles.new_empty(*tiles.shape[:-1], values.shape[1])
    rows = output.flatten(1, 2)[:, skipped : skipped + query_count]
    compute_keys = keys.to(dtype).contiguous()
    compute_values = values.to(dtype).contiguous()
    for head, head_counts in enumerate(counts):
        if head_counts[-1][0] == starts[-1] and selection.window is None:  # every key is a column
            rows[head] = attend_causally(queries[head, None], keys[None], values[None], scale)[0]
        else:
            attention = _Head(compute_keys, compute_values, selection, head, starts)
            attention.attend(tiles[head], head_counts, scale, output[head])
    return rows.to(queries.dtype)


def _compute_dtype(queries: Tensor) -> torch.dtype:
    if queries.is_cpu and queries.dtype is torch.bfloat16:
        return matmul_dtype(queries)
    return torch.promote_types(queries.dtype, torch.float32)


class _Head:
    def __init__(self, keys: Tensor, values: Tensor, selection: Selection, head: int, starts: range) -> None:
        self.keys = keys
        self.values = values
        self.window = selection.window
        self.blocks = selection.blocks[head]
        self.is_column = selection.columns[head]
        self.columns = marked_first(self.is_column)
        self.behind = marked_first(selection.behind[head])
        self.starts = torch.arange(starts.start, starts.stop, TILE, device=keys.device)[:, None]
        self.within = torch.arange(TILE, device=keys.device)
        self.future = self.within > self.within[:, None]

    def attend(self, tiles: Tensor, counts: Counts, scale: float, output: Tensor) -> None:
        widest = sum(counts[-1]) + TILE + _WIDTH_STEP
        size = max(self.keys.shape[1], self.values.shape[1])
        threads = torch.get_num_threads() if tiles.is_cpu else 1
        budget = _THREAD_BYTES if tiles.is_cpu else _ACCELERATOR_BYTES
        step = min(len(tiles), threads * max(1, budget // (widest * size * tiles.itemsize)))
        # Fresh tensors of this size would each be mapped and faulted in. Keys and then values use the same one.
        gathered = tiles.new_empty(step * widest * size)
        scored = tiles.new_empty(step * widest * TILE)
        offsets = self._offsets(tiles) * scale
        for first in range(0, len(tiles), step):
            chunk = slice(first, min(first + step, len(tiles)))
            index, dropped = self._list_keys(chunk, *counts[chunk.stop - 1])
            bias = tiles.new_zeros(index.shape).masked_fill_(dropped, -torch.inf)
            scores = scored[: index.numel() * TILE].view(len(index), TILE, -1)
            torch.sub(bias[:, None], offsets[chunk], out=scores)
            self._hide_by_row(scores, index, chunk)
            scores.baddbmm_(tiles[chunk], _gather(self.keys, index, gathered).mT, alpha=scale)
            torch.softmax(scores, 2, out=scores)
            torch.bmm(scores, _gather(self.values, index, gathered), out=output[chunk])

    def _offsets(self, tiles: Tensor) -> Tensor:
        """(tiles, TILE, 1): each query's product with its own key or with the first, whichever is higher.

        One of them is usually near its highest. The matmul subtracts it before it rounds, so that bfloat16 is finest
        for the scores that matter.
        """
        positions = (self.starts + self.within).clamp_(max=len(self.keys) - 1)
        own = (tiles * self.keys[positions]).sum(2, keepdim=True)
        return own.maximum(tiles @ self.keys[:1].T)

    def _list_keys(self, tiles: slice, columns: int, behind: int, in_blocks: int) -> tuple[Tensor, Tensor]:
        """The indices of each tile's keys, with its own last, and which of them only fill the list."""
        starts = self.starts[tiles]
        if in_blocks:
            earlier = (self.blocks[tiles, : in_blocks // TILE, None] * TILE + self.within).flatten(1)
            dropped = earlier >= starts
        else:
            column_keys = self.columns[:columns].expand(len(starts), -1)
            keys_behind = starts - 1 - self.behind[:behind]
            earlier = torch.cat([column_keys, keys_behind], dim=1)
            dropped = torch.cat([column_keys >= starts, (keys_behind < 0) | self.is_column[keys_behind]], dim=1)
        filling = -(earlier.shape[1] + TILE) % _WIDTH_STEP
        index = torch.cat([pad(earlier, (filling, 0)), starts + self.within], dim=1)
        return index.clamp_(0, len(self.keys) - 1), pad(pad(dropped, (filling, 0), value=True), (0, TILE))

    def _hide_by_row(self, scores: Tensor, index: Tensor, tiles: slice) -> None:
        """Hide the keys that only some of a tile's queries see."""
        scores[:, :, -TILE:].masked_fill_(self.future, -torch.inf)
        if self.window is not None:
            # The keys behind are listed nearest first, so the window's far end lies next to the tile's own keys.
            last = index[:, None, -2 * TILE :]
            rows = self.starts[tiles] + self.within
            outside = (rows[:, :, None] - last >= self.window) & ~self.is_column[last]
            scores[:, :, -2 * TILE :].masked_fill_(outside, -torch.inf)


def _gather(source: Tensor, index: Tensor, buffer: Tensor) -> Tensor:
    rows = buffer[: index.numel() * source.shape[1]].view(index.numel(), -1)
    return torch.index_select(source, 0, index.flatten(), out=rows).view(*index.shape, -1)
