"""Sparse attention on any device: gather the kept keys of a few tiles, and multiply while they are in the caches."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layers.attention import attend_causally
from .selection import TILE, Selection, tile_starts

_THREAD_VALUES = 2**18  # of gathered keys at a time, for each CPU thread
_ACCELERATOR_VALUES = 2**25
_LISTED_STEPS = 4  # keys are listed for so many steps at once, in fewer and larger operations


@torch.no_grad()
def attend(queries: Tensor, keys: Tensor, values: Tensor, selection: Selection, scale: float) -> Tensor:
    """`queries` (heads, tokens, size) are the last tokens of `keys` and `values` (tokens, size)."""
    heads, query_count, _ = queries.shape
    starts = tile_starts(query_count, len(keys))
    skipped = len(keys) - query_count - starts.start
    wide = torch.promote_types(queries.dtype, torch.float32)
    padding = (0, 0, skipped, -len(keys) % TILE)
    tiles = (pad(queries, padding) if any(padding) else queries).to(wide).unflatten(1, (-1, TILE))
    output = tiles.new_empty(*tiles.shape[:-1], values.shape[1])
    rows = output.flatten(1, 2)[:, skipped : skipped + query_count]
    stored = keys.to(wide).contiguous(), values.to(wide).contiguous()
    counts = selection.counts(starts).permute(1, 2, 0).tolist()
    for head in range(heads):
        if counts[head][-1][0] == starts[-1] and selection.window is None:  # every key is a column
            rows[head] = attend_causally(queries[head, None], keys[None], values[None], scale)[0]
        else:
            _Head(*stored, selection, head, starts).attend(tiles[head], counts[head], scale, output[head])
    return rows.to(queries.dtype)


class _Head:
    def __init__(self, keys: Tensor, values: Tensor, selection: Selection, head: int, starts: range) -> None:
        self.keys, self.values, self.window = keys, values, selection.window
        self.is_column, self.blocks = selection.columns[head], selection.blocks[head]
        self.columns, self.behind = self.is_column.nonzero()[:, 0], selection.behind[head].nonzero()[:, 0]
        self.starts = torch.arange(starts.start, starts.stop, TILE, device=keys.device)[:, None]
        self.within = torch.arange(TILE, device=keys.device)
        self.causal = keys.new_full((TILE, TILE), -torch.inf).triu_(1)

    def attend(self, tiles: Tensor, counts: list[list[int]], scale: float, output: Tensor) -> None:
        widest = sum(counts[-1]) + TILE
        # With as many tiles for each thread, every operation gives it the same ones.
        threads, budget = (torch.get_num_threads(), _THREAD_VALUES) if tiles.is_cpu else (1, _ACCELERATOR_VALUES)
        step = min(len(tiles), threads * max(1, budget // (widest * tiles.shape[2])))
        # Fresh tensors of this size would each be mapped and faulted in. Keys and then values use the same one.
        gathered = tiles.new_empty(step * widest * max(self.keys.shape[1], self.values.shape[1]))
        scored = tiles.new_empty(step * widest * TILE)
        for first in range(0, len(tiles), step * _LISTED_STEPS):
            batch = slice(first, min(first + step * _LISTED_STEPS, len(tiles)))
            listed = self._list_keys(batch, *counts[batch.stop - 1])
            steps = zip(*(part.split(step) for part in (tiles[batch], *listed, output[batch])), strict=True)
            for queries, index, bias, edge, result in steps:
                scores = scored[: index.numel() * TILE].view(len(index), TILE, -1)
                torch.baddbmm(bias, queries, _gather(self.keys, index, gathered).mT, alpha=scale, out=scores)
                scores[:, :, -edge.shape[2] :].add_(edge)
                torch.bmm(torch.softmax(scores, 2, out=scores), _gather(self.values, index, gathered), out=result)

    def _list_keys(self, batch: slice, columns: int, behind: int, in_blocks: int) -> tuple[Tensor, Tensor, Tensor]:
        """The tiles' keys, their own last; a bias that counts each once; and one for the last keys, row by row."""
        starts = self.starts[batch]
        if in_blocks:
            earlier = (self.blocks[batch, : in_blocks // TILE, None] * TILE + self.within).flatten(1)
            dropped = earlier >= starts
        else:
            fixed, moving = self.columns[:columns].expand(len(starts), -1), starts - 1 - self.behind[:behind]
            earlier = torch.cat([fixed, moving], dim=1)
            dropped = torch.cat([fixed >= starts, (moving < 0) | self.is_column.take(moving)], dim=1)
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
