"""Sparse attention against dense attention under the pattern's mask, and the caches against the CPU's."""

import pytest
import torch

from diffusers_unified import InfLLMCache, SnapKVCache, StreamingLLMCache, enable_sparse_attention
from diffusers_unified.long_context import tiled
from diffusers_unified.long_context.patterns import AShape, BlockSparse, VerticalSlash
from diffusers_unified.long_context.sparse import SparsePrefill
from tests import tiny
from tests.gpu.checks import TOLERANCES, assert_rows_close
from tests.long_context import reference
from tests.long_context.language_models import build, generate, tokens
from tests.marks import small_images

pytestmark = pytest.mark.gpu

every_pattern = pytest.mark.parametrize("pattern", [AShape(70, 17), VerticalSlash(70, 101), BlockSparse(3)], ids=repr)
every_shape = pytest.mark.parametrize("shape", [(530, 530, 128), (193, 700, 128), (150, 700, 24)], ids=str)


def random_case(pattern, shape, dtype, device, kv_heads=1):
    """Queries, keys and values on the device with heads first, then the scale and the expected output."""
    query_count, key_count, size = shape
    inputs = [torch.randn(2 * kv_heads, query_count, size), *torch.randn(2, kv_heads, key_count, size)]
    inputs = [part.to(dtype) for part in inputs]
    scale = size**-0.5
    expected = reference.sparse_attention([pattern] * 2 * kv_heads, *(part.float() for part in inputs), scale)
    return *(part.to(device) for part in inputs), scale, expected


def check_kernel(attend, pattern, shape, dtype, device):
    queries, keys, values, scale, expected = random_case(pattern, shape, dtype, device)
    selection = pattern.select(queries, keys[0], scale)
    assert_rows_close(attend(queries, keys[0], values[0], selection, scale), expected, TOLERANCES[dtype])


@every_pattern
@every_shape
def test_the_triton_kernel(pattern, shape, triton_dtype, device):
    from diffusers_unified.long_context import triton_kernel

    check_kernel(triton_kernel.attend, pattern, shape, triton_dtype, device)


@every_pattern
@every_shape
def test_the_tiled_path(pattern, shape, dtype, device):
    check_kernel(tiled.attend, pattern, shape, dtype, device)


@every_pattern
def test_a_prefill_with_several_kv_heads(pattern, dtype, device):
    *arguments, expected = random_case(pattern, (900, 1100, 128), dtype, device, kv_heads=2)
    assert_rows_close(SparsePrefill([[pattern] * 4], 0)(0, *arguments), expected, TOLERANCES[dtype])


def sparse_model():
    model = build()
    enable_sparse_attention(model, "a-shape", sink=4, window=40, min_length=0)
    return model


@pytest.mark.parametrize("chunk", [None, 200])
def test_a_language_model_equals_the_cpus(chunk, device):
    ids = tokens(600)
    found = generate(sparse_model().to(device), ids.to(device), prefill_chunk_size=chunk)
    assert_rows_close(found, generate(sparse_model(), ids), 2e-3)


def test_a_cache_on_the_host_under_a_sparse_prefill(device):
    if device.type != "cuda":
        pytest.skip("transformers offloads a cache only from a CUDA device")
    model, ids = sparse_model().to(device), tokens(600).to(device)
    offloaded = generate(model, ids, cache_implementation="offloaded", prefill_chunk_size=200)
    assert_rows_close(offloaded, generate(model, ids), 2e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (StreamingLLMCache, {"sink": 4, "window": 128}),
        (SnapKVCache, {"capacity": 128, "window": 16}),
        (InfLLMCache, {"window": 128, "blocks": 2}),
    ],
)
def test_a_bounded_cache_equals_the_cpus(kind, options, device):
    def logits(place):
        model = build().to(place)
        return generate(model, tokens(900).to(place), past_key_values=kind(model, **options))

    assert_rows_close(logits(device), logits("cpu"), 2e-3)


@small_images
def test_a_pipeline_equals_the_cpus(name, device):
    images = []
    for place in ("cpu", str(device)):
        pipe = tiny.load(name, device_map=place)
        enable_sparse_attention(pipe, "a-shape", sink=4, window=20, min_length=0)
        images.append(tiny.draw(pipe, "a red fox in the snow " * 30).cpu())
    tiny.assert_same(*images, atol=2e-3)
