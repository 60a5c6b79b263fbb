"""FLUX.1 beside stock diffusers."""

import json
import shutil

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from diffusers_unified import QuantizationConfig, SenseNovaU1Pipeline, UnifiedPipeline, streaming_stats
from diffusers_unified.cli.main import main
from tests import rank_tasks, tiny, tiny_flux
from tests.ranks import forks, on_ranks, slow
from tests.tiny_flux import draw, stock

GUIDED = {"prompt": ["a fox", "a dog"], "negative_prompt": ["blur", "blur"], "true_cfg_scale": 2.0}


@pytest.mark.parametrize("streamed", [False, True])
def test_it_equals_diffusers(flux, streamed):
    pipe = rank_tasks.load(flux, streamed)
    assert isinstance(pipe, diffusers.FluxPipeline) and type(pipe.transformer) is diffusers.FluxTransformer2DModel
    tiny.assert_same(draw(pipe, **GUIDED), draw(stock(flux), **GUIDED), 1e-5)
    assert (streaming_stats(pipe).bytes_read > 0) == streamed


def test_a_step_reads_each_streamed_weight_at_most_once(flux):
    two, three = (rank_tasks.draw(flux, {"max_memory": {"cpu": 900_000}}, num_inference_steps=n)[2] for n in (2, 3))
    assert 0 < three - two <= sum(weight.nbytes for weight in stock(flux).transformer.parameters())


def test_schnell_has_its_own_defaults(tmp_path):
    tiny_flux.build(layers=1, dev=False).save_pretrained(tmp_path)
    pipe = tiny.load(tmp_path)
    tiny.assert_same(draw(pipe, num_inference_steps=None), draw(stock(tmp_path), num_inference_steps=4), 1e-5)
    tiny.assert_same(draw(pipe, max_sequence_length=None), draw(stock(tmp_path), max_sequence_length=256), 1e-5)
    with tiny.recorded(pipe.text_encoder_2) as ids:
        draw(pipe, max_sequence_length=None)
    assert ids[0].shape == (1, 256)
    with pytest.warns(UserWarning, match="guidance_scale has no effect"):
        draw(pipe, guidance_scale=3.0)


def test_the_published_layout_of_the_encoders_and_its_dtype(flux, tmp_path):
    folder = shutil.copytree(flux, tmp_path / "flux")
    clip, t5 = (folder / name / "model.safetensors" for name in ("text_encoder", "text_encoder_2"))
    tensors = {f"text_model.{name.removeprefix('text_model.')}": own.clone() for name, own in load_file(clip).items()}
    save_file(tensors | {"text_model.embeddings.position_ids": torch.arange(77)[None]}, clip)
    tensors = {name: own.clone() for name, own in load_file(t5).items()}
    save_file(tensors | {"encoder.embed_tokens.weight": tensors["shared.weight"].clone()}, t5)
    tiny.edit_json(t5.with_name("config.json"), lambda values: values.update(dtype=None, torch_dtype="bfloat16"))
    tiny.assert_same(draw(tiny.load(folder)), draw(stock(flux)), 1e-5)
    assert UnifiedPipeline.from_pretrained(folder).transformer.dtype == torch.bfloat16


def test_from_the_hub(flux, hub):
    hub.publish("someone/flux", flux)
    tiny.assert_same(draw(tiny.load("someone/flux")), draw(stock(flux)), 1e-5)


def test_it_runs_without_its_text_encoders(flux):
    embeds, pooled, _ = stock(flux).encode_prompt("a red fox", max_sequence_length=11)
    pipe = tiny.load(flux, text_encoder=None, text_encoder_2=None)
    tiny.assert_same(draw(pipe, None, prompt_embeds=embeds, pooled_prompt_embeds=pooled), draw(stock(flux)), 1e-5)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_saved_folder_is_diffusers_own(flux, tmp_path, streamed):
    rank_tasks.load(flux, streamed).save_pretrained(tmp_path)
    tiny.assert_same(draw(stock(tmp_path)), draw(stock(flux)), 1e-5)


