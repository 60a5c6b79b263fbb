"""torch's attention kernels, as the models call them, against plain arithmetic in float64."""

import pytest
import torch

from diffusers_unified.layers.attention import KVCache, PackedAttention, Run, Segment, attend_causally
from tests.gpu.checks import TOLERANCES, assert_rows_close
from tests.long_context import reference

pytestmark = pytest.mark.gpu

HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 128


def random_inputs(query_count, key_count, dtype):
    queries = torch.randn(HEADS, query_count, HEAD_SIZE).to(dtype)
    return queries, *torch.randn(2, KV_HEADS, key_count, HEAD_SIZE).to(dtype)


def exact_attention(inputs, mask):
    return reference.attend(*(part.double() for part in inputs), mask, HEAD_SIZE**-0.5)


@pytest.mark.parametrize("past", [0, 7, 300])
@pytest.mark.parametrize("rows", [1, 2, 33, 64, 65, 97, 129, 193, 256 + 1, 256 + 33, 256 + 65, 256 + 129, 256 + 193])
def test_causal_attention_after_a_past(rows, past, dtype, device):
    """With 33, 65, 97, 129 or 193 rows in the last chunk, the memory-efficient kernel's last block has one query.

    If the keys are expanded over the heads, torch then gives that query the mask of the first.
    """
    inputs = random_inputs(rows, past + rows, dtype)
    mask = torch.ones(rows, past + rows, dtype=torch.bool).tril(past)
    found = attend_causally(*(part.to(device) for part in inputs))
    assert_rows_close(found, exact_attention(inputs, mask), TOLERANCES[dtype])


@pytest.mark.parametrize(("image_rows", "text_rows"), [(256, 33), (257, 65), (65, 129), (1025, 193)])
def test_text_and_an_image_in_one_pass_and_their_gradients(image_rows, text_rows, dtype, device):
    runs = Run(21, causal=True), Run(image_rows, causal=False), Run(text_rows, causal=True)
    length = sum(run.length for run in runs)
    mask = torch.ones(length, length, dtype=torch.bool).tril()
    mask[21 : 21 + image_rows, 21 : 21 + image_rows] = True
    inputs = random_inputs(length, length, dtype)
    upstream = torch.randn(HEADS, length, HEAD_SIZE).to(dtype)
    exact_inputs = [part.double().requires_grad_() for part in inputs]
    expected = exact_attention(exact_inputs, mask)
    expected.backward(upstream.double())

    def attend(parts):
        attention = PackedAttention([Segment(KVCache(), 0, runs)])
        return attention(0, *(part.transpose(0, 1) for part in parts)).transpose(0, 1)

    moved = [part.detach().to(device).requires_grad_() for part in inputs]
    with torch.no_grad():
        assert_rows_close(attend(moved), expected, TOLERANCES[dtype])
    attend(moved).backward(upstream.to(device))
    for found, exact in zip(moved, exact_inputs, strict=True):
        # By head, since the first query's gradient is zero.
        assert_rows_close(found.grad.flatten(1), exact.grad.flatten(1), TOLERANCES[dtype])
