"""Check a pipeline against what the publisher's code gave."""

import json
from contextlib import nullcontext

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.tiny import CHECKPOINTS

CASES = CHECKPOINTS.parent / "cases"
NAMES = sorted(folder.name for folder in CASES.iterdir())


def read(name):
    return json.loads((CASES / name / "case.json").read_text(encoding="utf-8")), load_file(
        CASES / name / "tensors.safetensors"
    )


def run(name, pipe, **changes):
    case, tensors = read(name)
    pipe.set_progress_bar_config(disable=True)
    if "lora" in case:
        pipe.load_lora_weights(CASES / name / case["lora"]["file"], adapter_name="case")
        pipe.set_adapters("case", case["lora"]["scale"])
    arguments = dict(case["arguments"])
    arguments["image"] = [Image.open(CASES / name / file) for file in arguments.get("image", [])]
    if "images" in tensors:
        arguments |= {"latents": tensors["latents"], "output_type": "pt"}
    is_transparent = any(image.has_transparency_data for image in arguments["image"])
    warns = is_transparent and case["checkpoint"].startswith("hunyuan")
    with pytest.warns(UserWarning, match="ignores transparency") if warns else nullcontext():
        return getattr(pipe, case["method"])(**arguments | changes)


def check(name, pipe):
    case, tensors = read(name)
    output = run(name, pipe)
    assert "images" in tensors or case["expect"]
    for field, expected in case.get("expect", {}).items():
        assert output[field] == expected
    if "images" in tensors:
        torch.testing.assert_close(output.images.cpu(), tensors["images"].float(), atol=case["atol"], rtol=0)
    return output
