"""Matmuls with int8 activations, without a GPU. tests/layers/test_kernel_choice.py has the choice of them."""

import pytest
import torch

from diffusers_unified.quantization.integer_matmul import round_inputs


@pytest.mark.parametrize("width", [1, 64, 100])
def test_an_outlier_coarsens_only_its_block(width):
    inputs = torch.randn(9, 64 + width, generator=torch.Generator().manual_seed(0))
    inputs[:, 0], inputs[0] = 1e4, 0
    errors = (round_inputs(inputs) - inputs).abs()
    assert errors[:, :64].max() <= 1e4 / 254 and errors[:, 64:].max() <= inputs[:, 64:].abs().max() / 253
    assert not errors[0].any() and errors[1:, 1:64].mean() > 0.1


@pytest.mark.parametrize(("capability", "bits", "group"), [(80, 4, 64), (90, 8, 0)])
def test_the_kernels_compile_to_integer_tensor_core_code(capability, bits, group, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from diffusers_unified.quantization.integer_kernels import TILE, WARPS, multiply_blocks, round_blocks

    def compiled(kernel, types, **constants):
        signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(kernel.arg_names[: len(types)])}
        del aligned[kernel.arg_names.index("rows"),]
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": WARPS}).asm

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    activations = ["*i8", "*fp32", "*fp32"]
    assert compiled(round_blocks, ["*bf16", *activations, *["i32"] * 3], BLOCK_ROWS=32, BLOCK=64)["cubin"]
    types = [*activations, "*u8" if bits == 4 else "*i8", "*bf16", "*bf16", *["i32"] * 4]
    code = compiled(multiply_blocks, types, BITS=bits, GROUP=group, BLOCK=64, TILE=TILE)
    assert ".s32.s8.s8" in code["ptx"] and code["cubin"]
