"""All of a layer's routed experts in one native call, against their modules in turn."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from diffusers_unified.layers.experts import Experts, route
from diffusers_unified.layers.feed_forward import FusedSwiGLU, SwiGLU
from diffusers_unified.quantization.formats import Int4, Int8
from diffusers_unified.quantization.layers import replace_linear
from diffusers_unified.quantization.row_formats import RotatedInt8
from diffusers_unified.quantization.svdquant import SvdQuant

FORMATS = {
    "int4": lambda outputs, inputs: Int4(outputs, inputs, 32),
    "int8": Int8,
    "convrot": lambda outputs, inputs: RotatedInt8(outputs, inputs, 4, (outputs,)),
    "svdquant": lambda outputs, inputs: SvdQuant(outputs, inputs, 32, 2, False),
}


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def make_layer(network, format_name, width=76, inner_width=52):
    layer = Experts(network(width, inner_width) for _ in range(6))
    for name, module in list(layer.named_modules()):
        if isinstance(module, torch.nn.Linear) and format_name:
            quantize(layer, name, format_name)
    return layer


def quantize(layer, name, format_name):
    module = layer.get_submodule(name)
    weight = torch.randn(module.out_features, module.in_features) / module.in_features**0.5
    format = FORMATS[format_name](*weight.shape)
    if format_name == "convrot":
        codes, scales = Int8(*weight.shape).pack(weight).values()
        parts = {"weight": codes, "weight_scale": scales.float()}
    else:
        parts = format.pack(weight)
    replace_linear(layer, name, format).set_parts(parts)


def tokens(count, width=76):
    hidden = torch.randn(count, width)
    hidden[1::3] = 0
    hidden[2::3, 5] *= 300
    return hidden, *route(torch.randn(count, 6), top_k=3)


@pytest.mark.parametrize("network", [SwiGLU, FusedSwiGLU])
@pytest.mark.parametrize("format_name", ["int4", "int8", "convrot", None])
def test_one_call_equals_the_modules_in_turn(network, format_name, kernel, use_kernel):
    width, inner_width = (76, 52) if format_name else (520, 514)
    layer = make_layer(network, format_name, width, inner_width)
    for count in (1, 2, 16):
        hidden, chosen, weights = tokens(count, width)
        for dtype, error in ((torch.float32, 1e-5), (torch.bfloat16, 0.004)):
            if format_name is None and dtype != torch.float32:
                continue
            use_kernel("none")
            expected = layer(hidden.to(dtype).float(), chosen, weights)
            use_kernel(kernel)
            found = layer.run_natively(hidden.to(dtype), chosen, weights)
            assert found.dtype == dtype
            assert ((found - expected).norm(dim=1) <= error * expected.norm(dim=1)).all()


def test_the_bits_do_not_depend_on_how_the_experts_arrive_or_on_other_tokens(kernel, monkeypatch):
    layer, call = make_layer(FusedSwiGLU, "int4"), tokens(5)
    expected = layer(*call)
    assert torch.equal(layer(*(argument[3:4] for argument in call)), expected[3:4])
    together = layer.store.fetch_together

    def one_by_one_backwards(experts, indexes):
        for index in reversed(indexes):
            yield from together(experts, [index])

    monkeypatch.setattr(layer.store, "fetch_together", one_by_one_backwards)
    assert torch.equal(layer(*call), expected)


def test_another_ranks_expert_counts_as_zero(kernel):
    layer = make_layer(SwiGLU, "int8")
    hidden, chosen, weights = tokens(4)
    chosen[:, 1] = 6
    torch.testing.assert_close(layer.run_natively(hidden, chosen, weights), layer.run_in_turn(hidden, chosen, weights))


CHANGES = {
    "adapter": lambda layer: inject_adapter_in_model(LoraConfig(target_modules=["4.up_proj"]), layer),
    "hook": lambda layer: layer[4].up_proj.register_forward_hook(lambda *_: None),
    "bias": lambda layer: setattr(layer[4].up_proj, "bias", torch.nn.Parameter(torch.ones(52))),
    "another format": lambda layer: quantize(layer, "4.up_proj", "int8"),
    "a low-rank branch": lambda layer: quantize(layer, "4.up_proj", "svdquant"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_expert_that_does_more_than_its_matmuls_is_called_as_a_module(change, kernel):
    layer = make_layer(SwiGLU, "int4")
    CHANGES[change](layer)
    hidden, weights = torch.randn(1, 76), torch.ones(1, 2)
    assert layer.run_natively(hidden, torch.tensor([[0, 4]]), weights) is None
    assert layer.run_natively(hidden, torch.tensor([[0, 3]]), weights) is not None


def test_gradients_reach_the_tokens_and_the_router(kernel):
    layer = make_layer(SwiGLU, "int4")
    hidden, chosen, weights = tokens(1)
    with torch.enable_grad():
        mixed = layer(hidden.requires_grad_(), chosen, weights.requires_grad_())
        assert all(gradient.any() for gradient in torch.autograd.grad(mixed.sum(), [hidden, weights]))
