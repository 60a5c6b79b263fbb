import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from diffusers_unified import QuantizationConfig, UnifiedPipeline
from tests import tiny
from tests.lora.test_adapters import keyed, random_pairs
from tests.marks import no_official_prompt, small_images
from tests.tiny import assert_different, assert_same, draw

pytestmark = small_images

BASES = {
    "resident": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "offloaded": {},
    "streamed": {"device_map": "disk"},
    "quantised": {"quantization_config": QuantizationConfig(modules="all")},
}
KEPT = tiny.CHECKPOINTS.parent / "formats"


def latents(pipe, **options):
    """Quicker than a picture, and as telling."""
    seen = []

    def stop(_, step, timestep, tensors):
        seen.append(tensors["latents"])
        raise StopIteration

    with pytest.raises(StopIteration):
        draw(pipe, callback_on_step_end=stop, guidance_scale=1, **options)
    return seen[0]


def load(name, base):
    pipe = tiny.load(name, **BASES[base])
    if base == "offloaded":
        pipe.enable_sequential_cpu_offload(device="cpu")
    return pipe


@pytest.mark.parametrize("base", BASES)
def test_stack_rescale_fuse_unfuse_delete_and_unload_on_every_base(name, base):
    pipe, shapes, atol = load(name, base), tiny.load(name), 0.1 if base == "bfloat16" else 1e-4
    plain = latents(pipe)
    for seed, adapter in enumerate(("speed", "style")):
        pipe.load_lora_weights(keyed(random_pairs(shapes, seed)), adapter)
    pipe.set_adapters(["speed", "style"], [1.0, 0.5])
    both = latents(pipe)
    pipe.fuse_lora(adapter_names=["style"])
    assert pipe.get_active_adapters() == ["speed"] and pipe.num_fused_loras == 1
    assert_same(latents(pipe), both, atol)
    with pytest.raises(ValueError, match="unfuse_lora"):
        pipe.delete_adapters("style")
    pipe.fuse_lora()
    pipe.unfuse_lora()
    assert_same(latents(pipe), both, atol)
    pipe.disable_lora()
    assert torch.equal(latents(pipe), plain)
    pipe.enable_lora()
    pipe.delete_adapters("speed")
    half = latents(pipe)
    assert_different(half, both)
    pipe.set_adapters("style")
    pipe.fuse_lora(lora_scale=0.5)
    pipe.unload_lora_weights()
    assert not pipe.get_list_adapters()
    assert_same(latents(pipe), half, atol)


@pytest.mark.parametrize("base", ["resident", "streamed", "quantised"])
@no_official_prompt
def test_a_fused_pipeline_is_saved_with_the_adapter_in_it_or_refused(name, base, tmp_path):
    pipe = load(name, base)
    pipe.load_lora_weights(keyed(random_pairs(tiny.load(name))))
    expected = latents(pipe)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    if base == "quantised":
        with pytest.raises(ValueError, match="then quantise"):
            pipe.save_pretrained(tmp_path / "out")
        assert not list(tmp_path.iterdir())
    else:
        pipe.save_pretrained(tmp_path)
        assert_same(latents(tiny.load(tmp_path)), expected)


def test_fusing_after_an_interrupted_streamed_call_loses_no_layer():
    pipe, pairs = load(tiny.SENSENOVA, "streamed"), random_pairs(tiny.load(tiny.SENSENOVA))
    pipe.load_lora_weights(keyed(pairs))
    expected, layer = latents(pipe), pipe.transformer.get_submodule(next(iter(pairs))).get_base_layer()
    with layer.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        draw(pipe)
    pipe.fuse_lora()
    assert_same(latents(pipe), expected)


def test_an_adapter_with_nan_is_not_fused_and_can_be_swapped(sensenova):
    plain, pairs = latents(sensenova), random_pairs(sensenova)
    list(pairs.values())[-1][1][0, 0] = torch.nan
    sensenova.load_lora_weights(keyed(pairs), "style")
    with pytest.raises(ValueError, match="NaN"):
        sensenova.fuse_lora()
    sensenova.load_lora_weights(keyed(random_pairs(sensenova, 1)), "style", hotswap=True)
    assert_different(latents(sensenova), plain)
    sensenova.unload_lora_weights()
    assert torch.equal(latents(sensenova), plain)


