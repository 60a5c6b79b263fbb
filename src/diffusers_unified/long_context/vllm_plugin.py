"""The entry point that vLLM calls in each of its processes, and sparse prefill over its paged cache."""

import json
import math
import os
from itertools import pairwise
from typing import Protocol

from torch import Tensor
from transformers import PreTrainedConfig

from .sparse import SparsePrefill, choose_prefill

VARIABLE = "DIFFUSERS_UNIFIED_SPARSE_ATTENTION"


class PagedBatch(Protocol):
    """What is read of vLLM's attention metadata for one step."""

    causal: bool
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor


def register() -> None:
    """vLLM loads every installed plugin, so this one does nothing unless it is asked for."""
    if not os.environ.get(VARIABLE):
        return
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not current_platform.is_cpu():
        raise ValueError(
            f"{VARIABLE} is for vLLM's CPU build, and this one is for {current_platform.device_name}. Unset it."
        )
    register_backend(AttentionBackendEnum.CPU_ATTN, f"{__package__}.vllm_backend.SparseBackend")


def read_choice(config: PreTrainedConfig) -> SparsePrefill:
    """The variable holds a pattern's name, a file's path, or the arguments of `enable_sparse_attention` as JSON."""
    choice = os.environ[VARIABLE].strip()
    try:
        options = json.loads(choice) if choice.startswith("{") else {"pattern": choice}
        return choose_prefill(config, **options)
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {error}") from None


def attend_paged(
    prefill: SparsePrefill, layer: int, scale: float, queries: Tensor, cache: Tensor, batch: PagedBatch, output: Tensor
) -> None:
    """`queries` and `output` are (tokens of all requests, heads, size). `cache` already holds the new tokens.

    It is (pages, kv heads, page size, 2 * size). A page holds a head's keys, transposed, and then its values.
    """
    _, kv_heads, page_size, _ = cache.shape
    halves = cache.view(len(cache), kv_heads, 2, -1)
    query_ranges = pairwise(batch.query_start_loc.tolist())
    requests = zip(query_ranges, batch.seq_lens.tolist(), batch.block_table, strict=False)
    for (start, end), length, page_table in requests:
        if start >= end:
            continue
        page_count = math.ceil(length / page_size)
        keys, values = halves[page_table[:page_count]].permute(2, 1, 0, 3)
        keys = keys.unflatten(2, (-1, page_size)).mT.flatten(1, 2)[:, :length]
        values = values.unflatten(2, (page_size, -1)).flatten(1, 2)[:, :length]
        request_queries = queries[start:end].transpose(0, 1)
        output[start:end] = prefill(layer, request_queries, keys, values, scale).transpose(0, 1)
