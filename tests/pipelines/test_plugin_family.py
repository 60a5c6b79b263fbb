"""A family that is defined outside the package gets every feature from one call of `register_family`."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import diffusers_unified
from diffusers_unified import UnifiedPipeline, streaming_stats
from diffusers_unified.cli.main import main
from diffusers_unified.pipelines import registry
from diffusers_unified.quantization.layers import quantized_layers
from tests import plugin_family, tiny
from tests.tiny import assert_different, assert_same, seeded


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    entry = registry.register_family(plugin_family.MosaicFamily)
    folder = tmp_path_factory.mktemp("mosaic")
    plugin_family.build().save_pretrained(folder)
    yield folder
    registry.FAMILIES.remove(entry)


def draw(pipe, prompt="a red circle", **options):
    return pipe(prompt, generator=seeded(), output_type="pt", **options).images


def test_it_generates_with_guidance_and_answers(saved):
    pipe = tiny.load(saved)
    assert type(pipe) is plugin_family.MosaicPipeline
    assert draw(pipe, height=24, width=40).shape == (1, 3, 24, 40)
    assert_different(draw(pipe), draw(pipe, "a blue square"))
    assert_different(draw(pipe), draw(pipe, guidance_scale=1))
    assert len(pipe.generate_text("what is this", max_new_tokens=3).token_ids[0]) == 3


def test_it_is_saved_and_opened(saved):
    assert torch.equal(draw(tiny.load(saved)), draw(plugin_family.build()))
    assert "# Mosaic" in (saved / "README.md").read_text(encoding="utf-8")


def test_it_streams(saved):
    pipe = tiny.load(saved, max_memory={"cpu": 400_000})
    assert_same(draw(pipe), draw(tiny.load(saved)))
    assert streaming_stats(pipe).bytes_read > 0
    assert streaming_stats(pipe).peak_bytes <= 400_000


def test_it_is_quantised_as_it_is_loaded_and_by_convert(saved, tmp_path):
    pipe = tiny.load(saved, quantization_config="int4")
    assert len(quantized_layers(pipe.transformer)) == 5 * pipe.transformer.config.num_hidden_layers
    assert 0 < (draw(pipe) - draw(tiny.load(saved))).abs().mean() < 0.05
    assert main(["convert", str(saved), str(tmp_path / "int4"), "--quantize", "int4"]) == 0
    assert torch.equal(draw(tiny.load(tmp_path / "int4")), draw(pipe))


@pytest.fixture
def adapter(tmp_path):
    down, up = torch.randn(2, 4, 64, generator=seeded()) / 4
    tensors = {"layers.1.out.lora_A.weight": down.clone(), "layers.1.out.lora_B.weight": up.T.contiguous()}
    save_file(tensors, tmp_path / "style.safetensors")
    return tmp_path / "style.safetensors", up.T @ down


def test_it_takes_an_adapter(saved, adapter):
    file, update = adapter
    pipe, merged = tiny.load(saved, max_memory={"cpu": 400_000}), tiny.load(saved)
    plain = draw(pipe)
    pipe.load_lora_weights(file)
    merged.transformer.layers[1].out.weight.data += update
    assert_same(draw(pipe), draw(merged))
    assert_different(draw(pipe), plain)


@pytest.mark.parametrize("method", ["taylor", "first-block"])
def test_the_step_cache_skips_its_work(saved, method):
    pipe = tiny.load(saved)
    exact = draw(pipe, num_inference_steps=30)
    pipe.enable_step_cache(method)
    with tiny.recorded(pipe.transformer.layers[-1]) as passes:
        cached = draw(pipe, num_inference_steps=30)
    assert len(passes) < 25
    assert (cached - exact).abs().mean() < 0.02


def test_the_command_line_runs_it(saved, adapter, tmp_path, capsys):
    output = tmp_path / "out.png"
    options = ["-m", str(saved), "--max-memory", "400KB"]
    assert (
        main(["generate", "a red circle", *options, "--seed", "0", "--lora", str(adapter[0]), "-o", str(output)]) == 0
    )
    pipe = tiny.load(saved)
    pipe.load_lora_weights(adapter[0])
    expected = np.asarray(pipe("a red circle", generator=seeded()).images[0], dtype=int)
    assert np.abs(np.asarray(Image.open(output)) - expected).max() <= 1
    assert main(["chat", "what is this", *options, "--max-new-tokens", "2"]) == 0
    capsys.readouterr()
    assert main(["plan", str(saved), "--json", "--max-memory", "400KB"]) == 0
    assert json.loads(capsys.readouterr().out)["step"]["disk_bytes"] > 0


def test_what_it_does_not_declare_is_refused_by_name(saved):
    with pytest.raises(ValueError, match="cannot run on several ranks"):
        UnifiedPipeline.from_pretrained(saved, parallel_config={"tensor": 2})
    with pytest.raises(ValueError, match="cannot be trained"):
        diffusers_unified.training_loss(tiny.load(saved), {"prompt": "a", "target_text": "b"})
    with pytest.raises(ValueError, match="already"):
        registry.register_family(plugin_family.MosaicFamily)


def test_registering_is_not_public():
    assert not hasattr(diffusers_unified, "register_family")
