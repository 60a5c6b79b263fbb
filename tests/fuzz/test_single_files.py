"""The headers and marks of single files, up to the values that are read by them."""

import json
import struct

import gguf
import pytest
import torch
from safetensors.torch import save

from diffusers_unified.checkpoints.single_file import read_single_file
from diffusers_unified.pipelines.hunyuan_image_3.single_file import LAYOUT
from diffusers_unified.quantization.encodings import unpacked_on_reading
from tests.fuzz.harness import capped, damaged_bytes, damaged_file, fuzz
from tests.fuzz.test_files import with_damaged_header
from tests.single_files import write_gguf

STACK = "mlp.experts_down_proj"
W4A8 = {"format": "asym_w4a8_int8", "group_size": 16, "params": {"convrot_groupsize": 16}}
INT8 = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 4}


def read_all(file):
    for name, tensor in LAYOUT.as_published(read_single_file(file)).items():
        assert unpacked_on_reading(name, tensor).read().shape == tensor.shape


def test_the_marks_and_header_of_a_safetensors_file(tmp_path):
    records = {
        "mark": W4A8,
        "_quantization_metadata": {"layers": {"a": INT8}},
        "quantization": {"schema": "sensenova-w8a8-v2", "format": "int8-convrot", "layers": {"b": {"group_size": 4}}},
    }
    tensors = {
        f"{STACK}.weight": torch.ones(2, 3, 8, dtype=torch.int8),
        f"{STACK}.weight_s_rel": torch.ones(2, 3, 1, dtype=torch.uint8),
        f"{STACK}.weight_s_channel": torch.ones(2, 3),
        f"{STACK}.weight_codebook": torch.ones(2, 16),
        "c.weight": torch.ones(2, 2, 2).to(torch.float8_e5m2),
        "c.scale_weight": torch.tensor(1.0),
        "scaled_fp8": torch.ones(0),
    }
    for layer in "ab":
        tensors |= {f"{layer}.weight": torch.ones(2, 4, dtype=torch.int8), f"{layer}.weight_scale": torch.ones(2, 1)}

    def case(rng):
        target = rng.choice([*records, "header", "header", "tensor"])
        texts = {key: json.dumps(record).encode() for key, record in records.items()}
        if target in records:
            texts[target] = damaged_file(rng, records[target])
        changed = {**tensors, f"{STACK}.comfy_quant": torch.tensor(list(texts.pop("mark")), dtype=torch.uint8)}
        if target == "tensor":
            name = rng.choice(list(changed))
            shape = [rng.choice([0, 1, 2, 3, 4, 16]) for _ in range(rng.randrange(4))]
            changed[name] = torch.ones(shape).to(rng.choice([changed[name].dtype, torch.int8, torch.float32]))
        data = save(changed, {key: text.decode("latin-1") for key, text in texts.items()})
        (tmp_path / "file").write_bytes(with_damaged_header(rng, data) if target == "header" else data)
        read_all(tmp_path / "file")

    fuzz(case, 300)


def test_a_gguf_header(tmp_path):
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(torch.ones(3, 32).numpy(), kind)

    def add_fields(writer):
        writer.add_array("comfy.gguf.orig_shape.conv", [2, 3, 4, 4])
        writer.add_array("names", ["a", "b"])
        writer.add_custom_alignment(32)

    tensors = {"norm": torch.ones(2), "conv": (blocks, kind), "matrix": (blocks, kind)}
    good = write_gguf(tmp_path / "file", tensors, add_fields).read_bytes()
    header_bytes = gguf.GGUFReader(tmp_path / "file").data_offset

    def case(rng):
        data = bytearray(good)
        if rng.random() < 0.2:
            data = damaged_bytes(rng, good)
        else:
            start = rng.randrange(header_bytes)
            numbers = rng.choice([bytes([rng.randrange(40)]), rng.randbytes(1), b"\xff" * 8, bytes(8)])
            data[start : start + len(numbers)] = numbers
        (tmp_path / "damaged").write_bytes(data)
        read_all(tmp_path / "damaged")

    fuzz(case, 300)


@pytest.mark.parametrize(
    ("field", "cause"),
    [(struct.pack("<IIQ", 9, 0, 2**40), "values in its header"), (struct.pack("<IQ", 8, 2**32), "over the limit")],
    ids=["array", "text"],
)
def test_a_huge_count_in_a_large_gguf_file_is_refused_within_the_caps(tmp_path, field, cause):
    with (tmp_path / "file").open("wb") as stream:
        stream.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + field)
        stream.truncate(2**33)
    with capped(), pytest.raises((OSError, ValueError), match=cause):
        read_single_file(tmp_path / "file")
