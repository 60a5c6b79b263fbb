import gc
import json
import os
import socket
import warnings

import pytest
import torch
from diffusers import DiffusionPipeline
from diffusers.quantizers import PipelineQuantizationConfig
from safetensors.torch import load_file

from diffusers_unified import QuantizationConfig, streaming_stats
from diffusers_unified.cli.main import main
from diffusers_unified.quantization.formats import Int4, Int8
from diffusers_unified.quantization.layers import quantized_layers
from tests import cases, tiny
from tests.marks import no_official_prompt, small_images, thumbnail_vae
from tests.peak_memory import peak_bytes
from tests.tiny import ask, assert_different, assert_same, draw

pytestmark = [small_images, no_official_prompt, thumbnail_vae]

FORMATS = {
    "int8": QuantizationConfig("int8"),
    "int4": QuantizationConfig("int4"),
    "svdquant": QuantizationConfig("svdquant-int4", rank=4, calibration_prompts=["a red fox"], modules="all"),
}
ON_DISK = {"device_map": "disk"}


@pytest.fixture(autouse=True)
def quick_calibration(monkeypatch):
    monkeypatch.setattr("diffusers_unified.pipelines.family._LARGEST_CALIBRATION_SIDE", 64)


def dequantized(name, quantized):
    """The plain model, with the values that the packed weights stand for."""
    pipe = tiny.load(name)
    for module, layer in quantized_layers(quantized.transformer).items():
        pipe.transformer.get_submodule(module).weight.data = layer.format.matrix(layer.parts)
    return pipe


@pytest.mark.parametrize("format", FORMATS)
def test_one_result_however_it_is_loaded(name, format, tmp_path):
    pipe = tiny.load(name, quantization_config=FORMATS[format])
    expected, tokens = draw(pipe), ask(pipe).token_ids
    assert_same(expected, draw(dequantized(name, pipe)), atol=3e-4)
    assert_different(expected, draw(tiny.load(name)))

    pipe.save_pretrained(tmp_path)
    assert "It is quantised" in (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "a red fox" not in (tmp_path / "transformer" / "config.json").read_text(encoding="utf-8")
    streamed = tiny.load(tmp_path, **ON_DISK)
    standard = DiffusionPipeline.from_pretrained(tmp_path, dtype=torch.float32)
    for other in (tiny.load(tmp_path), streamed, standard):
        assert_same(draw(other), expected)
        assert ask(other).token_ids == tokens
    assert streaming_stats(streamed).bytes_read


def test_quantising_a_model_that_does_not_fit_keeps_a_packed_file_while_it_lives(name, tmp_path):
    (leftover := tmp_path / f"diffusers-unified-packed-{socket.gethostname()}_{2**22 + 1}-abc").touch()
    with pytest.warns(UserWarning, match="convert --quantize"):
        streamed = tiny.load(name, quantization_config="int4", offload_folder=tmp_path, **ON_DISK)
    plain = tiny.load(name, **ON_DISK)
    assert_same(draw(streamed), draw(tiny.load(name, quantization_config="int4")))
    draw(plain)
    assert streaming_stats(streamed).bytes_read < streaming_stats(plain).bytes_read
    assert len(os.listdir(tmp_path)) == 1 and not leftover.exists()
    del streamed
    gc.collect()
    assert not os.listdir(tmp_path)


def test_only_routed_experts_are_quantised_by_default(name):
    default = quantized_layers(tiny.load(name, quantization_config="int4").transformer)
    assert default and all(".experts." in module for module in default)
    every = quantized_layers(tiny.load(name, quantization_config=QuantizationConfig(modules="all")).transformer)
    assert any("o_proj" in module for module in every)
    assert all(".model.layers." in f".{module}" and not module.endswith(("gate", "wg")) for module in every)


def test_a_dense_model_keeps_its_denoising_pathway_at_eight_bits():
    layers = quantized_layers(tiny.load("sensenova-u1-dense", quantization_config="int4").transformer)
    assert {("_mot_gen" in name, type(layer.format)) for name, layer in layers.items()} == {(True, Int8), (False, Int4)}
    chosen = QuantizationConfig(modules="mlp_mot_gen")
    layers = quantized_layers(tiny.load("sensenova-u1-dense", quantization_config=chosen).transformer)
    assert {("mlp_mot_gen" in name, type(layer.format)) for name, layer in layers.items()} == {(True, Int4)}


def test_loading_never_holds_the_original_weights():
    plain = peak_bytes(lambda: tiny.load(tiny.SENSENOVA))
    config = QuantizationConfig("int8", modules="all")
    layers = quantized_layers(tiny.load(tiny.SENSENOVA, quantization_config=config).transformer).values()
    saved = 3 * sum(layer.weight.numel() for layer in layers)
    assert peak_bytes(lambda: tiny.load(tiny.SENSENOVA, quantization_config=config)) < plain - 0.7 * saved


@pytest.mark.parametrize("case", [case for case in cases.NAMES if "lora" in case])
@pytest.mark.filterwarnings("ignore:The quantised weights do not all fit")
def test_a_quantised_model_takes_lora(case):
    name, config = cases.read(case)[0]["checkpoint"], QuantizationConfig(modules="all")
    pipe = tiny.load(name, quantization_config=config)
    before, expected = draw(pipe), cases.run(case, dequantized(name, pipe)).images
    for other in (tiny.load(name, quantization_config=config, **ON_DISK), pipe):
        assert_same(cases.run(case, other).images, expected, atol=3e-4)
    assert_different(draw(pipe), before)
    pipe.unload_lora_weights()
    assert torch.equal(draw(pipe), before)


def test_half_precision_and_casting(name):
    pipe = tiny.load(name, quantization_config="int4")
    expected = draw(pipe)
    half = tiny.load(name, quantization_config="int4", dtype=torch.bfloat16)
    assert half.transformer.dtype == torch.bfloat16
    assert (draw(half) - expected).abs().mean() < 0.02
    assert_same(draw(pipe.to(torch.float32)), expected)


def test_diffusers_pipeline_quantization_config(sensenova, tmp_path):
    sensenova.save_pretrained(tmp_path)
    config = PipelineQuantizationConfig(quant_mapping={"transformer": QuantizationConfig("int8")})
    standard = DiffusionPipeline.from_pretrained(tmp_path, quantization_config=config)
    assert quantized_layers(standard.transformer)
    assert_same(draw(standard), draw(tiny.load(tmp_path, quantization_config=config)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "nf4"}, "int8, int4"),
        ({"group_size": 48}, "group_size"),
        ({"rank": 0}, "rank"),
        ({"quantize_activations": True}, "svdquant"),
        ({"modules": []}, "modules"),
        ({"modules": "lm_head"}, "names no layer"),
    ],
)
def test_a_bad_config_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tiny.load(tiny.SENSENOVA, quantization_config=QuantizationConfig(**options))


