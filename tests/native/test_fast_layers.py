"""A quantised model of transformers decodes with our layers as it does with its own."""

import copy
import random

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from diffusers_unified.native import operations
from diffusers_unified.quantization.fast_attention import LLAMA_LIKE
from diffusers_unified.quantization.fast_layers import AdoptedRMSNorm, use_fast_layers
from diffusers_unified.quantization.formats import Int8
from diffusers_unified.quantization.layers import QuantizedLinear, replace_linear
from diffusers_unified.quantization.unstacking import unstacked
from tests.models.test_causal_lm import MIXTURES, OTHERS, SIZES

MODEL_TYPES = {name: name.lower().replace("2moe", "2_moe").replace("3moe", "3_moe") for name in LLAMA_LIKE}


def build(model_type, **changes):
    torch.manual_seed(0)
    sizes = SIZES | (MIXTURES | OTHERS).get(model_type, {}) | {"num_hidden_layers": 2, "head_dim": 32} | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes)).eval().requires_grad_(False)
    for tensor in model.parameters():
        if tensor.ndim == 1:
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    return model


def with_fast_layers(model):
    """The original and its copy, both with one layer quantised."""
    weight = model.model.layers[0].self_attn.v_proj.weight
    layer = replace_linear(model, "model.layers.0.self_attn.v_proj", Int8(*weight.shape))
    layer.set_parts(layer.format.pack(weight))
    fast = copy.deepcopy(model)
    use_fast_layers(fast)
    return model, fast


def decoded_logits(model, ids=((5, 6, 7),), **options):
    ids = torch.tensor(ids)
    options |= {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, attention_mask=(ids != 299).long(), **options).logits)


@pytest.fixture
def native_attentions(monkeypatch):
    calls, attend = [], operations.attend
    monkeypatch.setattr(operations, "attend", lambda *arguments: calls.append(1) or attend(*arguments))
    return calls


@pytest.mark.parametrize("name", LLAMA_LIKE)
def test_each_known_model_decodes_natively_to_the_same_logits(name, kernel, native_attentions):
    model, fast = with_fast_layers(build(MODEL_TYPES[name]))
    assert type(model.model.layers[0].self_attn).__name__ == f"{name}Attention"
    torch.testing.assert_close(decoded_logits(copy.deepcopy(fast)), decoded_logits(model), atol=2e-4, rtol=0)
    assert len(native_attentions) == 2 * 4


@pytest.mark.parametrize(
    ("model_type", "changes", "options"),
    [
        ("mistral", {"sliding_window": 4}, {}),
        ("llama", {"head_dim": 16}, {}),
        ("llama", {}, {"ids": [(299, 6, 7)]}),
        ("llama", {}, {"ids": [(5, 6, 7), (8, 9, 10)]}),
        ("llama", {}, {"cache_implementation": "static"}),
        ("llama", {}, {"use_cache": False}),
        ("mixtral", {"hidden_size": 512}, {}),
    ],
)
def test_windows_padding_batches_caches_and_wide_routers(model_type, changes, options, kernel):
    model, fast = with_fast_layers(build(model_type, **changes))
    torch.testing.assert_close(decoded_logits(fast, **options), decoded_logits(model, **options), atol=2e-3, rtol=0)


@pytest.fixture
def whole_layers(monkeypatch):
    calls, run = [], operations.attention_layer
    monkeypatch.setattr(operations, "attention_layer", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "granitemoe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_in_one_call_has_the_bits_of_its_modules(model_type, dtype, kernel, whole_layers):
    _, fast = with_fast_layers(build(model_type, hidden_size=512, num_attention_heads=16).to(dtype))
    in_one_call = decoded_logits(fast)
    assert len(whole_layers) == 2 * 4
    for layer in fast.model.layers:
        layer.self_attn.k_proj.register_forward_hook(lambda *_: None)
    assert torch.equal(decoded_logits(fast), in_one_call)
    assert len(whole_layers) == 2 * 4


@torch.no_grad()
def test_caches_that_are_copied_or_cropped_stay_apart_and_contiguous(kernel, whole_layers):
    model, fast = with_fast_layers(build("llama", hidden_size=512, num_attention_heads=16))
    rng, branches = random.Random(0), [([], DynamicCache())]
    for step in range(60):
        tokens, cache = rng.choice(branches) if step > 20 else branches[0]
        if step > 20 and rng.random() < 0.3:
            duplicate = copy.copy(cache)
            duplicate.layers = [rng.choice([copy.copy, copy.deepcopy])(layer) for layer in cache.layers]
            branches.append((list(tokens), duplicate))
        if step > 20 and rng.random() < 0.2:
            cache.crop(-2)
            del tokens[-2:]
        tokens.append(rng.randrange(200))
        fast(torch.tensor([tokens[-1:]]), past_key_values=cache)
        assert cache.layers[0].keys.is_contiguous()
    assert len(whole_layers) == 2 * 59
    for tokens, cache in branches:
        expected = model(torch.tensor([tokens])).past_key_values
        for found, layer in zip(cache.layers, expected.layers, strict=True):
            torch.testing.assert_close((found.keys, found.values), (layer.keys, layer.values), atol=1e-3, rtol=0)


def save_a_copy(model):
    model.add_adapter(LoraConfig(target_modules=["down_proj"], modules_to_save=["o_proj"]))


def parametrise(model):
    for layer in model.model.layers:
        torch.nn.utils.parametrizations.weight_norm(layer.self_attn.o_proj)


@pytest.mark.parametrize("change", [save_a_copy, parametrise])
def test_a_projection_that_only_passes_a_weight_on_is_called_as_a_module(change, kernel, whole_layers):
    model, fast = with_fast_layers(build("llama", hidden_size=512, num_attention_heads=16))
    change(fast)
    torch.testing.assert_close(decoded_logits(fast.eval()), decoded_logits(model), atol=2e-3, rtol=0)
    assert not whole_layers


def test_a_model_that_is_not_quantised_keeps_its_layers():
    model = build("llama")
    classes = [type(module) for module in model.modules()]
    use_fast_layers(model)
    assert [type(module) for module in model.modules()] == classes


def test_only_a_plain_norm_is_adopted_and_mixed_dtypes_stay_its_own():
    class WithOffset(LlamaRMSNorm):
        def forward(self, hidden):
            return super().forward(hidden) + 0.01

    norms = [LlamaRMSNorm(8), Gemma2RMSNorm(8), Qwen3NextRMSNormGated(8), WithOffset(8)]
    use_fast_layers(torch.nn.ModuleList([*norms, QuantizedLinear(Int8(8, 8))]))
    assert [isinstance(norm, AdoptedRMSNorm) for norm in norms] == [True, False, False, False]
    hidden = torch.randn(2, 8).bfloat16()
    torch.testing.assert_close(norms[0](hidden), LlamaRMSNorm(8)(hidden), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "changes", "is_swiglu"),
    [("mixtral", {}, True), ("mixtral", {"hidden_act": "gelu"}, False), ("gpt_oss", {}, False)],
)
def test_only_swiglu_experts_run_in_one_call(model_type, changes, is_swiglu):
    experts = unstacked(build(model_type, **changes).model.layers[0].mlp.experts)
    assert experts[0].gate_is_first is (True if is_swiglu else None)