@forks
@pytest.mark.parametrize(
    ("size", "degrees", "text_tokens"),
    [
        (2, {"tensor": 2}, 11),
        (2, {"sequence": 2}, 11),
        (2, {"sequence": 2}, 1),
        (4, {"tensor": 2, "sequence": 2}, 11),
        (4, {"sequence": 4}, 3),
    ],
)
def test_on_several_ranks_with_lengths_that_do_not_divide(flux, size, degrees, text_tokens):
    call = GUIDED | {"max_sequence_length": text_tokens}
    expected = draw(stock(flux), **call)
    for pictures, *_ in on_ranks(size, rank_tasks.draw, flux, {"parallel_config": degrees}, **call):
        tiny.assert_same(pictures, expected)


@forks
@pytest.mark.parametrize(
    "prepare",
    [
        rank_tasks.fuse_qkv,
        rank_tasks.fuse_lora,
        pytest.param(rank_tasks.compile_blocks, marks=slow),
        rank_tasks.load_and_unload_ip_adapter,
        tiny_flux.load_ip_adapter,
    ],
)
def test_the_other_tools_on_four_ranks(flux, prepare):
    reference = stock(flux)
    if lora := prepare is rank_tasks.fuse_lora and tiny_flux.lora(reference.transformer):
        reference.load_lora_weights(lora)
    expected = draw(reference, **prepare(reference) if prepare is tiny_flux.load_ip_adapter else {})
    results = on_ranks(
        4, rank_tasks.draw, flux, {"parallel_config": {"tensor": 2, "sequence": 2}}, lora, prepare=prepare
    )
    tiny.assert_same(results[-1][0], expected)


@forks
@pytest.mark.parametrize("step_cache", [{"threshold": 0.2}, {"method": "first-block", "threshold": 0.3}])
def test_sequence_ranks_skip_the_steps_that_one_process_skips(flux, step_cache):
    call = {"step_cache": step_cache, "num_inference_steps": 16}
    expected, passes, _ = rank_tasks.draw(flux, **call)
    assert 5 < passes < 16
    for pictures, own_passes, _ in on_ranks(2, rank_tasks.draw, flux, {"parallel_config": {"sequence": 2}}, **call):
        assert own_passes == passes
        tiny.assert_same(pictures, expected)


@forks
def test_each_tensor_rank_holds_little_over_half(flux):
    whole = sum(weight.nbytes for weight in stock(flux).transformer.parameters())
    for held, _ in on_ranks(2, rank_tasks.held_and_read, flux, parallel_config={"tensor": 2}):
        assert held < 0.6 * whole


@pytest.mark.parametrize("streamed", [False, True])
def test_an_ip_adapter_with_the_step_cache(flux, streamed):
    pipe, reference = rank_tasks.load(flux, streamed), stock(flux)
    call = tiny_flux.load_ip_adapter(pipe)
    tiny_flux.load_ip_adapter(reference)
    pipe.enable_step_cache("first-block")  # two steps are too few to skip one
    tiny.assert_same(draw(pipe, **call), draw(reference, **call), 1e-5)
    tiny.assert_different(draw(pipe, **call), draw(stock(flux)))


def test_fused_projections_take_no_more_memory_and_never_bypass_an_adapter(flux):
    def held(model):
        return sum(
            {own.untyped_storage().data_ptr(): own.untyped_storage().nbytes() for own in model.parameters()}.values()
        )

    pipe, reference = tiny.load(flux), stock(flux)
    before = held(pipe.transformer)
    pipe.fuse_qkv_projections()
    with tiny.recorded(pipe.transformer.transformer_blocks[0].attn.to_qkv) as calls:
        tiny.assert_same(draw(pipe), draw(reference), 1e-5)
    assert calls and held(pipe.transformer) == before
    lora = tiny_flux.lora(reference.transformer)
    for own in (pipe, reference):
        own.load_lora_weights(lora)
    tiny.assert_same(draw(pipe), draw(reference), 1e-5)
    for own in (pipe, rank_tasks.load(flux, streamed=True)):
        with pytest.raises(ValueError, match="Only plain projections"):
            own.fuse_qkv_projections()


