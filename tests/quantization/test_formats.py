import os
import random
from importlib.util import find_spec

import pytest
import torch

from diffusers_unified.quantization import kernels
from diffusers_unified.quantization.formats import Int4, Int8
from diffusers_unified.quantization.layers import QuantizedLinear
from diffusers_unified.quantization.svdquant import SvdQuant, round_activations
from tests import tiny


def random_format(kind, rng):
    outputs, inputs = (rng.choice([rng.randint(1, 200), 32 * rng.randint(1, 8)]) for _ in range(2))
    group = Int4.fitting_group(inputs, rng.choice([32, 64, 128]))
    if kind is SvdQuant:
        return SvdQuant(outputs, inputs, group, min(4, outputs, inputs), False)
    return Int8(outputs, inputs) if kind is Int8 else Int4(outputs, inputs, group)


def error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize(("kind", "bound"), [(Int8, 0.01), (Int4, 0.095), (SvdQuant, 0.095)])
def test_any_shape_packs_to_its_layout_and_multiplies_as_its_matrix(kind, bound, monkeypatch):
    monkeypatch.setattr("diffusers_unified.quantization.formats.Format.block_values", 4096)
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(20):
        format = random_format(kind, rng)
        weight = torch.randn(format.outputs, format.inputs) * 10 ** rng.uniform(-2, 0)
        layer = QuantizedLinear(format, torch.nn.Parameter(torch.zeros(format.outputs)))
        layer.set_parts(format.pack(weight))
        assert [(n, p.shape, p.dtype) for n, p in layer.parts.items()] == [
            (n, p.shape, p.dtype) for n, p in format.layout().items()
        ]
        matrix = format.matrix(layer.parts)
        assert error(matrix, weight) < bound
        for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 0.015), (torch.float16, 0.003)):
            inputs = torch.randn(rng.choice([1, 3, 70]), 2, format.inputs, dtype=dtype, requires_grad=True)
            layer.bias.data = layer.bias.data.to(dtype)
            outputs, gradient = layer(inputs), torch.randn(len(inputs), 2, format.outputs, dtype=dtype)
            assert outputs.dtype == dtype
            assert error(outputs.detach(), inputs.detach().float() @ matrix.T) < tolerance
            assert error(torch.autograd.grad(outputs, inputs, gradient)[0], gradient.float() @ matrix) < tolerance


def test_the_int4_layout_is_the_documented_one():
    codes, scales = torch.randint(16, (64, 128), dtype=torch.uint8), torch.randn(64, 2, 2).bfloat16()
    parts = Int4.arrange(codes, scales)
    assert parts["weight"][1, 70, 3] == codes[35, 70] + 16 * codes[51, 70]
    step, centre = parts["group_scales"][1, 35].float()
    assert Int4(64, 128, 64).matrix(parts)[35, 70] == (int(codes[35, 70]) - 8) * step + centre


@pytest.mark.parametrize("format", [Int8(32, 64), Int4(32, 64, 32), SvdQuant(32, 64, 32, 4, True)], ids=repr)
@pytest.mark.parametrize("value", [0.0, 0.25])
def test_a_constant_matrix_survives(format, value):
    weight = torch.full((32, 64), value)
    tiny.assert_same(format.matrix(format.pack(weight, torch.zeros(64))), weight, atol=0.004)


def test_the_levels_beat_plain_minimum_to_maximum_rounding():
    groups = torch.randn(256, 64, generator=tiny.seeded())
    low, step = groups.amin(1, True), (groups.amax(1, True) - groups.amin(1, True)) / 15
    format = Int4(256, 64, 64)
    plain = error(((groups - low) / step).round() * step + low, groups)
    assert error(format.matrix(format.pack(groups)), groups) < 0.95 * plain


