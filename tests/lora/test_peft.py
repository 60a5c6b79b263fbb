"""Adapters that peft makes on a pipeline's transformer."""

import peft
import pytest
import torch

from diffusers_unified import QuantizationConfig, training_loss
from tests import tiny
from tests.lora.by_hand import noise
from tests.lora.test_fusing_and_saving import latents, load
from tests.marks import small_images
from tests.tiny import assert_different, assert_same

pytestmark = [small_images, pytest.mark.filterwarnings("ignore:Could not find a config file")]

ATTENTION = {"target_modules": r".*\.self_attn\.o_proj(_mot_gen)?", "r": 4}
HEAD = r".*\.self_attn\.o_proj(_mot_gen)?|.*fm_head\.2|final_layer\.model\.0\.in_layers\.2"  # with biases
PATTERNS = {"rank_pattern": {r"0\.self_attn\.o_proj.*": 2}, "alpha_pattern": {r"1\.self_attn\.o_proj.*": 3}}
SAVED = {"modules_to_save": ["fm_head.2", "time_embed_2.mlp.2"]}
KINDS = {
    "rslora": lambda: peft.LoraConfig(**ATTENTION, **PATTERNS, use_rslora=True),
    "dora": lambda: peft.LoraConfig(target_modules=HEAD, r=4, use_dora=True, **PATTERNS),
    "pissa": lambda: peft.LoraConfig(**ATTENTION, **PATTERNS, init_lora_weights="pissa"),
    "olora": lambda: peft.LoraConfig(**ATTENTION, init_lora_weights="olora", use_dora=True),
    "lokr": lambda: peft.LoKrConfig(target_modules=HEAD, r=4, alpha=2, use_effective_conv2d=True, **PATTERNS),
    "loha": lambda: peft.LoHaConfig(target_modules=HEAD, r=4, alpha=32, use_effective_conv2d=True, **PATTERNS),
    "modules_to_save": lambda: peft.LoraConfig(**ATTENTION, **SAVED),
    "biases": lambda: peft.LoraConfig(**ATTENTION, **SAVED, bias="all"),
    "table": lambda: peft.LoraConfig(target_modules=r".*(embed_tokens|wte)", r=2),
}


def train(model):
    """Noise on whatever peft trains stands for the training."""
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data += noise(name, *weight.shape)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", KINDS)
def test_peft_adapter_round_trip(name, kind, tmp_path):
    trained, pipe = tiny.load(name), tiny.load(name)
    plain = latents(pipe)
    wrapper = peft.get_peft_model(trained.transformer, KINDS[kind]()).eval()
    train(wrapper)
    expected = latents(trained)
    assert_different(expected, plain)
    trained.save_lora_weights(tmp_path / "pipeline")
    wrapper.save_pretrained(tmp_path / "peft")
    for folder in ("pipeline", "peft"):
        pipe.load_lora_weights(tmp_path / folder)
        assert_same(latents(pipe), expected, 3e-4)
        pipe.save_lora_weights(tmp_path / "again")
        pipe.unload_lora_weights()
    assert torch.equal(latents(pipe), plain)
    peft.PeftModel.from_pretrained(pipe.transformer, tmp_path / "again")
    assert_same(latents(pipe), expected, 3e-4)


@pytest.mark.parametrize("kind", ["dora", "lokr", "loha", "modules_to_save"])
def test_the_pipelines_methods_hold_for_what_add_adapter_made(sensenova, kind, tmp_path):
    plain, modules = latents(sensenova), repr(sensenova.transformer)
    sensenova.transformer.add_adapter(KINDS[kind]())
    train(sensenova.transformer.eval())
    full = latents(sensenova)
    sensenova.save_lora_weights(tmp_path)
    sensenova.set_adapters("default", 0.5)
    half = latents(sensenova)
    assert_different(half, full)
    sensenova.fuse_lora()
    assert_same(latents(sensenova), half, 3e-4)
    sensenova.unfuse_lora()
    assert torch.equal(latents(sensenova), half)
    sensenova.disable_lora()
    assert torch.equal(latents(sensenova), plain)
    sensenova.unload_lora_weights()
    assert repr(sensenova.transformer) == modules
    streamed = load(tiny.SENSENOVA, "streamed")
    streamed.load_lora_weights(tmp_path)
    assert_same(latents(streamed), full, 3e-4)


