"""Experts on the CPU beside the device, and the room that text borrows from images."""

from dataclasses import replace

import pytest
import torch

from diffusers_unified import load_streamed
from diffusers_unified.loading import loader
from diffusers_unified.memory.streaming import stores_of
from tests import tiny
from tests.gpu.checks import placement
from tests.marks import small_images
from tests.models.test_causal_lm import generate, save

pytestmark = [pytest.mark.gpu, small_images, pytest.mark.filterwarnings("ignore:The quantised weights do not all fit")]
PROMPTS = ["a cold bird at night", "a fox"]


@pytest.fixture(autouse=True)
def needs_a_second_memory(device):
    if device.type == "cpu":
        pytest.skip("tests/memory/test_beside_device.py has these for the CPU")


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("cpu_experts", [True, False, None])
def test_experts_give_the_cpus_tokens_wherever_they_are_multiplied(name, cpu_experts, tier, device):
    pipe = tiny.load(name, cpu_experts=cpu_experts, **placement(tier, device))
    assert cpu_experts in (None, stores_of(pipe)[0].plan.cpu_experts)
    assert tiny.ask(pipe, PROMPTS).token_ids == tiny.ask(tiny.load(name), PROMPTS).token_ids


@pytest.mark.parametrize("format", ["int8", "svdquant-int4"])
@torch.no_grad()
def test_an_experts_resident_parts_follow_it_to_the_cpu(format, device, tmp_path):
    original = tiny.load(tiny.HUNYUAN, quantization_config=format)
    original.save_pretrained(tmp_path)
    name = "model.layers.1.mlp"
    pipe = tiny.load(tmp_path, device_map={"": str(device), f"{name}.experts": "cpu"}, cpu_experts=True)
    for tokens in (1, 3, 40, 1):
        hidden = torch.randn(tokens, original.transformer.config.hidden_size)
        found = pipe.transformer.get_submodule(name)(hidden.to(device))
        expected = original.transformer.get_submodule(name)(hidden)
        assert (found.cpu() - expected).norm() < 0.03 * expected.norm()  # the CPU's kernel rounds its inputs


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss"])
def test_a_language_models_experts_on_the_cpu(model_type, device, tmp_path):
    expected = generate(save(tmp_path, model_type))
    model = load_streamed(tmp_path, cpu_experts=True, **placement("host", device, 600_000))
    tiny.assert_same(generate(model), expected, atol=2e-3)


def test_the_activations_room_is_lent_to_text_and_taken_back(device, monkeypatch):
    plan_weights = loader.plan_weights
    monkeypatch.setattr(loader, "plan_weights", lambda *given: replace(plan_weights(*given), activation_room=10**7))
    pipe = tiny.load(tiny.HUNYUAN, **placement("host", device))
    (store,) = stores_of(pipe)
    image = tiny.draw(pipe)
    tiny.ask(pipe, PROMPTS, max_new_tokens=16)
    assert store.loan_in_use > 0
    tiny.assert_same(tiny.draw(pipe), image)
    assert store.loan_in_use <= 0
