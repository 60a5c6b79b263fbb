import re

import pytest
import torch
from transformers import QuantizedCache, cache_utils

from diffusers_unified import enable_sparse_attention
from tests.long_context.language_models import build, generate, save_with_tokenizer, tokens
from tests.tiny import ROOT, assert_different, assert_same, recorded


def test_the_snippets_of_the_manual_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_tokenizer(build(num_hidden_layers=1), tmp_path / "model")
    (tmp_path / "book.txt").write_text("a red dog " * 350, encoding="utf-8")
    names = {}
    page = (ROOT / "docs" / "long-context.md").read_text(encoding="utf-8")
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet.replace("ibm-granite/granite-3.1-1b-a400m-instruct", "model"), names)
    assert names["output"].shape == names["answer"].shape == (1, 1050 + 20)
    assert names["loss"].isfinite()
    assert names["stretched"].config.rope_parameters["factor"] == 4


def sparse_model():
    enable_sparse_attention(model := build(), "a-shape", sink=4, window=40, min_length=0)
    return model


def test_chunks_bound_the_mlp_and_norms_and_only_last_tokens_get_logits():
    model, ids = sparse_model(), tokens(600)
    whole, layer = generate(model, ids), model.model.layers[0]
    with recorded(layer.mlp) as mlp, recorded(layer.input_layernorm) as norm, recorded(model.lm_head) as head:
        assert_same(generate(model, ids, prefill_chunk_size=200), whole, 1e-3)
    assert [max(part.shape[1] for part in inputs) for inputs in (mlp, norm, head)] == [200, 200, 1]


@pytest.mark.skipif(not hasattr(cache_utils, "Fp8QuantizedLayer"), reason="this transformers has no fp8 cache")
def test_an_fp8_cache_under_a_sparse_prefill():
    model, ids = sparse_model(), tokens(600)
    exact, rounded = (
        generate(model, ids, 2),
        generate(model, ids, 2, past_key_values=QuantizedCache("fp8", model.config)),
    )
    assert_same(rounded[:, 0], exact[:, 0])
    assert_different(rounded[:, 1], exact[:, 1])
    assert torch.cosine_similarity(rounded[0, 1], exact[0, 1], dim=0) > 0.95
    chunked = generate(model, ids, 1, past_key_values=QuantizedCache("fp8", model.config), prefill_chunk_size=200)
    assert_different(chunked[:, 0], exact[:, 0])  # later chunks read the rounded keys
    assert torch.cosine_similarity(chunked[0, 0], exact[0, 0], dim=0) > 0.95


def test_a_linear_rope_factor_scales_distances():
    model, ids = build(), tokens(100)
    scaled = build(rope_parameters=model.config.rope_parameters | {"rope_type": "linear", "factor": 4.0})
    assert_same(scaled(ids).logits, model(ids, position_ids=torch.arange(100)[None] / 4).logits, 1e-3)