def test_svdquant_halves_the_error_of_inputs_with_outliers():
    torch.manual_seed(0)
    weight, inputs = torch.randn(128, 256), torch.randn(64, 256) * (1 + 30 * (torch.rand(256) < 0.03))
    plain, svd = Int4(128, 256, 64), SvdQuant(128, 256, 64, 8, True)
    state = torch.get_rng_state()
    parts = svd.pack(weight, inputs.square().mean(0).sqrt())
    assert torch.equal(state, torch.get_rng_state())
    rounded = plain.multiply(round_activations(inputs, 64), plain.pack(weight))
    assert error(svd.multiply(inputs, parts), inputs @ weight.T) < 0.5 * error(rounded, inputs @ weight.T)
    assert all(len(row.unique()) <= 15 for row in round_activations(inputs, 64).view(-1, 64))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="no vector kernel")
@pytest.mark.parametrize("format", [Int8(64, 64), Int4(64, 64, 64), Int4(64, 64, 32)], ids=repr)
def test_decoding_in_bfloat16_unpacks_nothing_wherever_the_weights_lie(format, monkeypatch, use_kernel):
    use_kernel("none")
    parts, inputs = format.pack(torch.randn(64, 64)), torch.randn(1, 64).bfloat16()
    expected = format.multiply(inputs, parts)
    shifted = {name: torch.cat([part.flatten()[:1], part.flatten()])[1:].view_as(part) for name, part in parts.items()}
    monkeypatch.setattr(type(format), "unpack", None)
    assert torch.equal(format.multiply(inputs, shifted), expected)


def test_the_wide_cpu_layout(monkeypatch):
    def with_tiles_of_64(inputs, codes, scales):
        tiles = codes.view(-1, inputs.shape[1], 32)
        values = torch.cat([tiles & 15, tiles >> 4], dim=2).transpose(0, 1).flatten(1).float() - 8
        step, centre = scales.float().repeat_interleave(len(values) // len(scales), dim=0).unbind(-1)
        return inputs.float() @ (values * step + centre)

    monkeypatch.setattr(kernels, "_cpu_int4", with_tiles_of_64)
    format, inputs = Int4(96, 128, 64), torch.randn(5, 128)
    parts = format.pack(torch.randn(96, 128))
    for kernel in (kernels._cpu_int4_in_pairs, kernels._cpu_int4_in_wide_tiles):
        assert error(kernel(inputs, *parts.values()), inputs @ format.matrix(parts).T) < 1e-5


INTERPRETED = """
import torch
from diffusers_unified.quantization import formats, triton_kernels
torch.manual_seed(0)
for bits, format in [(8, formats.Int8(70, 100)), (4, formats.Int4(96, 96, 32)), (4, formats.Int4(32, 256, 128))]:
    for rows in (1, 70):
        parts, inputs = format.pack(torch.randn(format.outputs, format.inputs)), torch.randn(rows, format.inputs).half()
        found = triton_kernels.matmul(inputs, *parts.values(), bits)
        torch.testing.assert_close(found.float(), inputs.float() @ format.matrix(parts).T, atol=0.03, rtol=0.002)
from tests.quantization import integer_check
for format in integer_check.FORMATS:
    integer_check.check(format, torch.float16, "cpu", tolerance=0.001)
print("equal")
"""
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


@needs_triton
def test_the_gpu_kernel_under_the_interpreter():
    assert tiny.run_python("-c", INTERPRETED, env={**os.environ, "TRITON_INTERPRET": "1"}) == "equal\n"


@needs_triton
@pytest.mark.parametrize(("capability", "bits", "rows"), [(80, 4, 1), (90, 4, 1000), (80, 8, 100), (90, 8, 1)])
def test_the_gpu_kernel_compiles_to_tensor_core_code(capability, bits, rows, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from diffusers_unified.quantization.triton_kernels import constants, packed_matmul

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    chosen = constants(bits, rows, 64)
    types = ["*bf16", "*u8" if bits == 4 else "*i8", "*bf16", "*bf16", *["i32"] * 3, *["constexpr"] * len(chosen)]
    source = triton.compiler.ASTSource(packed_matmul, dict(zip(packed_matmul.arg_names, types, strict=True)), chosen)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert "mma" in compiled.asm["ptx"] and compiled.asm["cubin"]
