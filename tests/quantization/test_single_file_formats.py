"""Our unpacking of single files' formats, against their own libraries and against the plain arithmetic."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from diffusers_unified.checkpoints.encoded import Encoding, FileTensor
from diffusers_unified.checkpoints.header import StoredTensor
from diffusers_unified.quantization.embedding import QuantizedEmbedding
from diffusers_unified.quantization.encodings import unpacked_on_reading
from diffusers_unified.quantization.gguf_blocks import BLOCK_TYPES, GgufBlocks
from diffusers_unified.quantization.row_formats import W4A8, RotatedInt8, RowFormat, ScaledFp8
from tests.single_files import rotated
from tests.tiny import seeded

OUTPUTS, INPUTS = 70, 512
SCALED = [
    RotatedInt8(OUTPUTS, INPUTS, 256, (OUTPUTS,)),
    RotatedInt8(OUTPUTS, INPUTS, 16, ()),
    RotatedInt8(OUTPUTS, INPUTS, 1, (OUTPUTS,)),
    ScaledFp8(OUTPUTS, INPUTS, 1, (), torch.float8_e4m3fn),
    ScaledFp8(OUTPUTS, INPUTS, 1, (OUTPUTS,), torch.float8_e5m2),
    W4A8(OUTPUTS, INPUTS, 256, 16, True),
    W4A8(OUTPUTS, INPUTS, 64, 32, False),
    W4A8(OUTPUTS, INPUTS, 4, 8, True),
]


def random_parts(format):
    generator = seeded()
    parts = {}
    for name, like in format.layout().items():
        if like.is_floating_point():
            parts[name] = torch.randn(like.shape, generator=generator) / (1 if "codebook" in name else 100)
        else:
            parts[name] = torch.randint(256, like.shape, generator=generator, dtype=torch.uint8).view(like.dtype)
    if isinstance(format, ScaledFp8):
        parts["weight"] = torch.randn(OUTPUTS, INPUTS, generator=generator).mul(50).to(format.fp8).view(torch.uint8)
    if isinstance(format, W4A8):  # up to 128, so that codes are clamped too
        parts["weight_s_rel"] %= 113
    if isinstance(format, GgufBlocks):  # so that no scale is infinite
        parts["weight"][:, 1::2] &= 0b10101111
    return parts


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_gguf_type_equals_the_gguf_packages(name):
    kind = gguf.GGMLQuantizationType[name]
    assert gguf.GGML_QUANT_SIZES[kind] == BLOCK_TYPES[name][:2]
    format = GgufBlocks(OUTPUTS, INPUTS, name)
    blocks = torch.randint(256, format.layout()["weight"].shape, generator=seeded(), dtype=torch.uint8)
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
    assert expected.isfinite().float().mean() > 0.8
    torch.testing.assert_close(format.matrix({"weight": blocks}), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", SCALED, ids=repr)
def test_a_scaled_format_equals_its_arithmetic(format):
    parts = random_parts(format)
    if isinstance(format, W4A8):
        codes = torch.stack([parts["weight"] & 15, parts["weight"] >> 4], dim=-1).flatten(1).long()
        levels = parts["weight_codebook"][codes] if format.has_codebook else codes - 8
        group_scales = parts["weight_s_rel"].view(torch.float8_e4m3fn).float().repeat_interleave(format.group, 1)
        weight = (levels * group_scales).round().clamp(-127, 127) * parts["weight_s_channel"][:, None]
    else:
        weight = parts["weight"].view(getattr(format, "fp8", torch.int8)).float() * parts["weight_scale"].view(-1, 1)
    torch.testing.assert_close(format.matrix(parts), rotated(weight, format.rotation))


@pytest.mark.parametrize("format", SCALED, ids=repr)
def test_a_scaled_format_equals_comfy_kitchens(format):
    quantization = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    w4a8 = pytest.importorskip("comfy_kitchen.backends.eager.w4a8_int8")
    parts = random_parts(format)
    weight = parts["weight"]
    if isinstance(format, W4A8):
        expected = w4a8.dequantize_w4a8_int8_weight(
            weight.view(torch.int8),
            parts["weight_s_rel"].view(torch.float8_e4m3fn),
            parts["weight_s_channel"],
            parts.get("weight_codebook"),
            group_size=format.group,
            convrot_groupsize=format.rotation,
            output_dtype=torch.float32,
        )
    elif isinstance(format, ScaledFp8):
        scale = parts["weight_scale"].view(-1, 1)
        expected = quantization.dequantize_per_tensor_fp8(weight.view(format.fp8), scale, torch.float32)
    elif format.rotation > 1:
        scale = parts["weight_scale"].view(-1, 1)
        expected = quantization.dequantize_int8_convrot_weight(weight, scale, format.rotation)
    else:
        expected = quantization.dequantize_int8_simple(weight, parts["weight_scale"].view(-1, 1))
    torch.testing.assert_close(format.matrix(parts), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("format", [*SCALED, GgufBlocks(OUTPUTS, INPUTS, "Q3_K")], ids=repr)
def test_matmuls_and_look_ups_are_those_of_the_matrix(format, monkeypatch):
    monkeypatch.setattr(RowFormat, "block_values", 1)
    parts = random_parts(format)
    matrix = format.matrix(parts)
    inputs = torch.randn(5, INPUTS, generator=seeded(1))
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)):
        outputs = format.multiply(inputs.to(dtype), parts)
        assert outputs.dtype == dtype
        assert (outputs - inputs @ matrix.T).norm() < tolerance * (inputs @ matrix.T).norm()
    assert format.multiply(inputs[:0], parts).shape == (0, OUTPUTS)
    gradient = inputs[:, :OUTPUTS]
    assert (format.multiply_back(gradient, parts) - gradient @ matrix).norm() < 1e-5 * (gradient @ matrix).norm()

    table = QuantizedEmbedding(format, torch.float32)
    table.load_state_dict(parts, assign=True)
    for ids in (torch.tensor([[69, 0], [3, 3]]), torch.tensor([], dtype=torch.long)):
        torch.testing.assert_close(table(ids), matrix[ids])


def test_any_rows_of_a_tensor_that_is_unpacked_on_reading(tmp_path):
    format = GgufBlocks(3, 256, "Q4_K")
    parts = random_parts(format)
    file = Path(tmp_path / "blocks")
    file.write_bytes(b"x" + parts["weight"].numpy().tobytes())
    stored = StoredTensor(file, 1, torch.uint8, (3 * 144,))
    tensor = unpacked_on_reading("conv", FileTensor((16, 3, 4, 4), {"weight": stored}, Encoding("Q4_K")))
    expected = format.matrix(parts).view(16, 3, 4, 4)
    assert torch.equal(tensor.read(), expected)
    assert torch.equal(tensor.rows(3, 14).rows(2, 8).read(), expected[5:11])
