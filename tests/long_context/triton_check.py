"""Run by `test_sparse.py`, in a process of its own."""

import torch

from diffusers_unified.long_context import triton_kernel
from diffusers_unified.long_context.patterns import AShape, BlockSparse, VerticalSlash
from tests.long_context import reference

CASES = ((1, 530, 530, 16, torch.float32), (2, 100, 700, 24, torch.float16))

torch.manual_seed(0)
for pattern in (AShape(70, 17), VerticalSlash(70, 101), BlockSparse(3)):
    for heads, query_count, key_count, size, dtype in CASES:
        queries = torch.randn(heads, query_count, size).to(dtype)
        keys, values = torch.randn(2, key_count, size).to(dtype)
        expected = reference.sparse_attention(
            [pattern] * heads, queries.float(), keys[None].float(), values[None].float(), 0.4
        )
        output = triton_kernel.attend(queries, keys, values, pattern.select(queries, keys, 0.4), 0.4)
        torch.testing.assert_close(output.float(), expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 5e-3)
        print("equal")
