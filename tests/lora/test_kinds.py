"""DoRA, LoKr, LoHa and whole tensors from files, beside weights that were changed by hand."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests import rank_tasks, tiny
from tests.lora import by_hand
from tests.lora.test_fusing_and_saving import KEPT, latents, load
from tests.marks import no_official_prompt, small_images
from tests.ranks import forks, on_ranks
from tests.tiny import assert_different, assert_same

pytestmark = small_images


@pytest.mark.parametrize(("start", "base"), list(enumerate(["resident", "offloaded", "streamed", "quantised"])))
def test_every_module_takes_every_kind_on_every_base(name, base, start):
    pipe, reference = load(name, base), tiny.load(name)
    by_hand.dequantise(reference.transformer, pipe.transformer)
    plain, modules = latents(pipe), repr(pipe.transformer)
    pipe.load_lora_weights(by_hand.every_module(reference.transformer, start=start))
    assert_same(latents(pipe), latents(reference), 3e-4)
    assert_different(latents(reference), plain)
    pipe.unload_lora_weights()
    assert torch.equal(latents(pipe), plain) and repr(pipe.transformer) == modules


def test_stacked_kinds_each_add_their_change_and_fuse_to_the_same(sensenova, tmp_path):
    plain, reference = latents(sensenova), tiny.load(tiny.SENSENOVA)
    strengths = {"first": 0.5, "second": -0.25, "third": 1.0}
    for start, (adapter, strength) in enumerate(strengths.items()):
        changed = tiny.load(tiny.SENSENOVA).transformer
        originals = [weight.clone() for weight in changed.parameters()]
        sensenova.load_lora_weights(by_hand.every_module(changed, start=2 + start), adapter)
        for total, new, old in zip(reference.transformer.parameters(), changed.parameters(), originals, strict=True):
            total.data += strength * (new - old)
    sensenova.set_adapters(list(strengths), list(strengths.values()))
    stacked = latents(sensenova)
    assert_same(stacked, latents(reference), 3e-4)
    assert torch.equal(latents(sensenova, attention_kwargs={"scale": 0}), plain)
    sensenova.fuse_lora()
    assert_same(latents(sensenova), stacked, 3e-4)
    sensenova.unfuse_lora()
    assert torch.equal(latents(sensenova), stacked)
    sensenova.disable_lora()
    assert torch.equal(latents(sensenova), plain)
    sensenova.enable_lora()
    sensenova.set_adapters("third")
    third = latents(sensenova)
    sensenova.delete_adapters(["first", "second"])
    sensenova.save_lora_weights(tmp_path)
    sensenova.load_lora_weights(tmp_path, "third", hotswap=True)
    assert torch.equal(latents(sensenova), third)
    with safe_open(tmp_path / "adapter_model.safetensors", "pt") as file:
        assert file.metadata()["diffusers_unified_format_version"] == "2"


@no_official_prompt
def test_kinds_fused_beside_streamed_weights_are_saved_in_them(tmp_path, monkeypatch):
    pipe, reference = load(tiny.SENSENOVA, "streamed"), tiny.load(tiny.SENSENOVA)
    pipe.load_lora_weights(by_hand.every_module(tiny.load(tiny.SENSENOVA).transformer))
    with pytest.raises(ValueError, match="DoRA that scales columns cannot be fused"):
        pipe.fuse_lora()
    pipe.unload_lora_weights()
    monkeypatch.setattr(by_hand, "KINDS", [kind for kind in by_hand.KINDS if kind is not by_hand.column_dora])
    pipe.load_lora_weights(by_hand.every_module(reference.transformer))
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    assert_same(latents(pipe), latents(reference), 3e-4)
    pipe.save_pretrained(tmp_path)
    assert_same(latents(tiny.load(tmp_path)), latents(reference), 3e-4)


@forks
def test_every_kind_on_four_ranks(name):
    reference = rank_tasks.without_vae(tiny.load(name))
    tensors = by_hand.every_module(reference.transformer)
    degrees = {"parallel_config": {"tensor": 2, "sequence": 2}}
    assert_same(on_ranks(4, rank_tasks.draw, name, degrees, tensors)[-1][0], tiny.draw(reference), 3e-4)


def test_a_trainers_file_with_a_retrained_head(tmp_path):
    pipe, reference, tensors = tiny.load("sensenova-u1-dense"), tiny.load("sensenova-u1-dense"), {}
    for name, module in reference.transformer.named_modules():
        if ".layers." in name and "_mot_gen" in name and isinstance(module, torch.nn.Linear):
            tensors |= by_hand.lora(name, module, alpha=4)
        elif name.startswith("fm_modules.") and hasattr(module, "weight"):
            tensors |= by_hand.whole(name, module)
    save_file(tensors, tmp_path / "trainable_state.safetensors")
    pipe.load_lora_weights(tmp_path)
    assert_same(latents(pipe), latents(reference))
    with pytest.raises(ValueError, match="most of a model's weights"):
        pipe.load_lora_weights(reference.transformer.state_dict())


def test_an_adapter_of_format_2_still_gives_its_latents(sensenova):
    sensenova.load_lora_weights(KEPT / "adapter-2")
    assert_same(latents(sensenova), load_file(KEPT / "adapter-2" / "expected" / "latents.safetensors")["latents"])
