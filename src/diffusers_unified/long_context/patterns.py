"""The sparse patterns. Each looks at some heads' queries and their shared keys, and selects keys."""

from dataclasses import dataclass, field, fields
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layers.attention import causal_weights
from .selection import TILE, Selection, tile_starts

_FORCED_COLUMNS = 30
_FORCED_DIAGONALS = 100
_FEWEST_DIAGONALS = 50
_SCORED_TILES = 256  # at a time, so that no table of scores grows with the square of the length
_NEARLY_FULL = 0.8  # of dense attention's work: from here on, gathering keys costs more than skipping saves


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"`{name}` is {value!r}; expected a whole number of at least {least}.")


@dataclass(frozen=True)
class Pattern:
    name: ClassVar[str]

    def __post_init__(self) -> None:
        for option in fields(self):
            check_count(option.name, getattr(self, option.name), option.metadata.get("least", 1))

    def select(self, queries: Tensor, keys: Tensor, scale: float) -> Selection | None:
        """`queries` (heads, tokens, size) are the last tokens of `keys` (tokens, size). None stands for every key."""
        raise NotImplementedError


@dataclass(frozen=True)
class Dense(Pattern):
    name = "dense"

    def select(self, queries: Tensor, keys: Tensor, scale: float) -> None:
        return None


@dataclass(frozen=True)
class AShape(Pattern):
    """The first `sink` keys, and the last `window` up to the query."""

    name = "a-shape"
    sink: int = field(default=128, metadata={"least": 0})
    window: int = 3968

    def select(self, queries: Tensor, keys: Tensor, scale: float) -> Selection | None:
        if _nearly_full(self.sink + self.window, queries.shape[1], len(keys)):
            return None
        return self.selection(len(queries), keys)

    def selection(self, heads: int, keys: Tensor) -> Selection:
        numbers = torch.arange(len(keys), device=keys.device).expand(heads, -1)
        return Selection.of_lines(numbers < self.sink, numbers < self.window - 1, self.window)


@dataclass(frozen=True)
class VerticalSlash(Pattern):
    """The keys and the distances to which the last queries attend most. A lone diagonal costs a whole tile."""

    name = "vertical-slash"
    columns: int = 3000
    diagonals: int = 256

    def select(self, queries: Tensor, keys: Tensor, scale: float) -> Selection | None:
        if _nearly_full(max(self.columns, self.diagonals), queries.shape[1], len(keys)):
            return None
        weights = causal_weights(queries[:, -TILE:], keys, scale)
        columns = _top_mask(weights.sum(1), max(self.columns, _FORCED_COLUMNS), _FORCED_COLUMNS)
        diagonals = _top_mask(_diagonal_sums(weights), max(self.diagonals, _FEWEST_DIAGONALS), _FORCED_DIAGONALS)
        # Diagonal d gives the tile at t the keys [t - d, t - d + TILE): key t - 1 - r needs a d in (r, r + TILE].
        running = pad(diagonals, (0, TILE)).cumsum(-1)
        selection = Selection.of_lines(columns, running[:, TILE:] > running[:, :-TILE])
        work = selection.work(tile_starts(queries.shape[1], len(keys)))
        return selection.filled(work >= _NEARLY_FULL)


@dataclass(frozen=True)
class BlockSparse(Pattern):
    """For each tile, the `blocks` tiles whose mean key best matches its mean query: the first and its own always."""

    name = "block-sparse"
    blocks: int = field(default=100, metadata={"least": 2})

    def select(self, queries: Tensor, keys: Tensor, scale: float) -> Selection | None:
        if _nearly_full(self.blocks * TILE, queries.shape[1], len(keys)):
            return None
        starts = tile_starts(queries.shape[1], len(keys))
        # Padding scales a tile's mean query, which does not change its ranking.
        padding = (0, 0, len(keys) - queries.shape[1] - starts.start, -len(keys) % TILE)
        mean_queries = pad(queries, padding).unflatten(1, (-1, TILE)).mean(2, dtype=torch.float32)
        mean_keys = keys[: starts[-1]].unflatten(0, (-1, TILE)).mean(1, dtype=torch.float32)
        numbers = torch.arange(len(mean_keys) + 1, device=keys.device)
        query_tile_numbers = numbers[starts.start // TILE :, None]
        chunks = zip(mean_queries.split(_SCORED_TILES, 1), query_tile_numbers.split(_SCORED_TILES), strict=True)
        chosen = []
        for chunk_queries, chunk_numbers in chunks:
            scores = chunk_queries @ mean_keys.T
            scores[:, :, 0] = torch.inf
            scores.masked_fill_(numbers[:-1] >= chunk_numbers, -torch.inf)
            chosen.append(scores.topk(self.blocks - 1).indices)
        return Selection.of_blocks(torch.cat(chosen, dim=1), len(keys))


PATTERNS: dict[str, type[Pattern]] = {kind.name: kind for kind in (AShape, VerticalSlash, BlockSparse, Dense)}


def make_pattern(name: object, budget: dict[str, int]) -> Pattern:
    if not isinstance(name, str) or name not in PATTERNS:
        raise ValueError(f"{name!r} is not a pattern; expected one of {', '.join(map(repr, PATTERNS))}.")
    known = [option.name for option in fields(PATTERNS[name])]
    unknown = [key for key in budget if key not in known]
    if unknown:
        raise ValueError(f"{name!r} has no option {unknown[0]!r}. Its options: {', '.join(known) or 'none'}.")
    return PATTERNS[name](**budget)


def _nearly_full(kept: int, query_count: int, key_count: int) -> bool:
    """Whether `kept` keys for each query are nearly all that the queries may see."""
    past = key_count - query_count
    skipped = max(key_count - kept, 0) ** 2 - max(past - kept, 0) ** 2
    return skipped <= (1 - _NEARLY_FULL) * (key_count**2 - past**2)


def _diagonal_sums(weights: Tensor) -> Tensor:
    """(heads, rows, keys) of the last rows -> (heads, keys), by the distance from query to key."""
    heads, rows, keys = weights.shape
    # With each row read one key later than the one above, diagonals are columns. What a row lacks at its start comes
    # from the end of the row above, which is that query's future and so zero. The first row has none above it.
    skewed = weights.as_strided((heads, rows - 1, keys), (rows * keys, keys + 1, 1), keys + 2 - rows)
    first_row = pad(weights[:, 0], (rows - 1, 1 - rows))
    return (skewed.sum(1) + first_row).flip(-1)


def _top_mask(scores: Tensor, count: int, forced: int) -> Tensor:
    """Marks `count` in each row: the first `forced`, and then the highest."""
    count = min(count, scores.shape[1])
    scores[:, : min(forced, count)] = torch.inf
    highest = scores.topk(count, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, highest, True)
