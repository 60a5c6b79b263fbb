import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.integrations.accelerate import compute_module_sizes

from diffusers_unified import QuantizationConfig, load_streamed, streaming_stats
from diffusers_unified.cli.main import main
from diffusers_unified.quantization.layers import quantized_layers
from diffusers_unified.quantization.quantizer import Quantizer
from tests import tiny
from tests.models.test_causal_lm import IDS, save

KEPT = tiny.CHECKPOINTS.parent / "formats"


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids).logits


@pytest.mark.parametrize("model_type", ["granitemoe", "mixtral", "qwen3_moe", "gpt_oss", "llama", "opt"])
def test_every_loader_gives_the_same_quantised_model(model_type, tmp_path):
    original = logits(save(tmp_path / "original", model_type))
    config = QuantizationConfig("int8")
    model = load_streamed(tmp_path / "original", quantization_config=config)
    expected = logits(model)
    assert 0 < (expected - original).abs().median() < 0.03 * original.std()

    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "original", quantization_config=config)
    stock.save_pretrained(tmp_path / "stock")
    model.save_pretrained(tmp_path / "ours")
    assert main(["convert", str(tmp_path / "original"), str(tmp_path / "converted"), "--quantize", "int8"]) == 0
    others = [stock]
    for folder in (tmp_path / "stock", tmp_path / "ours", tmp_path / "converted"):
        others += [AutoModelForCausalLM.from_pretrained(folder), load_streamed(folder, device_map="disk")]
    for other in others:
        assert set(quantized_layers(other)) == set(quantized_layers(model))
        tiny.assert_same(logits(other), expected)


def test_transformers_places_weights_by_their_quantised_size(tmp_path):
    model, quantizer = save(tmp_path, "llama"), Quantizer(QuantizationConfig("int8"), pre_quantized=False)
    quantizer.preprocess_model(model)
    sizes, _ = compute_module_sizes(model, quantizer)
    assert sizes["model.layers.0.mlp.up_proj"] == model.model.layers[0].mlp.up_proj.weight.numel()
    assert sizes["model.norm"] == model.model.norm.weight.nbytes


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_whose_routers_give_weights_in_that_dtype(model_type, dtype, tmp_path):
    save(tmp_path, model_type)
    half, full = (load_streamed(tmp_path, dtype=own, quantization_config="int4") for own in (dtype, torch.float32))
    for ids in (IDS, IDS[:1, -1:]):
        assert (logits(half, ids) - logits(full, ids)).abs().median() < 0.1 * logits(full, ids).std()


def test_experts_that_stay_whole_are_converted_from_their_parts(tmp_path):
    save(tmp_path / "original")
    options = ["--quantize", "int4", "--modules", "self_attn", "--max-shard-size", "100KB"]
    for more in ([], ["--max-shard-size", "1GB"]):  # the second replaces the first
        assert main(["convert", str(tmp_path / "original"), str(tmp_path / "out"), *options, *more]) == 0
    assert [file.name for file in (tmp_path / "out").glob("model*")] == ["model.safetensors"]
    direct = load_streamed(tmp_path / "original", quantization_config=QuantizationConfig(modules="self_attn"))
    tiny.assert_same(logits(load_streamed(tmp_path / "out", device_map="disk")), logits(direct))


@pytest.mark.filterwarnings("ignore:The quantised weights do not all fit")
def test_a_decoded_token_reads_packed_experts(tmp_path):
    save(tmp_path)
    read = []
    for config in (None, "int4"):
        experts = {f"model.layers.{layer}.mlp.experts": "disk" for layer in range(3)}
        model = load_streamed(tmp_path, quantization_config=config, device_map={"": "cpu", **experts})
        logits(model, IDS[:1, -1:])
        read.append(streaming_stats(model).bytes_read)
    assert read[1] < read[0] / 5  # of float32


def test_svdquant_calibrates_stacked_experts(tmp_path):
    save(tmp_path)
    config = QuantizationConfig("svdquant-int4", rank=4, calibration_prompts="a b")
    with pytest.raises(FileNotFoundError, match="needs a tokenizer"):
        load_streamed(tmp_path, quantization_config=config)
    with pytest.raises(ValueError, match="needs calibration"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    tiny.load(tiny.SENSENOVA).tokenizer.save_pretrained(tmp_path)
    first, second = (
        quantized_layers(load_streamed(tmp_path, quantization_config=own))
        for own in (config, QuantizationConfig("svdquant-int4", rank=4, calibration_prompts="1 2 3"))
    )
    assert len(first) == 48 and not any(torch.equal(first[name].smoothing, second[name].smoothing) for name in first)


@pytest.mark.parametrize("folder", sorted(KEPT.glob("quantized-1-*")), ids=lambda folder: folder.name)
def test_a_folder_of_format_1_still_gives_its_logits(folder):
    kept = load_file(folder / "expected" / "logits.safetensors")
    for model in (load_streamed(folder, device_map="disk"), AutoModelForCausalLM.from_pretrained(folder)):
        tiny.assert_same(logits(model, kept["ids"]), kept["logits"])
