"""The publishers' results, wherever the weights are kept."""

import pytest
import torch

from diffusers_unified import UnifiedPipeline, load_streamed, streaming_stats
from tests import cases, tiny
from tests.gpu.checks import TIERS, placement
from tests.marks import small_images
from tests.models.test_causal_lm import generate, save

pytestmark = [pytest.mark.gpu, small_images]


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("case", cases.NAMES)
def test_the_publishers_result(case, tier, device):
    checkpoint = cases.read(case)[0]["checkpoint"]
    budget = 2_000_000 if checkpoint == "sensenova-u1-conv" else 500_000  # it has the real patch size
    options = placement(tier, device, budget)
    pipe = UnifiedPipeline.from_pretrained(tiny.CHECKPOINTS / checkpoint, dtype=torch.float32, **options)
    cases.check(case, pipe)
    assert (streaming_stats(pipe).bytes_read > 0) == (tier != "resident")
    assert device in {weight.device for weight in pipe.transformer.parameters()}


def test_the_hosts_cache_saves_reads_and_changes_nothing(name, device):
    second_reads = {}
    for tier in ("host", "disk"):
        pipe = tiny.load(name, **placement(tier, device))
        first = tiny.draw(pipe)
        before = streaming_stats(pipe).bytes_read
        tiny.assert_same(tiny.draw(pipe), first)
        second_reads[tier] = streaming_stats(pipe).bytes_read - before
    assert second_reads["host"] < second_reads["disk"]


def test_a_host_cache_that_must_evict(name, device):
    pipe = tiny.load(name, max_memory={"cpu": "1MB"} | {str(device): "500KB"})
    expected = tiny.draw(tiny.load(name), image=tiny.photo())
    for _ in range(2):
        tiny.assert_same(tiny.draw(pipe, image=tiny.photo()).cpu(), expected, atol=2e-3)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["sensenova-u1-dense", *tiny.FAMILIES])
def test_half_precision_stays_near_float32_on_the_cpu(name, dtype, tier, device):
    """By the mean: rounding sends a few tokens to other experts. The CPU's generator gives both the same noise."""
    found = tiny.draw(tiny.load(name, dtype=dtype, **placement(tier, device, 400_000)))
    assert (found.cpu() - tiny.draw(tiny.load(name))).abs().mean() < 0.02


@pytest.mark.parametrize("tier", TIERS)
def test_a_language_model_equals_transformers(tier, device, tmp_path):
    expected = generate(save(tmp_path))
    model = load_streamed(tmp_path, **placement(tier, device, 400_000))
    tiny.assert_same(generate(model), expected, atol=2e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_layers_on_a_second_gpu(name):
    pipe = tiny.load(name, max_memory={0: "500KB", 1: "500KB"})
    assert 1 in pipe.hf_device_map.values()
    found, expected = (
        tiny.call(model, image=tiny.photo(), think=True, max_new_tokens=3) for model in (pipe, tiny.load(name))
    )
    assert found.token_ids == expected.token_ids
    tiny.assert_same(found.images.cpu(), expected.images, atol=2e-3)
