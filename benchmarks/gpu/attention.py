"""Each sparse pattern beside torch's dense attention."""

from collections.abc import Iterator
from functools import partial

import torch

from diffusers_unified.long_context.patterns import make_pattern
from diffusers_unified.long_context.selection import tile_starts
from diffusers_unified.long_context.sparse import SparsePrefill

from ..long_speed import dense
from ..timing import in_turns, seconds
from .report import milliseconds
from .runner import Row
from .sizes import Setup


@torch.no_grad()
def compare_with_dense(setup: Setup, length: int) -> Iterator[Row]:
    heads, kv_heads, head_size = setup.sizes.attention
    random = partial(torch.randn, device=setup.device, dtype=torch.bfloat16)
    queries, (keys, values) = random(heads, length, head_size), random(2, kv_heads, length, head_size)
    scale = head_size**-0.5
    for name, options in setup.sizes.pattern_options.items():
        pattern = make_pattern(name, options)
        sparse = partial(SparsePrefill([[pattern] * heads]), 0)
        calls = [partial(attend, queries, keys, values, scale) for attend in (dense, sparse)]
        dense_time, sparse_time = in_turns([partial(seconds, call) for call in calls], min(3, setup.sizes.repeats))
        selection = pattern.select(queries[: heads // kv_heads], keys[0], scale)
        yield {
            "Tokens": str(length),
            "Pattern": name,
            "Share of the keys": f"{selection.work(tile_starts(length, length)).mean():.1%}",
            "Dense": milliseconds(dense_time),
            "Sparse": milliseconds(sparse_time),
            "Speed-up": f"{dense_time / sparse_time:.2f}x",
        }