def test_what_cannot_be_quantised_or_read_is_refused(tmp_path):
    with pytest.raises(TypeError, match="QuantizationConfig"):
        tiny.load(tiny.SENSENOVA, quantization_config={"load_in_4bit": True})
    tiny.load(tiny.SENSENOVA, quantization_config="int4").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="already quantised"):
        tiny.load(tmp_path, quantization_config="int8")
    tiny.rewrite_tensors(tmp_path / "transformer", lambda t: t.pop(next(n for n in t if "group_scales" in n)))
    with pytest.raises(ValueError, match="quantised UINT8"):
        tiny.load(tmp_path)
    tiny.edit_json(tmp_path / "transformer/config.json", lambda c: c["quantization_config"].update(format_version=2))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        tiny.load(tmp_path)


def test_plan_shows_both(capsys):
    arguments = ["plan", str(tiny.CHECKPOINTS / tiny.HUNYUAN), "--max-memory", "1GB"]
    assert main([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    pipe = tiny.load(tiny.HUNYUAN, quantization_config="int4", dtype=None)
    models = pipe.transformer, pipe.vae, pipe.image_encoder
    assert report["int4"]["weight_bytes"] == sum(p.nbytes for model in models for p in model.parameters())
    assert report["int4"]["weight_bytes"] < report["weight_bytes"]
    assert main(arguments) == 0 and "With int4" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["nf4", "nf4-nested", "int8"])
def test_a_bitsandbytes_repack_gives_the_librarys_own_values(format, tmp_path):
    """The files hold some matrices of the checkpoint as bitsandbytes 0.50 saved them, and as it unpacked them."""
    packed = load_file(tiny.CHECKPOINTS.parent / "bitsandbytes" / f"{format}.safetensors")
    values = {name.removeprefix("unpacked."): packed.pop(name) for name in list(packed) if name.startswith("unpacked.")}
    repack, plain = (tiny.copy(tiny.HUNYUAN, tmp_path / name) for name in ("repack", "plain"))
    tiny.rewrite_tensors(repack, lambda tensors: tensors.update(packed))
    tiny.rewrite_tensors(plain, lambda tensors: tensors.update(values))
    described = {"load_in_8bit": True} if format == "int8" else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    tiny.edit_json(repack / "config.json", lambda config: config.update(quantization_config=described))

    pipe, expected = tiny.load(repack), draw(tiny.load(plain))
    layers = quantized_layers(pipe.transformer)
    assert {f"{module}.weight" for module in layers} == set(values)
    for module, layer in layers.items():
        torch.testing.assert_close(layer.format.matrix(layer.parts), values[f"{module}.weight"], rtol=2e-7, atol=0)
    streamed = tiny.load(repack, system_prompt="", **ON_DISK)
    with warnings.catch_warnings(action="error"):
        streamed.save_pretrained(tmp_path / "saved")
    for other in (pipe, streamed, tiny.load(tmp_path / "saved")):
        assert_same(draw(other), expected)
