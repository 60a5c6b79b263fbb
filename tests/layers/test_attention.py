import random

import pytest
import torch

from diffusers_unified.layers import attention
from diffusers_unified.layers.attention import KVCache, PackedAttention, Run, Segment
from diffusers_unified.layers.rotary import rotary_angles


def dense_attention(queries, keys, values, runs):
    mask, start = torch.ones(len(keys), len(keys), dtype=torch.bool).tril(), 0
    for run in runs:
        mask[start : start + run.length, start : start + run.length] |= not run.causal
        start += run.length
    keys, values = (part.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1) for part in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) / queries.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), values)


@pytest.mark.parametrize("seed", range(25))
def test_any_runs_cut_anywhere_equal_dense_attention(seed, monkeypatch):
    monkeypatch.setattr(attention, "_MASKED_ROWS", 7)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    runs = [Run(rng.choice([1, 2, 20, 70]), rng.random() < 0.6) for _ in range(rng.randint(2, 5))]
    length, kv_heads, cut = sum(run.length for run in runs), rng.choice([1, 2]), rng.randint(1, len(runs) - 1)
    queries, (keys, values) = torch.randn(length, kv_heads * rng.choice([1, 3]), 8), torch.randn(2, length, kv_heads, 8)
    past, first = sum(run.length for run in runs[:cut]), KVCache()

    # The second segment forks from the first in the same pass; a later pass continues the first.
    forked = [Segment(first, 0, tuple(runs[:cut])), Segment(KVCache(), past, tuple(runs[cut:]), source=first)]
    together = PackedAttention(forked)(0, queries, keys, values)
    continued = PackedAttention([Segment(first, past, tuple(runs[cut:]))])(
        0, queries[past:], keys[past:], values[past:]
    )

    expected = dense_attention(queries, keys, values, runs)
    torch.testing.assert_close(together, expected)
    torch.testing.assert_close(continued, expected[past:])


def test_neighbouring_large_positions_keep_their_own_angles():
    angles = rotary_angles(torch.tensor([256, 257]), 8, 1e4)
    assert angles.dtype == torch.float32
    assert angles[:, 0].tolist() == [256, 257]