@pytest.mark.parametrize("base", ["resident", "streamed", "quantised"])
def test_our_adapter_loads_in_plain_peft_and_the_reverse(name, base, tmp_path):
    ours, pairs = load(name, base), random_pairs(tiny.load(name))
    (first, (down, up)), *_ = pairs.items()
    ours.load_lora_weights(keyed(pairs | {first: (down[:1], up[:, :1])}) | {f"{first}.alpha": torch.tensor(3.0)})
    expected = latents(ours)
    ours.set_adapters("default", 0.1)
    ours.save_lora_weights(tmp_path / "ours")
    ours.save_lora_weights(tmp_path / "alone", weight_name="style.safetensors")
    plain = load(name, base)
    staying = {"device_map": {"": plain.transformer.device}} if base == "streamed" else {}
    plain.transformer = PeftModel.from_pretrained(plain.transformer, tmp_path / "ours", **staying)
    assert_same(latents(plain), expected)
    ours.load_lora_weights(tmp_path / "alone", "default", hotswap=True)
    assert_same(latents(ours), expected)

    ours.unload_lora_weights()
    targets = [module for module in pairs if "final_layer" not in module]
    config = LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False, use_rslora=True)
    wrapped = get_peft_model((plain := load(name, base)).transformer, config)
    wrapped.save_pretrained(tmp_path / "peft")
    UnifiedPipeline.save_lora_weights(
        tmp_path / "diffusers", get_peft_model_state_dict(wrapped), transformer_lora_adapter_metadata=config.to_dict()
    )
    plain.save_lora_weights(tmp_path / "again")
    theirs = latents(plain)
    assert_different(theirs, latents(ours))
    for folder in ("peft", "diffusers", "again"):
        ours.load_lora_weights(tmp_path / folder)
        assert_same(latents(ours), theirs)
        ours.unload_lora_weights()
    if base == "streamed":
        with pytest.raises(ValueError, match="fuse_lora"):
            wrapped.merge_and_unload()


def test_the_names_of_the_publishers_trainer():
    pipe, found = tiny.load("sensenova-u1-dense"), []
    names = {"self_attn.k_proj_mot_gen": "attention.wk_mot_gen"}
    names |= {
        f"mlp_mot_gen.{own}_proj": f"feed_forward_mot_gen.w{n}" for n, own in enumerate(["gate", "down", "up"], 1)
    }
    pairs = {}
    for name in names:
        layer = pipe.transformer.get_submodule(f"language_model.model.layers.0.{name}")
        pairs[name] = torch.randn(2, layer.in_features) / 4, torch.randn(layer.out_features, 2) / 4
    ours = {f"language_model.model.layers.0.{name}": pair for name, pair in pairs.items()}
    theirs = {f"base_model.model.language_model.layers.0.{names[name]}": pair for name, pair in pairs.items()}
    for adapter in (ours, theirs):
        pipe.load_lora_weights(keyed(adapter))
        found.append(latents(pipe))
        pipe.unload_lora_weights()
    assert torch.equal(*found)
    assert_different(found[0], latents(pipe))


def test_a_few_step_adapter_brings_its_defaults_while_it_is_on(sensenova, tmp_path):
    def defaults():
        return sensenova.config.num_inference_steps, sensenova.config.guidance_scale

    for file in ("SenseNova-U1-8B-MoT-LoRA-8step-V1.0.safetensors", "style-lora-2000steps.safetensors"):
        save_file(keyed(random_pairs(sensenova)), tmp_path / file)
    sensenova.load_lora_weights(tmp_path, "style", weight_name="style-lora-2000steps.safetensors")
    assert defaults() == (50, 4)
    with pytest.warns(UserWarning, match="num_inference_steps=8"):
        sensenova.load_lora_weights(tmp_path / "SenseNova-U1-8B-MoT-LoRA-8step-V1.0.safetensors", "speed")
    assert defaults() == (8, 1)
    sensenova.set_adapters("style")
    assert defaults() == (50, 4)
    sensenova.fuse_lora(adapter_names="speed")
    sensenova.unload_lora_weights()
    assert defaults() == (8, 1)


def test_an_adapter_of_format_1_still_gives_its_picture():
    pipe = tiny.load(tiny.SENSENOVA)
    pipe.load_lora_weights(KEPT / "training-1")
    assert_same(draw(pipe), load_file(KEPT / "training-1" / "expected" / "picture.safetensors")["picture"])
