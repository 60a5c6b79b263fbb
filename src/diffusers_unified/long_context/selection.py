"""Which keys each tile of queries keeps. Patterns make a `Selection`, and kernels run it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE = 64  # tiles start at multiples of this, counted from the sequence's first token


def tile_starts(query_count: int, key_count: int) -> range:
    """The first positions of the tiles that hold the last `query_count` tokens."""
    return range((key_count - query_count) // TILE * TILE, key_count, TILE)


def marked_first(marks: Tensor) -> Tensor:
    """Indices along the last axis, with the marked ones first and in order. Unlike `nonzero`, it reads nothing back."""
    return marks.byte().argsort(descending=True, stable=True)


@dataclass(frozen=True)
class Selection:
    """For some heads, in memory linear in the length. A tile always keeps its own keys, causally.

    A selection has either `blocks`, or `columns` and `behind`: the others are empty.
    """

    columns: Tensor  # (heads, keys) booleans: every tile keeps key j
    behind: Tensor  # (heads, keys) booleans: the tile that starts at t keeps key t - 1 - r
    blocks: Tensor  # (heads, tiles, count): numbers of earlier tiles, and then of others where those run out
    window: int | None = None  # but for the columns, a query keeps only this many keys, its own included

    @classmethod
    def of_lines(cls, columns: Tensor, behind: Tensor, window: int | None = None) -> "Selection":
        return cls(columns, behind, columns.new_empty(len(columns), 0, 0, dtype=torch.long), window)

    @classmethod
    def of_blocks(cls, blocks: Tensor, key_count: int) -> "Selection":
        none = blocks.new_zeros(len(blocks), key_count, dtype=torch.bool)
        return cls(none, none, blocks)

    def counts(self, starts: range) -> Tensor:
        """(3, heads, tiles): how many columns, keys behind and keys in blocks lie before each tile."""
        positions = torch.arange(starts.start, starts.stop, TILE, device=self.columns.device)
        columns = pad(self.columns.cumsum(-1), (1, 0))[:, positions]
        behind = pad(self.behind.cumsum(-1), (1, 0))[:, positions]
        in_blocks = positions.clamp(max=self.blocks.shape[2] * TILE).expand_as(columns)
        return torch.stack([columns, behind, in_blocks])

    def work(self, starts: range) -> Tensor:
        """(heads,): the keys that a kernel visits, as a share of those that dense attention does."""
        visited = self.counts(starts).sum((0, 2)) + TILE * len(starts)
        return visited / (sum(starts) + TILE * len(starts))

    def filled(self, heads: Tensor) -> "Selection":
        """With every key for the marked heads of a selection of lines, and no window."""
        return replace(self, columns=self.columns | heads[:, None], behind=self.behind & ~heads[:, None])

    def mask(self, rows: Tensor, starts: range) -> Tensor:
        """(heads, rows, keys) booleans for the queries at the positions `rows`, which should be few."""
        heads, key_count = self.columns.shape
        rows = rows[:, None]
        keys = torch.arange(key_count, device=rows.device)
        distance = rows // TILE * TILE - 1 - keys
        kept = self.behind[:, distance.clamp(min=0)] | (distance < 0)
        if self.blocks.shape[2]:
            chosen = kept.new_zeros(heads, len(rows), -(-key_count // TILE))
            row_tiles = (rows[:, 0] - starts.start) // TILE
            chosen.scatter_(2, self.blocks[:, row_tiles], True)
            kept |= chosen[:, :, keys // TILE]
        if self.window is not None:
            kept &= rows - keys < self.window
        return (kept | self.columns[:, None]) & (keys <= rows)


class Group(NamedTuple):
    """Query heads that share a KV head and a pattern. The queries are the last tokens of the keys' sequence."""

    queries: Tensor  # (heads, tokens, size)
    keys: Tensor  # (tokens, size)
    values: Tensor
    selection: Selection
