"""The patterns as plain masks, from their definitions, and dense attention under a mask."""

import torch

from diffusers_unified.long_context.patterns import AShape, BlockSparse, VerticalSlash


def attend(queries, keys, values, mask, scale):
    """Heads first. `mask` is (heads or 1, queries, keys)."""
    keys, values = (part.repeat_interleave(len(queries) // len(keys), dim=0) for part in (keys, values))
    return (queries @ keys.mT * scale).masked_fill(~mask, -torch.inf).softmax(-1) @ values


def positions(queries, keys):
    return torch.arange(len(keys) - len(queries), len(keys))[:, None], torch.arange(len(keys))


def a_shape(pattern, queries, keys, scale):
    i, j = positions(queries, keys)
    return (j < pattern.sink) | (i - j < pattern.window)


def vertical_slash(pattern, queries, keys, scale):
    i, j = positions(queries, keys)
    weights = (queries[-64:] @ keys.T * scale).masked_fill(j > i[-64:], -torch.inf).softmax(-1)
    columns = weights.sum(0)
    diagonals = torch.zeros(len(keys)).index_add_(0, (i[-64:] - j).clamp(min=0).flatten(), weights.flatten())
    columns[:30] = torch.inf
    diagonals[:100] = 1e6 - torch.arange(100)
    kept = torch.isin(j, columns.topk(max(pattern.columns, 30)).indices).repeat(len(i), 1)
    starts, tile_of_row = (i[:, 0] // 64 * 64).unique(return_inverse=True)
    first = starts[:, None, None] - diagonals.topk(max(pattern.diagonals, 50)).indices[:, None]
    return kept | ((j >= first) & (j < first + 64)).any(1)[tile_of_row]


def block_sparse(pattern, queries, keys, scale):
    i, j = positions(queries, keys)
    means = torch.stack([block.mean(0) for block in keys.split(64)])
    kept = torch.zeros(len(i), len(j), dtype=torch.bool)
    for block in (i // 64).unique().tolist():
        rows = i[:, 0] // 64 == block
        scores = means[: block + 1] @ queries[rows].mean(0)
        scores[[0, block]] = torch.inf
        kept[rows] = torch.isin(j // 64, scores.topk(min(pattern.blocks, block + 1)).indices)
    return kept


def mask(pattern, queries, keys, scale):
    """(queries, keys) for one head."""
    i, j = positions(queries, keys)
    rule = {AShape: a_shape, VerticalSlash: vertical_slash, BlockSparse: block_sparse}[type(pattern)]
    return rule(pattern, queries, keys, scale) & (j <= i)


def sparse_attention(patterns, queries, keys, values, scale):
    group = len(queries) // len(keys)
    masks = [mask(pattern, queries[head], keys[head // group], scale) for head, pattern in enumerate(patterns)]
    return attend(queries, keys, values, torch.stack(masks), scale)


def random_pattern(rng):
    return rng.choice(
        [
            AShape(rng.choice([0, 1, 30, 70]), rng.choice([1, 17, 64, 65, 130])),
            VerticalSlash(rng.choice([1, 40, 90]), rng.choice([1, 70, 101, 103])),
            BlockSparse(rng.choice([2, 3, 4])),
        ]
    )
