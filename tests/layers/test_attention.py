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


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (4, 1), (32, 1), (2, 2)])
@pytest.mark.parametrize("run", [Run(65, True), Run(257, True), Run(65, False), Run(1, True)], ids=repr)
def test_only_is_causal_calls_get_keys_with_a_stride_of_zero(heads, kv_heads, run, monkeypatch):
    """With a mask, CUDA's memory-efficient kernel gives such keys' 65th query the first one's mask."""

    def record(queries, keys, values, attn_mask=None, **options):
        calls.append((attn_mask, keys.stride() + values.stride()))
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, attn_mask, **options)

    calls, runs = [], (Run(9, False), run)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", record)
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(9 + run.length, heads, 8), torch.randn(2, 9 + run.length, kv_heads, 8)
    output = PackedAttention([Segment(KVCache(), 0, runs)])(0, queries, keys, values)
    torch.testing.assert_close(output, dense_attention(queries, keys, values, runs))
    masks = [mask for mask, _ in calls if mask is not None]
    assert bool(masks) == (run.causal and run.length > 1)
    assert all(len(mask) <= 1024 for mask in masks)
    assert all(0 not in strides for _, strides in calls)
