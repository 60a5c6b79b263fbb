"""The publisher's few-step adapters, and adapters on the Hub."""

import warnings

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from safetensors.torch import save_file

from diffusers_unified.cli.main import main
from tests import tiny
from tests.lora.test_adapters import keyed, merged, random_pairs
from tests.marks import small_images
from tests.tiny import assert_same, draw

U1, U1_5 = "sensenova-u1-dense", "sensenova-u1-conv"
COMFYUI = "sensenova_u1.6_8b_mot_8step_lora_bf16"


def adapter_file(pipe, folder, stem):
    file = folder / f"{stem}.safetensors"
    save_file(keyed(random_pairs(pipe, endings=("o_proj_mot_gen",))), file)
    return file


@pytest.mark.parametrize(
    ("checkpoint", "stem", "steps"),
    [
        (U1, "SenseNova-U1-8B-MoT-LoRA-8step-V1.0", 8),
        (U1, "SenseNova-U1-8B-MoT-Infographic-LoRA-8step-V1.0", 8),
        (U1_5, "SenseNova-U1.5-8B-MoT-LoRA-8step", 8),
        (U1_5, "SenseNova-U1.5-8B-MoT-LoRA-8step-V2", 8),
        (U1_5, "SenseNova-U1.6-8B-MoT-LoRA-8step-v1.0", 8),
        (U1_5, "SenseNova-U1.6-8B-MoT-LoRA-8step-v1.0-ComfyUI", 8),
        (U1_5, "SenseNova-U1.6-8B-MoT-LoRA-4step-v1.0", 4),
        (U1_5, "SenseNova-U1.6-8B-MoT-LoRA-4step-v1.0-ComfyUI", 4),
        (U1_5, COMFYUI, 8),
        (U1_5, COMFYUI.replace("8step", "4step"), 4),
        (U1_5, "style_2008steps_lora", None),
        (U1_5, "style-lora-2000steps", None),
    ],
)
def test_a_few_step_adapter_is_known_by_its_name(checkpoint, stem, steps, tmp_path):
    pipe = tiny.load(checkpoint)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pipe.load_lora_weights(adapter_file(pipe, tmp_path, stem))
    defaults = pipe.config.num_inference_steps, pipe.config.guidance_scale, pipe.scheduler.config.shift
    assert defaults == ((steps, 1, 3) if steps else (50, 4, 3))
    assert sum(stem in str(warning.message) for warning in caught) == bool(steps)


@small_images
def test_comfyuis_8_step_file_gives_the_image_of_merged_weights_in_8_unguided_steps(tmp_path):
    pipe, reference = tiny.load(U1_5), tiny.load(U1_5)
    pairs = random_pairs(pipe, endings=("q_proj_mot_gen", "mlp_mot_gen.down_proj"))
    for module, (down, up) in pairs.items():
        reference.transformer.get_submodule(module).weight.data += up @ down
    file = tmp_path / f"{COMFYUI}.safetensors"
    save_file(keyed(pairs, "diffusion_model.{module}.lora_{side}.weight", ("down", "up")), file)
    with pytest.warns(UserWarning, match="is a few-step adapter"):
        pipe.load_lora_weights(file)
    assert_same(draw(pipe, num_inference_steps=None), draw(reference, num_inference_steps=8, guidance_scale=1.0))


@pytest.mark.filterwarnings("ignore:.* is a few-step adapter")
def test_a_few_step_adapter_on_another_base_or_shift_warns(tmp_path):
    pipe = tiny.load(U1)
    with pytest.warns(UserWarning, match=r"distilled from SenseNova-U1\.6"):
        pipe.load_lora_weights(adapter_file(pipe, tmp_path, COMFYUI))
    pipe = tiny.load(U1_5, scheduler=FlowMatchEulerDiscreteScheduler(shift=1.0))
    with pytest.warns(UserWarning, match="is for a shift of 3"):
        pipe.load_lora_weights(adapter_file(pipe, tmp_path, COMFYUI))


@pytest.fixture
def pairs(hub, sensenova, tmp_path):
    """Those of "fast[1].safetensors", in a repository with other adapters."""
    folder, pairs = tmp_path / "repository", random_pairs(sensenova)
    (folder / "nested").mkdir(parents=True)
    alphas = {f"{module}.alpha": torch.tensor(2.0) for module in pairs}
    save_file(keyed(pairs) | alphas, folder / "fast[1].safetensors")
    save_file(keyed(pairs), folder / "nested" / "only.safetensors")
    save_file(keyed(pairs), folder / "plain.safetensors")
    save_file(keyed(pairs, "elsewhere.{module}.lora_{side}.weight"), folder / "foreign.safetensors")
    (folder / "adapter_config.json").write_text('{"lora_alpha": 64}', encoding="utf-8")  # of no file in particular
    hub.publish("maker/loras", folder)
    return pairs


def downloaded(hub):
    return [file for file in hub.downloads if file != "adapter_config.json"]


@pytest.mark.parametrize(
    ("name", "options", "file"),
    [
        ("maker/loras", {"weight_name": "fast[1].safetensors"}, "fast[1].safetensors"),
        ("maker/loras/plain.safetensors", {}, "plain.safetensors"),
        ("maker/loras/nested/only.safetensors", {}, "nested/only.safetensors"),
        ("maker/loras", {"subfolder": "nested"}, "nested/only.safetensors"),
    ],
)
@small_images
def test_only_the_file_that_is_needed_is_downloaded(hub, sensenova, pairs, tmp_path, name, options, file):
    options = {"cache_dir": tmp_path / "cache", **options}
    expected = merged(tiny.SENSENOVA, (pairs, 1))
    sensenova.load_lora_weights(name, **options)
    assert downloaded(hub) == [file]
    assert_same(draw(sensenova), expected)

    hub.reset()
    sensenova.unload_lora_weights()
    sensenova.load_lora_weights(name, local_files_only=True, **options)
    assert_same(draw(sensenova), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has 3 safetensors files.*Name one"),
        ({"weight_name": "absent.safetensors"}, "has no 'absent.safetensors'. Choose one of.*plain"),
        ({"weight_name": "pickled.bin"}, "pickle"),
        ({"weight_name": "foreign.safetensors"}, "does not fit this model"),
        ({"weight_name": "plain.safetensors", "adapter_name": "a.b"}, "has a dot"),
        ({"weight_name": "plain.safetensors", "adapter_name": "absent", "hotswap": True}, "No adapter is named"),
    ],
)
def test_a_refusal_comes_before_the_download(hub, sensenova, pairs, tmp_path, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        sensenova.load_lora_weights("maker/loras", cache_dir=tmp_path / "cache", **options)
    assert downloaded(hub) == []


@small_images
def test_the_command_line_names_a_file_on_the_hub(hub, pairs, tmp_path):
    call = ["generate", "a fox", "-m", str(tiny.CHECKPOINTS / tiny.SENSENOVA), "--size=32x32", "--steps=1"]
    call += ["--system-prompt=Draw.", "-o", str(tmp_path / "out.png")]
    assert main([*call, "--lora", "maker/loras/foreign.safetensors"]) == 2
    assert main([*call, "--lora", "maker/loras/plain.safetensors:0.5"]) == 0
    assert downloaded(hub) == ["plain.safetensors"]
