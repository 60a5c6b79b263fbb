"""Quantised layers and their kernels, against the matrix that the CPU unpacks."""

import pytest
import torch

from diffusers_unified import QuantizationConfig
from diffusers_unified.quantization.formats import Int4, Int8
from diffusers_unified.quantization.layers import QuantizedLinear
from diffusers_unified.quantization.svdquant import SvdQuant
from tests import tiny
from tests.gpu.checks import TIERS, TOLERANCES, assert_rows_close, placement
from tests.marks import no_official_prompt, small_images
from tests.quantization import integer_check

pytestmark = [pytest.mark.gpu, small_images]

ALIGNED = [Int8(256, 512), Int4(256, 512, 64), Int4(96, 96, 32), Int4(64, 512, 128)]
FORMATS = [*ALIGNED, Int8(70, 100), Int4(70, 100, 32), SvdQuant(256, 512, 64, 8, False)]
ROWS = (1, 16, 17, 300)  # each of the kernel's block sizes, whole and cut


def packed(format):
    parts = format.pack(torch.randn(format.outputs, format.inputs) / format.inputs**0.5)
    return parts, format.matrix(parts).double()


@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_a_layer_and_its_gradient(format, dtype, device):
    parts, matrix = packed(format)
    layer = QuantizedLinear(format)
    layer.set_parts({name: part.to(device) for name, part in parts.items()})
    for rows in ROWS:
        inputs, upstream = (torch.randn(rows, width).to(dtype) for width in (format.inputs, format.outputs))
        moved = inputs.to(device, copy=True).requires_grad_()
        may_round_inputs = rows > 64 and dtype != torch.float32
        with torch.no_grad():
            assert_rows_close(layer(moved), inputs.double() @ matrix.T, TOLERANCES[dtype] + 0.01 * may_round_inputs)
        layer(moved).backward(upstream.to(device))
        assert_rows_close(moved.grad, upstream.double() @ matrix, TOLERANCES[dtype])


@pytest.mark.parametrize("format", [*ALIGNED, Int8(70, 100)], ids=repr)
def test_the_triton_kernel(format, triton_dtype, device):
    """Called directly, as a layer may choose to unpack instead."""
    from diffusers_unified.quantization import triton_kernels

    parts, matrix = packed(format)
    moved = [part.to(device) for part in parts.values()]
    for rows in ROWS:
        inputs = torch.randn(rows, format.inputs).to(triton_dtype)
        found = triton_kernels.matmul(inputs.to(device), *moved, 8 if isinstance(format, Int8) else 4)
        assert_rows_close(found, inputs.double() @ matrix.T, TOLERANCES[triton_dtype])


@pytest.mark.parametrize("format", integer_check.FORMATS, ids=repr)
def test_the_integer_kernel(format, triton_dtype, device):
    integer_check.check(format, triton_dtype, device, TOLERANCES[triton_dtype])


@pytest.mark.parametrize("format", FORMATS[:-1], ids=repr)
def test_unpacking(format, dtype, device):
    """Called directly, as a layer may choose a fused kernel instead."""
    parts, matrix = packed(format)
    inputs = torch.randn(17, format.inputs).to(dtype)
    found = format.multiply_unpacked(inputs.to(device), {name: part.to(device) for name, part in parts.items()})
    assert_rows_close(found, inputs.double() @ matrix.T, TOLERANCES[dtype])


@pytest.mark.parametrize("format", FORMATS, ids=repr)
def test_packing_on_the_device_is_as_good_as_on_the_cpu(format, device):
    weight = torch.randn(format.outputs, format.inputs)
    on_cpu, on_device = (format.matrix(format.pack(weight.to(place))).cpu() for place in ("cpu", device))
    assert (on_device - weight).norm() < 1.05 * (on_cpu - weight).norm()


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("format", ["int8", "int4"])
@no_official_prompt
def test_a_saved_quantised_pipeline_equals_the_cpus(name, format, tier, device, tmp_path):
    original = tiny.load(name, quantization_config=QuantizationConfig(format, modules="all"))
    original.save_pretrained(tmp_path)
    pipe = tiny.load(tmp_path, **placement(tier, device))
    tiny.assert_same(tiny.draw(pipe).cpu(), tiny.draw(original), atol=2e-3)
