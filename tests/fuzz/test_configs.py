import json
import re
import shutil

import pytest

from diffusers_unified import HunyuanImage3Config, QuantizationConfig, SenseNovaU1Config, UnifiedPipeline
from diffusers_unified.checkpoints.settings import Settings
from diffusers_unified.quantization.stored import check_quantization
from tests import tiny
from tests.fuzz.harness import damaged_file, damaged_json, fuzz
from tests.marks import no_official_prompt

CONFIGS = {tiny.SENSENOVA: SenseNovaU1Config, tiny.HUNYUAN: HunyuanImage3Config}


def read(file):
    return json.loads(file.read_text(encoding="utf-8"))


def fuzz_loading(folder, files, count):
    """Whatever loads must also draw and write, or be refused clearly."""
    good = {file: file.read_bytes() for file in files}

    def case(rng):
        file = rng.choice(files)
        file.write_bytes(damaged_file(rng, json.loads(good[file])))
        try:
            pipe = tiny.load(folder, dtype=None)
            if not isinstance(pipe, UnifiedPipeline):
                pipe("a fox", height=8, width=8, num_inference_steps=1, max_sequence_length=8)
            else:
                pipe("a fox", height=32, width=32, num_inference_steps=1, think=False)
                tiny.ask(pipe, image=tiny.photo(), max_new_tokens=1)
        finally:
            file.write_bytes(good[file])

    fuzz(case, count, (ValueError, OSError, FloatingPointError))


def test_a_publishers_config(name, tmp_path):
    good, file = read(tiny.CHECKPOINTS / name / "config.json"), tmp_path / "config.json"

    def case(rng):
        file.write_bytes(damaged_file(rng, good))
        CONFIGS[name].from_published(Settings.read(file))

    fuzz(case, 300)


def test_a_saved_config(name):
    good = CONFIGS[name].from_published(Settings.read(tiny.CHECKPOINTS / name / "config.json")).to_dict()
    fuzz(lambda rng: CONFIGS[name].from_dict(own if isinstance(own := damaged_json(rng, good), dict) else {}), 400)


def test_loading_a_publishers_folder(folder):
    fuzz_loading(folder, [folder / "config.json"] * 3 + list(folder.glob("generation_config.json")), 8)


@pytest.mark.parametrize(
    "good",
    [
        QuantizationConfig("svdquant-int4", modules=["experts", "q_proj"], quantize_activations=True).to_dict(),
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "load_in_8bit": False},
    ],
    ids=["ours", "bitsandbytes"],
)
def test_a_quantisation_config(good):
    fuzz(lambda rng: check_quantization(Settings({"quantization_config": damaged_json(rng, good)}, "config.json")), 500)


def test_a_saved_config_cannot_make_transformers_count_for_ever():
    assert len(SenseNovaU1Config.from_dict({"num_labels": 1000, "hidden_size": 64}).id2label) == 2


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "flux"])
@no_official_prompt
def test_loading_a_saved_folder(family, flux, tmp_path):
    tiny.load(flux if family == "flux" else family).save_pretrained(tmp_path)
    configs = [file for file in sorted(tmp_path.glob("*/*config.json")) if "tokenizer" not in file.name]
    fuzz_loading(tmp_path, [tmp_path / "model_index.json"] * 2 + configs, 8)


FLUX_FAULTS = {
    "transformer/config.json": {"axes_dims_rope": [[6, 6], [5, 5, 6], [0, 0, 0]]},
    "vae/config.json": {"shift_factor": [None], "scaling_factor": [0], "norm_num_groups": [-1]},
    "scheduler/scheduler_config.json": {"base_shift": [None, 1000], "max_image_seq_len": [256]},
    "text_encoder/config.json": {"return_dict": [False], "eos_token_id": [None], "num_attention_heads": [-1]},
    "text_encoder_2/config.json": {"relative_attention_max_distance": [0], "dropout_rate": [float("nan")]},
    "tokenizer/tokenizer_config.json": {"model_max_length": [0, 1000, None], "pad_token": [None]},
    "tokenizer_2/tokenizer_config.json": {"model_max_length": ["x"], "pad_token": [None]},
}


@pytest.mark.parametrize("name", FLUX_FAULTS)
def test_a_flux_config_that_would_fail_in_a_call_is_named_in_one_line(name, flux, tmp_path):
    file = shutil.copytree(flux, tmp_path / "flux") / name
    good = read(file)
    for key, values in FLUX_FAULTS[name].items():
        for value in values:
            file.write_text(json.dumps(good | {key: value}), encoding="utf-8")
            with pytest.raises(ValueError, match=rf"\A{re.escape(str(file))}.*{key}.*\Z"):
                tiny.load(tmp_path / "flux")


@pytest.mark.parametrize("component", ["scheduler", "tokenizer_2"])
def test_a_flux_index_that_lacks_a_component_is_named_by_the_call(component, flux, tmp_path):
    index = shutil.copytree(flux, tmp_path / "flux") / "model_index.json"
    tiny.edit_json(index, lambda values: values.pop(component))
    with pytest.raises(ValueError, match=f"no {component}: {re.escape(str(index))}"):
        tiny.load(index.parent)("a fox")