@pytest.mark.parametrize(
    ("base", "kind", "refusal"),
    [
        *[("resident", kind, None) for kind in ("dora", "pissa", "loha", "modules_to_save")],
        ("streamed", "lokr", None),
        ("streamed", "dora", "DoRA"),
        ("streamed", "pissa", "PiSSA"),
        ("streamed", "olora", "OLoRA"),
        ("streamed", "modules_to_save", "modules_to_save"),
        ("int4", "dora", None),
        ("int8", "lokr", None),
        ("int4", "lokr", "LoKr or LoHa"),
        ("int4", "pissa", "PiSSA"),
        ("int8", "saved attention", "modules_to_save|floating point dtype"),
    ],
)
def test_a_kind_trains_on_a_base_or_is_refused_by_name(base, kind, refusal, tmp_path):
    def fresh():
        if base.startswith("int"):
            return tiny.load(tiny.SENSENOVA, quantization_config=QuantizationConfig(base, modules="all"))
        return load(tiny.SENSENOVA, base)

    def step(pipe):
        saved_attention = peft.LoraConfig(**ATTENTION, modules_to_save=["v_proj_mot_gen"])
        pipe.transformer.add_adapter(KINDS[kind]() if kind in KINDS else saved_attention)
        weights = [weight for weight in pipe.transformer.parameters() if weight.requires_grad]
        examples = [{"prompt": "a red fox", "target_image": tiny.photo(32, 32)}]
        training_loss(pipe, examples, generator=tiny.seeded(), system_prompt="Draw.").backward()
        torch.optim.Adam(weights, 0.05).step()

    pipe = fresh()
    if refusal:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=refusal):
            step(pipe)
        return
    step(pipe)
    pipe.save_lora_weights(tmp_path)
    other = fresh()
    assert_different(latents(other), latents(pipe))
    other.load_lora_weights(tmp_path)
    assert_same(latents(other), latents(pipe), 3e-4)


def test_what_changes_the_base_is_never_lost_in_silence(sensenova, tmp_path):
    sensenova.transformer.add_adapter(KINDS["pissa"]())
    train(sensenova.transformer)
    expected = latents(sensenova)
    sensenova.save_lora_weights(tmp_path)
    with pytest.raises(ValueError, match="'pissa', which needs the whole, exact weight"):
        load(tiny.SENSENOVA, "quantised").load_lora_weights(tmp_path)
    with pytest.raises(ValueError, match="incomplete without that adapter"):
        sensenova.unload_lora_weights()
    sensenova.fuse_lora()
    sensenova.unload_lora_weights()
    assert_same(latents(sensenova), expected, 3e-4)

    sensenova.transformer.add_adapter(peft.LoraConfig(**ATTENTION, init_lora_weights="pissa_niter_2"))
    with pytest.raises(ValueError, match="path_initial_model_for_weight_conversion"):
        sensenova.save_lora_weights(tmp_path)


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize("biases", [{"bias": "lora_only"}, {"lora_bias": True}])
def test_trained_biases_are_saved(sensenova, biases, tmp_path):
    sensenova.transformer.add_adapter(peft.LoraConfig(target_modules=HEAD, r=2, **biases))
    train(sensenova.transformer)
    sensenova.save_lora_weights(tmp_path)
    pipe = tiny.load(tiny.SENSENOVA)
    pipe.load_lora_weights(tmp_path)
    assert_same(latents(pipe), latents(sensenova), 3e-4)


def test_another_of_pefts_methods_is_refused_by_name(sensenova, tmp_path):
    config = peft.IA3Config(target_modules=["o_proj_mot_gen"], feedforward_modules=[])
    peft.get_peft_model(sensenova.transformer, config).save_pretrained(tmp_path)
    for mistake in (sensenova.save_lora_weights, tiny.load(tiny.SENSENOVA).load_lora_weights):
        with pytest.raises(ValueError, match="peft's type 'IA3'"):
            mistake(tmp_path)
