import os
import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from diffusers_unified.layers.attention import attend_causally
from diffusers_unified.long_context import patterns, tiled
from diffusers_unified.long_context.patterns import AShape, BlockSparse, Dense, VerticalSlash
from diffusers_unified.long_context.selection import tile_starts
from diffusers_unified.long_context.sparse import SparsePrefill
from tests.long_context import reference
from tests.peak_memory import peak_bytes
from tests.tiny import assert_different, assert_same, run_python

SMALL = [AShape(16, 100), VerticalSlash(40, 102), BlockSparse(3)]


def random_inputs(heads, kv_heads, queries, keys, size=8):
    torch.manual_seed(keys)
    return torch.randn(heads, queries, size), *torch.randn(2, kv_heads, keys, size)


@pytest.mark.parametrize("seed", range(40))
def test_each_heads_pattern_equals_dense_attention_under_its_mask(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(patterns, "_NEARLY_FULL", 9.0)
    monkeypatch.setattr(patterns, "_SCORED_TILES", 3)
    monkeypatch.setattr(tiled, "_THREAD_BYTES", rng.choice([1, 30000, 2**22]))
    length, kv_heads, group = rng.choice([320, 321, 383, rng.randint(260, 900)]), rng.choice([1, 2]), rng.choice([1, 3])
    inputs = random_inputs(kv_heads * group, kv_heads, rng.choice([length, 65, rng.randint(65, length)]), length)
    choices = [reference.random_pattern(rng) for _ in range(2)]
    heads, scale = [rng.choice(choices) for _ in range(kv_heads * group)], rng.uniform(0.2, 1)

    assert_same(SparsePrefill([heads], 0)(0, *inputs, scale), reference.sparse_attention(heads, *inputs, scale), 1e-5)

    queries, keys = inputs[0][:1], inputs[1][0]
    rows = torch.arange(length - queries.shape[1], length)
    scored_by_search = heads[0].select(queries, keys, scale).mask(rows, tile_starts(len(rows), length))
    assert torch.equal(scored_by_search[0], reference.mask(heads[0], queries[0], keys, scale))


@pytest.mark.parametrize(
    ("pattern", "queries", "keys", "min_length"),
    [
        (AShape(1, 1), 300, 300, 301),  # a short prompt
        (AShape(1, 1), 64, 600, 0),  # a short follow-up
        (Dense(), 200, 300, 0),
        (AShape(30, 150), 300, 300, 0),  # the others are nearly full
        (BlockSparse(3), 300, 300, 0),
        (VerticalSlash(290, 50), 100, 300, 0),
        (VerticalSlash(30, 130), 600, 600, 0),  # once its diagonals are widened
    ],
)
def test_where_skipping_would_not_pay_attention_is_dense(pattern, queries, keys, min_length):
    inputs = random_inputs(2, 1, queries, keys)
    assert_same(SparsePrefill([[pattern] * 2], min_length)(0, *inputs), attend_causally(*inputs), 1e-6)


def test_gradients_are_dense_attentions():
    queries, keys, values = random_inputs(1, 1, 600, 600)
    prefill = SparsePrefill([[SMALL[1]]], 0)
    assert_different(prefill(0, queries, keys, values), attend_causally(queries, keys, values))
    assert torch.equal(prefill(0, queries.requires_grad_(), keys, values), attend_causally(queries, keys, values))


@pytest.mark.parametrize("pattern", SMALL)
def test_work_and_memory_grow_linearly(pattern):
    def cost(length):
        inputs, prefill = random_inputs(1, 1, length, length), SparsePrefill([[pattern]])
        with FlopCounterMode(display=False) as counter:
            prefill(0, *inputs)
        return counter.get_total_flops(), peak_bytes(lambda: prefill(0, *inputs))

    (short_work, short_bytes), (long_work, long_bytes) = cost(2048), cost(8192)
    assert 3 * short_work < long_work < min(5.5 * short_work, 0.15 * 2 * 8 * 8192**2)
    assert long_bytes < min(4.2 * short_bytes, 8192**2 / 2)


@pytest.mark.parametrize("pattern", SMALL)
def test_half_precision_and_another_default_device(pattern):
    inputs = [part.bfloat16() for part in random_inputs(2, 1, 500, 700)]
    expected = reference.sparse_attention([pattern] * 2, *(part.float() for part in inputs), 8**-0.5)
    with torch.device("meta"):
        output = SparsePrefill([[pattern] * 2], 0)(0, *inputs)
    assert output.dtype == torch.bfloat16
    assert_same(output.float(), expected, 0.02)


@pytest.mark.parametrize("pattern", SMALL)
def test_selecting_reads_nothing_back(pattern):
    queries, keys = torch.empty(4, 2**17, 128, device="meta"), torch.empty(2**17, 128, device="meta")
    assert pattern.select(queries, keys, 1.0).counts(tile_starts(2**17, 2**17)).shape == (3, 4, 2**11)


def test_bfloat16_keeps_the_small_differences_between_large_scores(monkeypatch):
    monkeypatch.setattr(tiled, "matmul_dtype", lambda queries: queries.dtype)
    queries, keys, values = random_inputs(1, 1, 500, 500, size=64)
    queries[:, :, 0] = keys[:, :, 0] = 32  # as a large bias does in Qwen2: every score is near 128
    inputs = [part.bfloat16() for part in (queries, keys, values)]
    expected = reference.sparse_attention(SMALL[:1], *(part.float() for part in inputs), 64**-0.5)
    error = SparsePrefill([SMALL[:1]], 0)(0, *inputs) - expected
    assert error.norm() < 0.01 * expected.norm()


def test_a_layer_reads_back_once_whatever_its_heads(monkeypatch):
    """A meta tensor has no values, so any other read fails."""
    inputs = random_inputs(6, 2, 600, 600)
    prefill = SparsePrefill([SMALL * 2], 0)
    reads = []
    to_list = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(to_list(tensor)) or reads[-1])
    prefill(0, *inputs)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: reads.pop())
    assert len(reads) == 1
    assert prefill(0, *(part.to("meta") for part in inputs)).shape == inputs[0].shape


def test_a_share_of_the_heads_takes_one_pattern_but_not_several():
    inputs = random_inputs(2, 1, 600, 600)
    whole = SparsePrefill([SMALL[:1] * 2], 0)(0, *inputs)
    assert torch.equal(SparsePrefill([SMALL[:1] * 4], 0)(0, *inputs), whole)
    with pytest.raises(ValueError, match="patterns for 4 heads, but this process computes 2"):
        SparsePrefill([SMALL[:2] * 2], 0)(0, *inputs)


def test_the_triton_kernel_equals_dense_attention_under_the_mask():
    """In Triton's interpreter, which must be chosen before Triton is imported."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    assert run_python("-m", "tests.long_context.triton_check", env=environment).split() == ["equal"] * 6
