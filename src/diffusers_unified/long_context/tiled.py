"""Sparse attention on any device: gather the kept keys of a few tiles, and multiply while they are in the caches."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layers.attention import attend_causally
from .selection import TILE, Selection, tile_starts

_THREAD_VALUES = 2**20  # of kept keys at a time, for each CPU thread
_ACCELERATOR_VALUES = 2**25


@torch.no_grad()
def attend(queries: Tensor, keys: Tensor, values: Tensor, selection: Selection, scale: float) -> Tensor:
    """`queries` (heads, tokens, size) are the last tokens of `keys` and `values` (tokens, size)."""
    heads, query_count, _ = queries.shape
    starts = tile_starts(query_count, len(keys))
    skipped = len(keys) - query_count - starts.start
    compute_dtype = torch.promote_types(queries.dtype, torch.float32)
    padding = (0, 0, skipped, -len(keys) % TILE)
    tiles = pad(queries, padding) if any(padding) else queries
    tiles = tiles.to(compute_dtype).unflatten(1, (-1, TILE))
    output = tiles.new_empty(*tiles.shape[:-1], values.shape[1])
    rows = output.flatten(1, 2)[:, skipped : skipped + query_count]
    compute_keys = keys.to(compute_dtype).contiguous()
    compute_values = values.to(compute_dtype).contiguous()
    counts = selection.counts(starts).permute(1, 2, 0).tolist()
    for head in range(heads):
        if counts[head][-1][0] == starts[-1] and selection.window is None:  # every key is a column
            rows[head] = attend_causally(queries[head, None], keys[None], values[None], scale)[0]
        else:
            attention = _Head(compute_keys, compute_values, selection, head, starts)
            attention.attend(tiles[head], counts[head], scale, output[head])
    return rows.to(queries.dtype)


class _Head:
    """Columns are the same for all tiles, so they are gathered once and meet several tiles in one matmul."""

    def __init__(self, keys: Tensor, values: Tensor, selection: Selection, head: int, starts: range) -> None:
        self.keys = keys
        self.values = values
        self.window = selection.window
        self.blocks = selection.blocks[head]
        self.behind = selection.behind[head].nonzero()[:, 0]
        self.is_column = selection.columns[head]
        self.columns = self.is_column.nonzero()[:, 0]
        self.column_keys = keys[self.columns]
        self.column_values = values[self.columns]
        self.starts = torch.arange(starts.start, starts.stop, TILE, device=keys.device)[:, None]
        self.within = torch.arange(TILE, device=keys.device)
        self.causal = keys.new_full((TILE, TILE), -torch.inf).triu_(1)

    def attend(self, tiles: Tensor, counts: list[list[int]], scale: float, output: Tensor) -> None:
        widest = sum(counts[-1]) + TILE
        # With as many tiles for each thread, every operation gives it the same ones.
        threads = torch.get_num_threads() if tiles.is_cpu else 1
        budget = _THREAD_VALUES if tiles.is_cpu else _ACCELERATOR_VALUES
        step = min(len(tiles), threads * max(1, budget // (widest * tiles.shape[2])))
        # Fresh tensors of this size would each be mapped and faulted in. Keys and then values use the same one.
        gathered = tiles.new_empty(step * (widest - counts[-1][0]) * max(self.keys.shape[1], self.values.shape[1]))
        scored = tiles.new_empty(step * widest * TILE)
        for first in range(0, len(tiles), step):
            chunk = slice(first, min(first + step, len(tiles)))
            queries = tiles[chunk] * scale
            result = output[chunk]
            shared = counts[first][0]  # the columns that every tile of the chunk sees
            columns, behind, in_blocks = counts[chunk.stop - 1]
            index, bias, edge = self._list_keys(chunk, behind, in_blocks)

            scores = scored[: len(index) * TILE * (columns + index.shape[1])].view(len(index), TILE, -1)
            column_scores = scores.flatten(0, 1)[:, :columns]
            tile_scores = scores[:, :, columns:]
            torch.mm(queries.flatten(0, 1), self.column_keys[:columns].T, out=column_scores)
            # A column among these tiles counts only for the later ones.
            ahead = self.columns[shared:columns] >= self.starts[chunk, None]
            scores[:, :, shared:columns].masked_fill_(ahead, -torch.inf)
            torch.baddbmm(bias, queries, _gather(self.keys, index, gathered).mT, out=tile_scores)
            tile_scores[:, :, -edge.shape[2] :].add_(edge)

            torch.softmax(scores, 2, out=scores)  # in place, so both views now hold weights
            torch.bmm(tile_scores, _gather(self.values, index, gathered), out=result)
            result_rows = result.flatten(0, 1)
            torch.addmm(result_rows, column_scores, self.column_values[:columns], out=result_rows)

    def _list_keys(self, tiles: slice, behind: int, in_blocks: int) -> tuple[Tensor, Tensor, Tensor]:
        """List the keys of `tiles` that are not columns, with each tile's own keys last.

        Returns their indices, a bias that hides those counted elsewhere, and a bias for each query over the last keys.
        """
        starts = self.starts[tiles]
        if in_blocks:
            earlier = (self.blocks[tiles, : in_blocks // TILE, None] * TILE + self.within).flatten(1)
            dropped = earlier >= starts
        else:
            earlier = starts - 1 - self.behind[:behind]
            dropped = (earlier < 0) | self.is_column.take(earlier)
        rows = starts + self.within
        index = torch.cat([earlier, rows], dim=1).clamp_(0, len(self.keys) - 1)
        bias = self.keys.new_zeros(len(index), 1, index.shape[1])
        bias[:, 0, :-TILE].masked_fill_(dropped, -torch.inf)
        edge = self.causal.expand(len(index), -1, -1)
        if self.window is not None:
            # The keys behind are listed nearest first, so the window's far end lies next to the tile's own keys.
            last = index[:, None, -2 * TILE :]
            outside = (rows[:, :, None] - last >= self.window) & ~self.is_column[last]
            edge = pad(edge, (last.shape[2] - TILE, 0)).masked_fill(outside, -torch.inf)
        return index, bias, edge


def _gather(source: Tensor, index: Tensor, buffer: Tensor) -> Tensor:
    rows = buffer[: index.numel() * source.shape[1]].view(index.numel(), -1)
    return torch.index_select(source, 0, index.flatten(), out=rows).view(*index.shape, -1)
