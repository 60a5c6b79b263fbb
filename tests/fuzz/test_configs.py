import json

import pytest

from diffusers_unified import HunyuanImage3Config, QuantizationConfig, SenseNovaU1Config
from diffusers_unified.checkpoints.settings import Settings
from tests import tiny
from tests.fuzz.harness import damaged_file, damaged_json, fuzz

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
            if hasattr(pipe, "_read_request"):  # FLUX.1's settings are read by diffusers and transformers as it draws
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
    ],
    ids=["ours"],
)
def test_a_quantisation_config(good):
    fuzz(lambda rng: QuantizationConfig.from_dict(own if isinstance(own := damaged_json(rng, good), dict) else {}), 500)


def test_a_saved_config_cannot_make_transformers_count_for_ever():
    assert len(SenseNovaU1Config.from_dict({"num_labels": 1000, "hidden_size": 64}).id2label) == 2
