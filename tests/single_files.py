"""The small single files, and ways to write more."""

import json
import shutil

import gguf
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from diffusers_unified import UnifiedPipeline
from tests import tiny

REPACKS = tiny.CHECKPOINTS.parent / "repacks"
W4A8, INT8, GGUF = CASES = ("hunyuan-image-3-w4a8", "sensenova-u1-comfy-int8", "sensenova-u1-gguf")


def read_case(name):
    return json.loads((REPACKS / name / "case.json").read_text(encoding="utf-8"))


def file_of(name):
    return REPACKS / name / read_case(name)["file"]


def copy_config(name, target):
    shutil.copytree(REPACKS / name / "config", target)
    if borrow := read_case(name).get("borrow"):
        shutil.copy(tiny.CHECKPOINTS / borrow["checkpoint"] / borrow["shard"], target)
    return target


def load(files, config, **options):
    pipe = UnifiedPipeline.from_single_file(files, config=config, **{"dtype": torch.float32, **options})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def check(name, pipe, rms=3e-4):
    """The case's image and tokens. The image is stored in float16."""
    case = read_case(name)
    expected = load_file(REPACKS / name / "tensors.safetensors")
    arguments = dict(case["arguments"])
    if "image" in arguments:
        arguments["image"] = [Image.open(REPACKS / name / file) for file in arguments["image"]]
    images = pipe(**arguments, latents=expected["latents"], output_type="pt").images
    assert (images - expected["images"]).square().mean().sqrt() < rms
    assert pipe.generate_text(**case["text"]["arguments"]).token_ids == case["text"]["token_ids"]


def published_tensors(name):
    tensors = {}
    for file in (tiny.CHECKPOINTS / name).glob("*.safetensors"):
        tensors |= load_file(file)
    return tensors


def mark(**settings):
    return torch.frombuffer(bytearray(json.dumps(settings).encode()), dtype=torch.uint8)


def rotation(size):
    """By its entries: each base-4 digit at which row and column add up to 3 flips the sign."""
    index = torch.arange(size)
    flips = torch.zeros(size, size)
    place = 1
    while place < size:
        digits = index // place % 4
        flips += digits[:, None] + digits == 3
        place *= 4
    return (-1) ** flips / size**0.5


def rotated(weight, size):
    return (weight.float().unflatten(-1, (-1, size)) @ rotation(size)).flatten(-2)


def write_gguf(file, tensors, prepare=None):
    """A value is a float tensor, or the bytes of its blocks and their type."""
    writer = gguf.GGUFWriter(file, "test")
    if prepare:
        prepare(writer)
    for name, value in tensors.items():
        if isinstance(value, tuple):
            writer.add_tensor(name, value[0], raw_dtype=value[1])
        else:
            writer.add_tensor(name, np.ascontiguousarray(value.float().numpy()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
