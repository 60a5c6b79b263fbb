"""Unpack and multiply in one GPU kernel, so that no unpacked weight is written to memory."""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_OUTPUTS = 64


@triton.jit(do_not_specialize=["rows"])
def packed_matmul(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    inputs,
    codes,
    scales,
    outputs,
    rows,
    width_in,
    width_out,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
):
    # In 64 bits: rows times width passes 2**31 in a large edit.
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    out = (tl.program_id(1) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)).to(tl.int64)[None, :]
    total = tl.zeros((BLOCK_ROWS, BLOCK_OUT), dtype=tl.float32)
    for start in range(0, width_in, BLOCK_IN):
        inner = start + tl.arange(0, BLOCK_IN)
        across = inner[None, :]
        down = inner[:, None]
        block = tl.load(inputs + row * width_in + across, mask=(row < rows) & (across < width_in), other=0.0)
        inside = (down < width_in) & (out < width_out)
        if BITS == 8:
            weight = tl.load(codes + out * width_in + down, mask=inside, other=0).to(tl.float32)
        else:
            byte = tl.load(codes + (out // 32 * width_in + down) * 16 + out % 16, mask=inside, other=0)
            code = (byte.to(tl.int32) >> (out % 32 // 16 * 4).to(tl.int32)) & 15
            pair = scales + (start // GROUP * width_out + out) * 2
            step = tl.load(pair, mask=out < width_out, other=0.0).to(tl.float32)
            centre = tl.load(pair + 1, mask=out < width_out, other=0.0).to(tl.float32)
            weight = (code - 8).to(tl.float32) * step + centre
        total = tl.dot(block, weight.to(block.dtype), total)
    if BITS == 8:
        total *= tl.load(scales + out, mask=out < width_out, other=0.0).to(tl.float32)
    tl.store(outputs + row * width_out + out, total.to(outputs.dtype.element_ty), mask=(row < rows) & (out < width_out))


def constants(bits: int, rows: int, group: int) -> dict[str, int]:
    """A block of inputs lies within one group."""
    if rows <= 16:
        block_rows = 16
    elif rows <= 256:
        block_rows = 64
    else:
        block_rows = 128
    block_in = min(group, 64)
    return {"BITS": bits, "GROUP": group, "BLOCK_ROWS": block_rows, "BLOCK_OUT": BLOCK_OUTPUTS, "BLOCK_IN": block_in}


def matmul(inputs: Tensor, codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    rows, width_in = inputs.shape
    if bits == 8:
        width_out = len(codes)
        group = 64  # int8 has no groups, so this only sets the block of inputs
    else:
        width_out = scales.shape[1]
        group = width_in // len(scales)
    outputs = inputs.new_empty(rows, width_out)
    launch = constants(bits, rows, group)
    grid = triton.cdiv(rows, launch["BLOCK_ROWS"]), triton.cdiv(width_out, BLOCK_OUTPUTS)
    on_device = torch.cuda.device(inputs.device) if inputs.is_cuda else nullcontext()
    with on_device:
        packed_matmul[grid](inputs.contiguous(), codes, scales, outputs, rows, width_in, width_out, **launch)
    return outputs
