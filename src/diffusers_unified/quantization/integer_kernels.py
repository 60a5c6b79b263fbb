"""The Triton kernels of `integer_matmul`."""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128  # rows and outputs of one program
WARPS = 8  # with fewer, a tile's integer and float sums do not fit in the registers
_ROUNDED_ROWS = 32


@triton.jit(do_not_specialize=["rows"])
def round_blocks(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    inputs, rounded, steps, sums, rows, width, padded_width, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    # In 64 bits: rows times width passes 2**31 in a large edit.
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)
    block = tl.program_id(1)
    column = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (row < rows)[:, None]
    values = tl.load(inputs + row[:, None] * width + column, mask=inside & (column < width), other=0.0).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(values), axis=1) / 127, 1e-30)
    levels = tl.floor(values / step[:, None] + 0.5)
    level_sum = tl.sum(levels, axis=1)
    step = tl.where(level_sum == level_sum, step, level_sum)  # an integer cannot hold a NaN, so its scale does
    tl.store(rounded + row[:, None] * padded_width + column, levels.to(tl.int8), mask=inside)
    tl.store(steps + block * rows + row, step, mask=row < rows)
    tl.store(sums + block * rows + row, level_sum * step, mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def multiply_blocks(  # type: ignore[no-untyped-def]
    rounded,
    steps,
    sums,
    codes,
    scales,
    outputs,
    rows,
    width_in,
    padded_width,
    width_out,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,  # of the weights' scales, or 0 if an output has just one
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
):
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    out = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)
    has_row = row < rows
    has_out = out < width_out
    total = tl.zeros((TILE, TILE), dtype=tl.float32)
    for start in range(0, padded_width, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        levels = tl.load(rounded + row[:, None] * padded_width + inner[None, :], mask=has_row[:, None], other=0)
        inside = (inner < width_in)[:, None] & has_out[None, :]
        if BITS == 8:
            weight = tl.load(codes + out[None, :] * width_in + inner[:, None], mask=inside, other=0)
        else:
            place = (out[None, :] // 32 * width_in + inner[:, None]) * 16 + out[None, :] % 16
            byte = tl.load(codes + place, mask=inside, other=0).to(tl.int32)
            weight = (((byte >> (out[None, :] % 32 // 16 * 4).to(tl.int32)) & 15) - 8).to(tl.int8)
        block_place = start // BLOCK * rows + row
        step = tl.load(steps + block_place, mask=has_row, other=0.0)
        term = tl.dot(levels, weight, out_dtype=tl.int32).to(tl.float32) * step[:, None]
        if BITS == 4:
            pair = scales + (start // GROUP * width_out + out) * 2
            scale = tl.load(pair, mask=has_out, other=0.0).to(tl.float32)
            centre = tl.load(pair + 1, mask=has_out, other=0.0).to(tl.float32)
            total += term * scale[None, :]
            total += tl.load(sums + block_place, mask=has_row, other=0.0)[:, None] * centre[None, :]
        elif GROUP:
            scale = tl.load(scales + start // GROUP * width_out + out, mask=has_out, other=0.0).to(tl.float32)
            total += term * scale[None, :]
        else:
            total += term
    if GROUP == 0:
        total *= tl.load(scales + out, mask=has_out, other=0.0).to(tl.float32)[None, :]
    target = outputs + row[:, None] * width_out + out[None, :]
    tl.store(target, total.to(outputs.dtype.element_ty), mask=has_row[:, None] & has_out[None, :])


def matmul(inputs: Tensor, codes: Tensor, scales: Tensor, block: int) -> Tensor:
    rows, width_in = inputs.shape
    bits = 4 if codes.dtype == torch.uint8 else 8
    if scales.ndim == 2:
        scales = scales.T  # by group, as with 4 bits
    group = 0 if scales.ndim == 1 else width_in // len(scales)
    width_out = scales.shape[1] if group else len(codes)
    block = min(block, group or block)  # a block lies within one group
    blocks = triton.cdiv(width_in, block)

    rounded = inputs.new_empty(rows, blocks * block, dtype=torch.int8)
    activations = rounded, *(inputs.new_empty(blocks, rows, dtype=torch.float32) for _ in ("steps", "sums"))
    weights = codes.contiguous(), scales.contiguous()
    outputs = inputs.new_empty(rows, width_out)
    sizes = rows, width_in, blocks * block
    with torch.cuda.device(inputs.device) if inputs.is_cuda else nullcontext():
        round_blocks[triton.cdiv(rows, _ROUNDED_ROWS), blocks](
            inputs.contiguous(), *activations, *sizes, _ROUNDED_ROWS, block
        )
        multiply_blocks[triton.cdiv(rows, TILE), triton.cdiv(width_out, TILE)](
            *activations, *weights, outputs, *sizes, width_out, bits, group, block, TILE, num_warps=WARPS
        )
    return outputs
