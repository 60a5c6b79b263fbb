"""Adapters on the device, against weights that had the update added on the CPU."""

import pytest
import torch

from diffusers_unified import QuantizationConfig
from tests import tiny
from tests.gpu.checks import TIERS, placement
from tests.lora.test_adapters import keyed, merged, random_pairs
from tests.marks import no_official_prompt, small_images

pytestmark = [pytest.mark.gpu, small_images]


def assert_generates(pipe, expected):
    tiny.assert_same(tiny.draw(pipe).cpu(), expected, atol=1e-3)


@pytest.mark.parametrize("tier", TIERS)
def test_stack_fuse_unfuse_and_unload(name, tier, device):
    original = tiny.load(name)
    speed, style = (random_pairs(original, seed) for seed in range(2))
    plain, adapted = tiny.draw(original), merged(name, (speed, 1.0), (style, 0.5))
    assert (adapted - plain).abs().max() > 0.01
    pipe = tiny.load(name, **placement(tier, device))
    pipe.load_lora_weights(keyed(speed), "speed")
    pipe.load_lora_weights(keyed(style), "style")
    pipe.set_adapters(["speed", "style"], [1.0, 0.5])
    assert_generates(pipe, adapted)
    pipe.fuse_lora()
    assert_generates(pipe, adapted)
    pipe.unfuse_lora()
    assert_generates(pipe, adapted)
    pipe.unload_lora_weights()
    assert_generates(pipe, plain)


@no_official_prompt
def test_an_adapter_on_a_quantised_base(name, device, tmp_path):
    pairs = keyed(random_pairs(tiny.load(name)))
    original = tiny.load(name, quantization_config=QuantizationConfig(modules="all"))
    original.save_pretrained(tmp_path)
    original.load_lora_weights(pairs)
    pipe = tiny.load(tmp_path, device_map=str(device))
    pipe.load_lora_weights(pairs)
    assert_generates(pipe, tiny.draw(original))


def test_an_adapter_on_experts_that_have_already_run_in_bfloat16(name, device):
    """That run may have stacked the experts for the grouped kernel, which knows nothing of adapters."""
    original = tiny.load(name)
    pairs = {}
    for module, layer in original.transformer.named_modules():
        if ".experts." in module and module.endswith("down_proj"):
            pairs[module] = 0.5 * torch.randn(2, layer.in_features), 0.5 * torch.randn(layer.out_features, 2)
    expected = merged(name, (pairs, 1.0))
    pipe = tiny.load(name, dtype=torch.bfloat16, device_map=str(device))
    before = (tiny.draw(pipe).cpu() - expected).abs().mean()
    pipe.load_lora_weights(keyed(pairs))
    after = (tiny.draw(pipe).cpu() - expected).abs().mean()
    assert after < 0.5 * before