def test_adapters_on_streamed_weights_behave_as_in_diffusers(flux, tmp_path):
    pipe, reference = rank_tasks.load(flux, streamed=True), stock(flux)
    plain = draw(pipe)
    both = tiny_flux.lora(reference.transformer) | tiny_flux.lora(reference.text_encoder, "text_encoder.")
    save_file(both, tmp_path / "both.safetensors")
    name, generator = "lora_unet_double_blocks_0_img_attn_qkv", tiny.seeded()
    kohya = {f"{name}.lora_down.weight": torch.randn(2, 3072, generator=generator), f"{name}.alpha": torch.tensor(1.0)}
    with pytest.raises(ValueError, match="another shape"):  # it is for the real size
        pipe.load_lora_weights(kohya | {f"{name}.lora_up.weight": torch.randn(9216, 2, generator=generator)})
    second = tiny_flux.lora(reference.transformer, seed=1)
    for own in (pipe, reference):
        own.load_lora_weights(tmp_path, "both", weight_name="both.safetensors")
        own.load_lora_weights(second, "second")
        own.set_adapters(["both", "second"], [0.5, 0.8])
    tiny.assert_same(draw(pipe), draw(reference), 1e-5)
    with pytest.raises(ValueError, match="cannot be fused"):
        pipe.fuse_lora()
    pipe.unload_lora_weights()
    assert torch.equal(draw(pipe), plain)


@forks
def test_svdquant_while_loading_and_converted(flux, tmp_path):
    config = QuantizationConfig("svdquant-int4", rank=8, group_size=32, calibration_prompts="a dog")
    exact = draw(stock(flux))
    pipe = tiny.load(flux, quantization_config=config)
    error = (draw(pipe) - exact).norm()
    assert 0 < error < (draw(tiny.load(flux, quantization_config="int4")) - exact).norm()
    pipe.save_pretrained(tmp_path)
    assert torch.equal(draw(tiny.load(tmp_path)), draw(pipe))
    tiny.assert_same(on_ranks(2, rank_tasks.draw, tmp_path, {"parallel_config": {"tensor": 2}})[1][0], draw(pipe))
    divided = on_ranks(2, rank_tasks.draw, flux, {"parallel_config": {"tensor": 2}, "quantization_config": config})
    assert (divided[1][0] - exact).norm() < 1.5 * error
    with pytest.raises(ValueError, match="4 tensor ranks cannot divide"):
        on_ranks(4, rank_tasks.draw, tmp_path, {"parallel_config": {"tensor": 4}})


def test_the_command_line(flux, tmp_path, capsys):
    save_file(lora := tiny_flux.lora(stock(flux).transformer), tmp_path / "style.safetensors")
    assert main(["convert", str(flux), str(tmp_path / "copy")]) == 0
    assert main(["plan", str(tmp_path / "copy")]) == 0
    call = ["generate", "a red fox", "-m", str(tmp_path / "copy"), "--size", "20x12", "--steps", "2", "--seed", "0"]
    assert main([*call, "--lora", f"{tmp_path}/style.safetensors:0.5", "--step-cache", "-o", f"{tmp_path}/a.png"]) == 0
    (reference := stock(flux)).load_lora_weights(lora, "style")
    reference.set_adapters("style", 0.5)
    with Image.open(tmp_path / "a.png") as picture:
        expected = draw(reference, max_sequence_length=512, output_type="pil")[0]
        assert max(abs(a - b) for a, b in zip(picture.tobytes(), expected.tobytes(), strict=True)) <= 1
        assert json.loads(picture.info["diffusers-unified"])["guidance_scale"] == 3.5
    assert main([*call, "--think"]) == 2 and main(["chat", "-m", str(flux), "why?"]) == 2
    assert "takes no `think`" in (errors := capsys.readouterr().err) and "writes no text" in errors


def test_what_it_cannot_do_is_refused(flux):
    pipe = tiny.load(flux)
    for call, message in [({"image": tiny.photo()}, "takes no `image`"), ({"num_inference_steps": 0}, "at least 1")]:
        with pytest.raises(ValueError, match=message):
            draw(pipe, **call)
    with pytest.raises(ValueError, match="unpickled"):
        pipe.load_ip_adapter(flux, "adapter.bin")
    with pytest.raises(ValueError, match="Load it with UnifiedPipeline"):
        SenseNovaU1Pipeline.from_pretrained(flux)
    with pytest.raises(TypeError, match="'system_prompt'"):
        tiny.load(flux, system_prompt="")
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    pipe.enable_step_cache()
    with pytest.raises(ValueError, match="disable_cache"):
        draw(pipe)
    pipe.transformer.disable_cache()
    pipe.transformer.proj_out.bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError):
        draw(pipe)
