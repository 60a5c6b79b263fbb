"""Without vLLM, whose CPU build is not on PyPI under its name: `benchmarks/long_vllm.py` runs the rest."""

import sys
from types import SimpleNamespace

import pytest
import torch

from diffusers_unified.long_context import vllm_plugin
from diffusers_unified.long_context.patterns import AShape, BlockSparse
from diffusers_unified.long_context.sparse import SparsePrefill
from tests.long_context import reference
from tests.long_context.language_models import build
from tests.tiny import assert_same


def test_requests_in_scattered_pages_equal_each_alone():
    torch.manual_seed(0)
    lengths, counts, pattern = [500, 70, 330], [130, 1, 330], AShape(8, 40)
    tables, cache = torch.randperm(48).view(3, 16), torch.full((48, 2, 32, 16), torch.nan)
    queries, expected = torch.randn(sum(counts), 4, 8), []
    for table, length, own in zip(tables, lengths, queries.split(counts), strict=True):
        keys, values = torch.randn(2, 2, length, 8)
        for token in range(length):
            page = cache[table[token // 32]].view(2, 2, -1)
            page[:, 0].view(2, 8, 32)[:, :, token % 32] = keys[:, token]
            page[:, 1].view(2, 32, 8)[:, token % 32] = values[:, token]
        patterns = [pattern if len(own) > 1 else AShape(0, length)] * 4
        expected.append(reference.sparse_attention(patterns, own.transpose(0, 1), keys, values, 0.3).transpose(0, 1))
    batch = SimpleNamespace(
        query_start_loc=torch.tensor([0, 130, 131, 461]), seq_lens=torch.tensor(lengths), block_table=tables
    )
    vllm_plugin.attend_paged(SparsePrefill([[pattern] * 4], 0), 0, 0.3, queries, cache, batch, output := queries * 0)
    assert_same(output, torch.cat(expected))


def test_the_variable_chooses_the_pattern(monkeypatch):
    config = build().config
    monkeypatch.setenv(vllm_plugin.VARIABLE, "a-shape")
    assert vllm_plugin.read_choice(config) == SparsePrefill([[AShape()] * 4] * 2)
    monkeypatch.setenv(vllm_plugin.VARIABLE, '{"pattern": "block-sparse", "blocks": 9, "min_length": 5}')
    assert vllm_plugin.read_choice(config) == SparsePrefill([[BlockSparse(9)] * 4] * 2, 5)
    monkeypatch.setenv(vllm_plugin.VARIABLE, "{broken")
    with pytest.raises(ValueError, match=vllm_plugin.VARIABLE):
        vllm_plugin.read_choice(config)


def test_without_the_variable_the_plugin_does_not_touch_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.delenv(vllm_plugin.VARIABLE, raising=False)
    vllm_plugin.register()
    monkeypatch.setenv(vllm_plugin.VARIABLE, "a-shape")
    with pytest.raises(ImportError):
        vllm_plugin.register()
